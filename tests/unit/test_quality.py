"""The figures of `quality` against plain sums over a whole vocabulary."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.oracle.quality import Scored, measure_loss
from conformance.oracle.trace import Expected, worst
from conformance.worker.protocol.decoding import Observed, Trace
from conformance.worker.protocol.quality import ParentScores
from conformance.worker.protocol.verdicts import Cause, Evidence

SHAPE = PASSAGES, STEPS, VOCABULARY = 8, 128, 400
ZEROS = np.zeros(STEPS, int)


def noise(size, seed):
    return size * np.random.default_rng(seed).normal(size=SHAPE)


PARENT = noise(2, 0)
TRUTH = PARENT + noise(0.6, 1)
CONTROL = TRUTH + noise(0.05, 2)
HEALTHY = TRUTH + noise(0.05, 3)


def logprobs(scores):
    return scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)


def kl(due, found):
    return (np.exp(logprobs(due)) * (logprobs(due) - logprobs(found))).sum(-1)


def trace(scores, watched):
    rest = scores.copy()
    np.put_along_axis(rest, watched, -np.inf, 1)
    tail = np.logaddexp.reduce(rest, axis=1)
    return Trace(np.take_along_axis(scores, watched, 1), tail, scores.argmax(1), ZEROS, ZEROS)


def whole(scores, path):
    return Observed(path.prompt, path.tokens, STEPS, trace(scores, path.watched))


def top(count, normalised=logprobs):
    """An engine that shows its best `count` log-probabilities."""

    def shown(scores, path):
        scores = normalised(scores)
        best = np.sort(scores)[:, -count:]
        seen = np.maximum(np.take_along_axis(scores, path.watched[:, : count // 2], 1), best[:, :1])
        tail = np.log(np.exp(best).sum(1) - np.exp(seen).sum(1) + 1e-12)
        found = Trace(seen, tail, scores.argmax(1), ZEROS, ZEROS)
        return Observed(path.prompt, path.tokens, STEPS, found, is_partial=True)

    return shown


def tokens(scores, path):
    return replace(whole(scores, path), tokens=scores.argmax(1).tolist(), evidence=Evidence.TOKENS)


def measured(device, shows=whole, truth=TRUTH, control=CONTROL, parent=PARENT, **more):
    passages = []
    for at in range(PASSAGES):
        watched = np.argsort(-truth[at])[:, :64]
        path = Expected(f"passage {at + 1}", [1], [2] * STEPS, watched, trace(truth[at], watched))
        path = replace(path, control=None if control is None else trace(control[at], watched))
        scores = None
        if parent is not None:
            scores = ParentScores(trace(parent[at], watched), kl(parent[at], truth[at]))
        passages.append(Scored(replace(path, **more), shows(device[at], path), scores))
    loss = measure_loss(passages)
    return loss, worst(loss.findings)


@pytest.mark.parametrize("shows", [whole, top(128), top(20)])
def test_the_figures_are_those_of_the_whole_vocabulary(shows):
    loss, finding = measured(HEALTHY, shows)
    assert finding.problem is None
    assert finding.tolerance_used == pytest.approx(0.5, abs=0.05)
    assert (finding.judged.count, loss.quality.positions) == (1024, 1024)
    assert loss.kl == pytest.approx(kl(PARENT, HEALTHY).mean(), rel=0.02)
    assert loss.quality.kl_p99 == pytest.approx(np.quantile(kl(PARENT, HEALTHY), 0.99), rel=0.03)
    assert loss.quality.file_kl == pytest.approx(kl(PARENT, TRUTH).mean())
    assert loss.top1_agreement == (PARENT.argmax(-1) == HEALTHY.argmax(-1)).mean()
    assert loss.quality.file_top1_agreement == (PARENT.argmax(-1) == TRUTH.argmax(-1)).mean()
    assert not loss.quality.is_lower_bound


@pytest.mark.parametrize("shows", [whole, top(128), top(20)])
def test_an_addition_far_below_the_files_loss_is_red(shows):
    loss, finding = measured(TRUTH + noise(0.12, 4), shows)
    assert loss.kl < 1.1 * loss.quality.file_kl
    assert finding.problem.startswith("The device adds a KL of")
    assert finding.tolerance_used > 1


@pytest.mark.parametrize("shows", [whole, top(20)])
def test_probability_that_goes_to_unwatched_tokens_is_red(shows):
    device = HEALTHY.copy()
    np.put_along_axis(device, TRUTH.argmin(-1)[..., None], 6, -1)
    assert measured(device, shows)[1].problem


def test_an_engine_that_shows_quite_other_tokens_is_red():
    assert measured(noise(2, 9), top(20))[1].tolerance_used > 10


def test_an_engine_that_normalises_roughly_or_over_its_top_tokens_is_not_blamed():
    def rough(scores):
        return logprobs(scores) + np.random.default_rng(0).uniform(-0.1, 0.1, (STEPS, 1))

    def over_the_top(scores):
        return scores - np.logaddexp.reduce(np.sort(scores)[:, -20:], axis=1, keepdims=True)

    sure = {"truth": 3 * TRUTH, "control": 2 * TRUTH + CONTROL, "parent": 3 * PARENT}
    assert measured(2 * TRUTH + HEALTHY, top(20, rough), **sure)[1].problem is None
    assert measured(HEALTHY, top(20, over_the_top))[1].problem is None


def test_with_no_control_the_limit_is_that_of_fp32():
    assert measured(TRUTH + noise(1e-5, 4), control=None)[1].problem is None
    assert measured(TRUTH + noise(1e-3, 4), control=None)[1].problem


def test_a_few_flipped_experts_are_left_out_but_only_in_a_mixture():
    device = HEALTHY.copy()
    device[:, 5] += noise(2, 5)[:, 5]
    assert measured(device)[1].problem
    assert measured(device, routing_margins=np.zeros(STEPS))[1].problem is None


def test_the_interval_widens_when_whole_passages_differ():
    def width(truth):
        low, high = measured(truth, truth=truth, control=None)[0].quality.kl_interval
        assert low < kl(PARENT, truth).mean() < high
        return high - low

    sizes = np.repeat([0.3, 0.8], PASSAGES * STEPS // 2)
    shuffled = np.random.default_rng(0).permutation(sizes)
    by_passage, by_token = (
        width(PARENT + each.reshape(PASSAGES, STEPS, 1) * noise(1, 1)) for each in (sizes, shuffled)
    )
    assert by_passage > 4 * by_token


def test_unreadable_weights_give_a_lower_bound_and_no_split():
    coarse = {"truth": PARENT, "control": TRUTH, "parent": None, "is_coarse": True}
    loss, finding = measured(HEALTHY, top(128), **coarse)
    assert measured(HEALTHY, top(20), **coarse)[0].kl < loss.kl < kl(PARENT, HEALTHY).mean()
    assert loss.quality.is_lower_bound
    assert (loss.quality.file_kl, loss.quality.added_kl, finding.problem) == (None, None, None)
    assert measured(noise(2, 9), top(20), **coarse)[1].problem


def test_with_no_parent_only_the_device_is_measured():
    loss, finding = measured(HEALTHY, parent=None)
    assert (loss.kl, loss.top1_agreement, finding.problem) == (None, None, None)
    assert 0 < loss.quality.added_kl < loss.quality.added_kl_limit


def test_tokens_alone_give_the_agreement_and_the_files_kl():
    loss, finding = measured(HEALTHY, tokens)
    assert (loss.kl, finding.problem, finding.evidence) == (None, None, Evidence.TOKENS)
    assert loss.top1_agreement == (PARENT.argmax(-1) == HEALTHY.argmax(-1)).mean()
    assert loss.quality.file_kl == pytest.approx(kl(PARENT, TRUTH).mean())
    assert "The reference prefers its choice" in measured(PARENT, tokens)[1].problem


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_is_red_and_gives_no_figure():
    device = HEALTHY.copy()
    device[3, 7] = np.nan
    loss, finding = measured(device)
    assert (loss.kl, finding.cause) == (None, Cause.NON_FINITE)
    assert "passage 4" in finding.problem
