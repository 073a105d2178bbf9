"""Judge an engine's sampled tokens against the truth along them. See docs/rollout.md."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from conformance.oracle.free_paths import FreePath, least_rate
from conformance.oracle.sampler_stages import Steps, kept, steps_of
from conformance.oracle.sampling import FALSE_ALARM_RATE
from conformance.oracle.tolerance import unfit_dtype
from conformance.oracle.trace import Finding, Judged, worst
from conformance.results.visible_faults import FaultKind, VisibleFault
from conformance.worker.protocol.records import Floats
from conformance.worker.protocol.replies import EngineSampler, ReplyAbilities

_SHARES = [0.0, *(2 ** (k / 4) for k in range(-24, 81))]  # of the slack, that a token may need
HEATS = (1.25, 1.5, 2.0, 4.0)  # a temperature is tried as too high and too low by these factors
_LOST_BEST = (0.2, 0.5, 0.95)  # the shares of its chance that the best token may have lost
_LOST_BEYOND = (0.5, 0.8, 0.95)  # the shares of all chance after which a hidden cut may lie
_LEFT_BEYOND = 0.1
_GUMBEL_VARIANCE = np.pi**2 / 6
_SURELY_SEEN = 1.5  # times the limit, in the evidence that a fault is expected to leave


def judge_allowed(replies: list[FreePath], can: ReplyAbilities) -> Finding:
    """One token that the sampler should have removed fails. The finding names the worst."""
    findings, telling, outside = [Finding()], 0, 0
    for each in replies:
        if unfit := unfit_dtype(each.path):
            return unfit
        steps, sampler = steps_of(each, can), _sampler(each)
        widest = kept(steps, sampler, can, steps.near_tie)
        telling += int((~widest[:, -1]).sum())
        outside += int((steps.is_drawn & ~widest).sum())
        step, used = _slack_needed(steps, sampler, can)
        rank = int((steps.logits[step] > steps.logits[step][steps.is_drawn[step]]).sum()) + 1
        lower = " or lower" if steps.is_drawn[step, -1] else ""
        problem = (
            f"On {each.path.name}, at step {step + 1} the engine drew token "
            f"{each.path.tokens[step]}, which the reference ranks at {rank}{lower}. With "
            f"{sampler} it cannot be drawn, even if rounding raised its logit by "
            f"{steps.near_tie[step]:.2g}."
        )
        findings.append(Finding(problem if used > 1 else None, used))
    found, due = worst(findings), sum(len(each.path.tokens) for each in replies)
    if found.problem:
        count = f"{outside} of {due:,} sampled tokens lie outside their allowed set."
        found = replace(found, problem=f"{found.problem} {count}")
    why = "rounding would explain any token at the others"
    judged = Judged("the replies with a cut", telling, due, "draw", why)
    return replace(found, judged=judged, visible_faults=least_rate(FaultKind.STRAY_DRAWS, telling))


def strays_if_ignored(replies: list[FreePath], can: ReplyAbilities) -> float:
    """How many draws would be expected to fail, had the engine made no cut and no penalty."""
    expected = 0.0
    for each in replies:
        steps, sampler = steps_of(each, can), _sampler(each)
        bare = each._replace(wanted=replace(each.wanted, sampler=EngineSampler()))
        chances = _softmax(steps_of(bare, can).logits / max(sampler.temperature, 1e-6))
        expected += float(chances[~kept(steps, sampler, can, steps.near_tie)].sum())
    return expected


def _slack_needed(steps: Steps, sampler: EngineSampler, can: ReplyAbilities) -> tuple[int, float]:
    """The step whose token needs the largest share of the slack to be allowed, and that share."""

    def outside(among: Steps, share: float) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            is_kept = kept(among, sampler, can, share * among.near_tie)
        return np.flatnonzero((among.is_drawn & ~is_kept).any(axis=1))

    if not len(rows := outside(steps, 0.0)):
        return 0, 0.0
    doubtful = steps.at(rows)
    enough = bisect_left(_SHARES[:-1], True, key=lambda share: not len(outside(doubtful, share)))
    return int(rows[outside(doubtful, _SHARES[enough - 1])[0]]), _SHARES[enough]


class _Suspicion(NamedTuple):
    """A way in which a sampler may be wrong."""

    what: str
    heat: float | None = None


@dataclass(frozen=True)
class Drawn:
    """What the draws of one reply say for each suspicion, in nats."""

    count: int
    evidence: dict[_Suspicion, float]
    expected: dict[_Suspicion, float]  # if the suspicion were true


def evidence_in(reply: FreePath, can: ReplyAbilities) -> Drawn:
    """Only draws among the tokens that surely are kept count, so a cut's exact place does not."""
    steps, sampler = steps_of(reply, can), _sampler(reply)
    sure = kept(steps, sampler, can, -steps.usual_gap)
    sure[:, -1] = False  # which token is there depends on the draw
    rows = (sure & steps.is_drawn).any(axis=1) & (sure.sum(axis=1) > 1)
    if not rows.any():
        return Drawn(0, {}, {})
    steps = steps.at(rows)
    logits = np.where(sure[rows], steps.logits, -np.inf) / sampler.temperature
    # Drawing adds Gumbel noise to the logits. Rounding adds its own, and so acts as more heat.
    noise = (steps.usual_gap[:, None] / sampler.temperature) ** 2 / 2
    evidence, expected = {}, {}
    for suspicion, healthy, faulty in _suspicions(logits, np.sqrt(1 + noise / _GUMBEL_VARIANCE)):
        nats = np.log(np.maximum(faulty, 1e-300) / np.maximum(healthy, 1e-300))
        evidence[suspicion] = float(nats[steps.is_drawn].sum())
        expected[suspicion] = float((faulty * nats).sum())
    return Drawn(len(logits), evidence, expected)


def _suspicions(logits: Floats, leeway: Floats) -> Iterator[tuple[_Suspicion, Floats, Floats]]:
    """Each with the chances of the healthy sampler that is nearest to it, and with its own."""
    hottest, coldest = _softmax(logits / leeway), _softmax(logits * leeway)
    for heat in HEATS:
        what = f"are spread too widely, as at {heat:g} times the temperature"
        yield _Suspicion(what, heat), hottest, _softmax(logits / leeway / heat)
        what = f"are spread too narrowly, as at {1 / heat:.2g} times the temperature"
        yield _Suspicion(what, heat), coldest, _softmax(logits * leeway * heat)
    is_best = logits == logits.max(axis=1, keepdims=True)
    for share in _LOST_BEST:
        what = f"are too seldom the best token, as if it had lost {share:.0%} of its weight"
        yield _Suspicion(what), hottest, _normalised(hottest * (1 - share * is_best))
    above = np.einsum("sto,so->st", logits[:, None, :] > logits[:, :, None], coldest)
    for share in _LOST_BEYOND:
        what = f"lack the unlikely tokens, as if a further top_p of {share} had been applied"
        left = np.where(above > share, _LEFT_BEYOND, 1.0)
        yield _Suspicion(what), coldest, _normalised(coldest * left)


def judge_distributions(groups: dict[str, list[Drawn]]) -> Finding:
    """`groups` holds the replies that are tested together, by a phrase such as "with top_k 4".

    A healthy sampler's likelihood ratio has a mean of at most 1, so by Markov's inequality it
    exceeds 1/p with a chance of p at most. All tests share the rate of false alarms.
    """
    limit, findings = _limit(groups), [Finding()]
    for name, replies in groups.items():
        if not (totals := _totals([each.evidence for each in replies])):
            continue
        suspicion = max(totals, key=totals.__getitem__)
        nats, count = totals[suspicion], sum(each.count for each in replies)
        problem = (
            f"The {count:,} tokens drawn {name} do not follow their distribution: they "
            f"{suspicion.what}. The log-likelihood ratio is {nats:.0f}; chance explains at most "
            f"{limit:.0f}."
        )
        findings.append(Finding(problem if nats > limit else None, max(nats, 0.0) / limit))
    # The largest group has all draws.
    heat = least_heat_seen(max(groups.values(), key=len, default=[]), groups)
    visible = (VisibleFault(kind=FaultKind.TEMPERATURE, size=heat),) if heat else ()
    return replace(worst(findings), visible_faults=visible)


def least_heat_seen(replies: list[Drawn], groups: dict[str, list[Drawn]]) -> float | None:
    """The smallest factor in the temperature of these replies that would fail, either way."""
    totals, limit = _totals([each.expected for each in replies]), _limit(groups)
    unseen = {each.heat for each, nats in totals.items() if nats < _SURELY_SEEN * limit}
    return next((heat for heat in HEATS if totals and heat not in unseen), None)


def _limit(groups: dict[str, list[Drawn]]) -> float:
    tests = max(len(groups), 1) * (2 * len(HEATS) + len(_LOST_BEST) + len(_LOST_BEYOND))
    return float(np.log(tests / FALSE_ALARM_RATE))


def _totals(tables: list[dict[_Suspicion, float]]) -> dict[_Suspicion, float]:
    tables = list(filter(None, tables))
    return {key: sum(each[key] for each in tables) for key in tables[0]} if tables else {}


def _sampler(reply: FreePath) -> EngineSampler:
    assert reply.wanted.sampler
    return reply.wanted.sampler


def _softmax(logits: Floats) -> Floats:
    return _normalised(np.exp(logits - logits.max(axis=1, keepdims=True)))


def _normalised(weights: Floats) -> Floats:
    chances: Floats = weights / weights.sum(axis=1, keepdims=True)
    return chances
