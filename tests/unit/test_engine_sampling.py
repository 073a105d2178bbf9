"""The rules of `sample` on an engine, on a made-up one whose sampler is written out here."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.checks.test_sample import ENGINE_SAMPLERS, STEPS
from conformance.oracle import engine_sampling
from conformance.oracle.engine_sampling import judge_allowed
from conformance.oracle.free_paths import LEAST_FAULTS
from conformance.oracle.sampler_stages import Steps, kept
from conformance.worker.protocol.replies import EngineSampler, ReplyAbilities, SamplerStage, Wanted
from conformance.worker.vendors.engines.samplers import VLLM
from tests.support.made_up_replies import HALF, Q4, VOCABULARY, made_up

PENALTIES = list(SamplerStage)[:3]
HEAT_FIRST = ReplyAbilities(list(SamplerStage), PENALTIES[:1])
HEAT_LAST = ReplyAbilities(
    [*PENALTIES, *list(SamplerStage)[4:], SamplerStage.TEMPERATURE], PENALTIES, banned=[3]
)
PROMPT = [0, 1, 9]


def chances(logits, tokens, sampler, can):
    z = logits.copy()
    z[can.banned] = -np.inf
    for stage in filter(sampler.stages().__contains__, can.sampler):
        seen = np.bincount(tokens + PROMPT * (stage in can.penalises_prompt), minlength=len(z))
        order = np.argsort(-z)
        p = np.exp(z - z.max()) / np.exp(z - z.max()).sum()
        if stage == "repetition_penalty":
            z[seen > 0] /= sampler.repetition_penalty ** np.sign(z[seen > 0])
        elif stage == "frequency_penalty":
            z -= sampler.frequency_penalty * seen
        elif stage == "presence_penalty":
            z -= sampler.presence_penalty * (seen > 0)
        elif stage == "temperature":
            z /= max(sampler.temperature, 1e-9)
        elif stage == "top_k":
            z[order[sampler.top_k :]] = -np.inf
        elif stage == "top_p":
            z[order[p[order].cumsum() - p[order] >= sampler.top_p]] = -np.inf
        elif stage == "min_p":
            z[p < sampler.min_p * p.max()] = -np.inf
    return np.exp(z - z.max())


def drawn(can=HEAT_FIRST, noise=Q4, seed=0, setting=lambda s: s, spoil=lambda p, _: p, only=None):
    rng, written = np.random.default_rng(seed), []
    for sampler, count in ENGINE_SAMPLERS.items():
        if only and only not in sampler.stages():
            continue
        used = setting(sampler)

        def choose(logits, tokens, used=used):
            p = spoil(chances(logits, tokens, used, can), rng)
            return int(rng.choice(VOCABULARY, p=p / p.sum()))

        wanted = Wanted(PROMPT, STEPS, sampler)
        written += [made_up(wanted, rng, noise, choose) for _ in range(count)]
    return written


def distributions(written, can=HEAT_FIRST):
    groups = {"in all": [engine_sampling.evidence_in(each, can) for each in written]}
    for each, evidence in zip(written, list(groups["in all"]), strict=True):
        groups.setdefault(f"with {each.wanted.sampler}", []).append(evidence)
    return engine_sampling.judge_distributions(groups)


@pytest.mark.parametrize(("can", "noise"), [(HEAT_FIRST, HALF), (HEAT_LAST, Q4)])
def test_a_healthy_sampler_passes(can, noise):
    written = drawn(can, noise)
    assert judge_allowed(written, can).problem is distributions(written, can).problem is None


@pytest.mark.parametrize("stage", [*PENALTIES, "top_k", "top_p", "min_p"])
def test_an_ignored_setting_draws_a_token_that_is_not_allowed(stage):
    neutral = {str(stage): getattr(EngineSampler(), stage)}
    written = drawn(setting=lambda sampler: replace(sampler, **neutral), only=stage)
    assert stage in judge_allowed(written, HEAT_FIRST).problem


def test_one_stray_in_200_fails():
    written = drawn(spoil=lambda p, rng: p * 0 + 1 if rng.random() < 1 / 200 else p)
    assert "outside their allowed set" in judge_allowed(written, HEAT_FIRST).problem


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"setting": lambda s: replace(s, temperature=s.temperature and 1.0)}, "spread too"),
        ({"setting": lambda s: replace(s, temperature=s.temperature * 1.5)}, "too widely"),
        ({"setting": lambda s: replace(s, temperature=s.temperature / 1.5)}, "too narrowly"),
        ({"setting": lambda s: replace(s, top_p=min(s.top_p, 0.8))}, "lack the unlikely"),
        ({"spoil": lambda p, rng: p * (1 - (p == p.max()) / 2)}, "too seldom the best"),
    ],
)
def test_a_wrong_distribution_fails(fault, words):
    assert words in distributions(drawn(**fault)).problem


def test_a_setting_that_changes_nothing_here_is_known_to_be_unjudged():
    def strays(sampler):
        written = [made_up(Wanted(PROMPT, 128, sampler), np.random.default_rng(0))]
        return engine_sampling.strays_if_ignored(written, HEAT_FIRST)

    assert strays(EngineSampler(top_k=100)) < LEAST_FAULTS < strays(EngineSampler(top_k=2))


@pytest.mark.parametrize("banned", range(4))
def test_a_banned_token_does_not_take_the_unwatched_ones_with_it(banned):
    """Each watched token has a chance of a tenth, so top_p 0.6 keeps all four."""
    logits, none = np.log([[0.103, 0.102, 0.101, 0.1]]), np.zeros(1)
    logits[0, banned] = -np.inf
    steps = Steps(logits, logits > 0, np.log([0.594]), np.log([0.101]), none, none)
    found = kept(steps, EngineSampler(top_p=0.6), VLLM, none)
    assert found.tolist() == np.isfinite(logits).tolist()
