"""The rules of `rollout`, on a made-up engine."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.oracle.rollout import clear_steps, judge_scores, judge_tokens, why_scores_lack
from conformance.oracle.tolerance import step_errors, tolerance
from conformance.worker.protocol.replies import Wanted
from tests.support.made_up_replies import HALF, Q4, made_up


def replies(seed=0, count=16, **how):
    rng = np.random.default_rng(seed)
    return [made_up(Wanted([7], 256, scores=20), rng, **how) for _ in range(count)]


@pytest.mark.parametrize("noise", [HALF, Q4])
def test_a_healthy_engine_passes(noise):
    written = replies(noise=noise)
    for finding in (judge_tokens(written, []), judge_scores(written, [])):
        assert finding.problem is None
        assert finding.judged.count == finding.judged.due == 4096


def test_one_wrong_token_fails_and_is_named():
    def choose(logits, tokens):
        return int(logits.argmin() if len(tokens) == 200 else logits.argmax())

    finding = judge_tokens(replies(count=1, noise=Q4, choose=choose), [])
    assert "after its first 192 tokens, at step 9 the device chose token" in finding.problem
    assert finding.detail.true_tokens[-1] != finding.detail.tokens[8]


def test_near_ties_that_are_lost_too_often_fail_though_each_is_allowed():
    def choose(logits, tokens):
        second, best = np.argsort(logits)[-2:]
        return int(second if logits[best] - logits[second] < 0.7 else best)

    assert "near-tie too often" in judge_tokens(replies(noise=Q4, choose=choose), []).problem


def test_scores_that_are_wrong_in_one_window_fail():
    (written,) = replies(count=1)
    written.reply.scores.logprobs[96:128] *= 1.05
    assert "after its first 96 tokens" in judge_scores([written], []).problem


def test_a_token_must_be_the_best_by_its_own_scores():
    def choose(logits, tokens):
        return int(np.argsort(logits)[-2 if len(tokens) == 40 else -1])

    problem = judge_scores(replies(count=1, choose=choose), []).problem
    assert "at step 41 the engine returned token" in problem


def test_a_banned_token_need_not_be_chosen():
    written = replies(count=2, choose=lambda logits, _: int(logits[1:].argmax()) + 1)
    assert (written[0].path.trace.best == 0).any()
    for judge in (judge_tokens, judge_scores):
        assert judge(written, [0]).problem is None
        assert judge(written, []).problem


def test_steps_with_no_scores_are_not_counted():
    (written,) = replies(count=1)
    assert why_scores_lack([written.reply]) is None
    written.reply.scores.ids[:40], written.reply.scores.logprobs[:40] = -1, np.nan
    finding = judge_scores([written], [])
    assert (finding.problem, finding.judged.count) == (None, 216)
    assert "scores at 40 of 256 steps" in why_scores_lack([written.reply])


def test_under_speculation_one_step_with_no_scores_is_a_gap():
    (written,) = replies(count=1)
    written.reply.scores.ids[0] = -1
    assert why_scores_lack([written.reply]) is None
    assert "Under speculation" in why_scores_lack([replace(written.reply, drafted=2)])


def test_fp32_needs_no_control():
    written = [
        each._replace(path=replace(each.path, control=None)) for each in replies(0, 2, noise=0)
    ]
    assert judge_tokens(written, []).problem is judge_scores(written, []).problem is None


def test_coarser_rounding_sees_only_commoner_faults():
    sharp, coarse = (clear_steps(replies(noise=n), []) for n in (HALF, Q4))
    assert 0 < coarse < 3000 < sharp < 4096


@pytest.mark.parametrize("unevenness", [0, 0.4])
def test_a_near_tie_is_six_standard_deviations_at_every_step(unevenness):
    path = replies(count=1, noise=Q4, unevenness=unevenness)[0].path
    errors = step_errors(path.control, path.trace)
    deviations = np.sqrt(2) * np.maximum(errors, np.median(errors))
    assert (tolerance(path).near_ties / deviations).min() == pytest.approx(6)


def test_a_step_that_rounding_changes_wholly_in_the_control_is_not_judged():
    (written,) = replies(count=1)
    path = written.path
    path.control.logits[40] = path.trace.logits[40, ::-1]
    path.tokens[40] = int(path.watched[40, -1])
    finding = judge_tokens([written], [])
    assert (finding.problem, finding.judged.count < len(path.tokens)) == (None, True)
    path.tokens[41] = int(path.watched[41, -1])
    assert judge_tokens([written], []).problem
