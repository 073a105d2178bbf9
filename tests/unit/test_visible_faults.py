"""A fault a little over the size that a pass states is red, and one well under it is not."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.oracle.engine_sampling import judge_allowed
from conformance.oracle.forced import judge_forced
from conformance.oracle.rollout import judge_tokens, visible_rates
from conformance.oracle.sampling import judge_draws
from conformance.oracle.trace import Finding, worst
from conformance.results.case import Case
from conformance.results.visible_faults import FaultKind, VisibleFault
from conformance.worker.protocol.replies import Wanted
from conformance.worker.protocol.sampling import Sampler
from conformance.worker.protocol.verdicts import Evidence
from tests.support.made_up_replies import Q4, made_up
from tests.support.traces import BF16, EXPERTS, FP32, NOISE, STEPS, TRUTH, observed, off_by
from tests.unit.test_engine_sampling import HEAT_FIRST, distributions, drawn
from tests.unit.test_oracle import draws


def stated(finding, kind):
    assert finding.problem is None
    (fault,) = (each for each in finding.visible_faults if each.kind == kind)
    return fault.size


@pytest.mark.parametrize("steps", [4, STEPS])
@pytest.mark.parametrize(("path", "own"), [(FP32, 5e-5), (BF16, NOISE), (EXPERTS, NOISE)])
def test_a_logit_error_fails_even_if_it_undoes_the_devices_own(path, own, steps):
    def judged(error):
        answer = observed(off_by(error).first(steps), tokens=path.tokens[:steps], calls=steps)
        return judge_forced(path, answer, steps=steps)

    size = stated(judged(own), FaultKind.LOGIT_ERROR)
    assert judged(own - 1.05 * size).problem and judged(own + 1.05 * size).problem
    if path is not EXPERTS or steps == STEPS:  # in four steps, any one could be a flip
        assert not judged(own - 0.9 * size).problem


def test_a_token_further_below_the_best_than_stated_fails():
    def judged(token):
        tokens = [*BF16.tokens[1:], token]
        return judge_forced(path, observed(TRUTH, tokens=tokens, evidence=Evidence.TOKENS))

    path = replace(BF16, control=off_by(0.1))
    size = stated(judged(0), FaultKind.TOKEN_GAP)
    first_over = int((TRUTH.logits[0, 0] - TRUTH.logits[0] > size).argmax())
    assert judged(first_over).problem and not judged(first_over - 1).problem


def test_no_single_token_is_said_to_be_seen_under_coarse_rounding():
    path = replace(BF16, control=off_by(0.1), is_coarse=True)
    finding = judge_forced(path, observed(TRUTH, evidence=Evidence.TOKENS))
    assert (finding.problem, finding.visible_faults) == (None, ())


@pytest.mark.parametrize(
    ("kind", "rank"), [(FaultKind.RANDOM_TOKENS, None), (FaultKind.SECOND_BEST_TOKENS, -2)]
)
def test_wrong_tokens_at_the_stated_rate_fail_nearly_every_rollout(kind, rank):
    def replies(seed, rate):
        def choose(logits, _):
            wrong = rng.integers(len(logits)) if rank is None else np.argsort(logits)[rank]
            return int(wrong if rng.random() < rate else logits.argmax())

        rng = np.random.default_rng(seed)
        return [made_up(Wanted([7], 128), rng, Q4 / 2, choose) for _ in range(2)]

    def reds(rate):
        return sum(bool(judge_tokens(replies(seed, rate), []).problem) for seed in range(12))

    healthy = judge_tokens(written := replies(0, 0.0), [])
    rates = visible_rates(healthy.judged.count, written, [])
    rate = stated(replace(healthy, visible_faults=rates), kind)
    assert reds(1.3 * rate) >= 11 and reds(rate / 10) <= 6


def test_stray_draws_at_the_stated_rate_fail_nearly_every_run():
    sampler = Sampler(1.5, 8, 1.0)
    healthy = draws(sampler, 0)
    rate = stated(judge_draws(healthy, sampler, 1024), FaultKind.STRAY_DRAWS)

    def reds(rate):
        strays = np.random.default_rng(0).random((40, *healthy.tokens.shape)) < rate
        spoilt = (replace(healthy, tokens=np.where(each, 40, healthy.tokens)) for each in strays)
        return sum(bool(judge_draws(each, sampler, 1024).problem) for each in spoilt)

    assert reds(1.3 * rate) >= 38 and reds(rate / 10) <= 20


def test_an_engines_stray_draws_and_temperature_fail_at_the_stated_size():
    healthy = drawn()
    rate = 1.3 * stated(judge_allowed(healthy, HEAT_FIRST), FaultKind.STRAY_DRAWS)
    strays = drawn(spoil=lambda p, rng: p * 0 + 1 if rng.random() < rate else p)
    assert judge_allowed(strays, HEAT_FIRST).problem
    heat = stated(distributions(healthy), FaultKind.TEMPERATURE)
    for factor in (heat, 1 / heat):
        written = drawn(setting=lambda s, f=factor: replace(s, temperature=s.temperature * f))
        assert distributions(written).problem


def test_a_case_states_the_size_that_holds_for_each_of_its_prompts():
    def finding(used, **fields):
        fault = VisibleFault(kind=FaultKind.LOGIT_ERROR, **fields)
        return Finding(None, used, visible_faults=(fault,))

    both = worst([finding(0.9, size=0.1, spread=1.0), finding(0.1, size=0.3, spread=2.0)])
    assert both.visible_faults == finding(0.9, size=0.3, spread=1.0).visible_faults


def test_a_later_releases_kind_of_fault_is_read():
    fields = {"model": "m", "target": "t", "dtype": "bf16", "check": "c", "verdict": "pass"}
    case = Case.model_validate({**fields, "visible_faults": [{"kind": "drift", "size": 1}]})
    assert case.visible_faults[0].kind == "drift"
