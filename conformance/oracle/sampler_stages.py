"""What an engine's sampler leaves of the true scores, given that its own are a little off."""

from dataclasses import dataclass, replace

import numpy as np

from conformance.oracle.free_paths import FreePath, is_banned
from conformance.oracle.tolerance import WORST_STEP_FACTOR, after_unseen_flips, tolerance
from conformance.worker.protocol.records import Floats
from conformance.worker.protocol.replies import EngineSampler, ReplyAbilities, SamplerStage


@dataclass(frozen=True)
class Steps:
    """The watched tokens at each step of a reply, before any cut."""

    logits: Floats  # after the penalties; -inf for a banned token
    is_drawn: np.ndarray
    tail: Floats  # the log-sum-exp of all other tokens
    ceiling: Floats  # the most that any of those scores
    # How far rounding may move the gap between two logits: at worst, and at a usual step.
    near_tie: Floats
    usual_gap: Floats

    def at(self, rows: np.ndarray) -> "Steps":
        return Steps(**{name: values[rows] for name, values in vars(self).items()})


def steps_of(drawn: FreePath, can: ReplyAbilities) -> Steps:
    path, sampler = drawn.path, drawn.wanted.sampler
    assert sampler
    truth, allowed = path.trace, after_unseen_flips(path) or tolerance(path)
    raw = truth.logits.astype(np.float64)
    near_tie = np.where(allowed.may_flip, allowed.near_tie_at_a_flip, allowed.near_ties)
    usual_gap = np.sqrt(2) * np.maximum(allowed.median, allowed.own / WORST_STEP_FACTOR)
    usual_gap = np.where(allowed.may_flip, near_tie, usual_gap)
    if (factor := sampler.repetition_penalty) != 1:  # then an error common to all logits counts too
        common = np.abs((path.control.logits - raw).mean(axis=1)).max() if path.control else 0.0
        near_tie = factor * near_tie + (factor - 1) * WORST_STEP_FACTOR * common
    logits = np.where(is_banned(path, can.banned), -np.inf, _penalised(raw, drawn, sampler, can))
    is_drawn = path.watched == np.c_[path.tokens]
    return Steps(logits, is_drawn, truth.tail, raw[:, -2], near_tie, usual_gap)


def _penalised(
    logits: Floats, drawn: FreePath, sampler: EngineSampler, can: ReplyAbilities
) -> Floats:
    path = drawn.path
    is_earlier = np.tri(len(path.tokens), k=-1, dtype=bool)[:, None, :]
    in_reply = ((path.watched[:, :, None] == path.tokens) & is_earlier).sum(axis=2)
    in_prompt = (path.watched[:, :, None] == path.prompt).sum(axis=2)
    for stage in can.sampler:
        seen = in_reply + in_prompt * (stage in can.penalises_prompt)
        if stage is SamplerStage.REPETITION_PENALTY:
            logits = logits / sampler.repetition_penalty ** (np.sign(logits) * (seen > 0))
        elif stage is SamplerStage.FREQUENCY_PENALTY:
            logits = logits - sampler.frequency_penalty * seen
        elif stage is SamplerStage.PRESENCE_PENALTY:
            logits = logits - sampler.presence_penalty * (seen > 0)
    return logits


def kept(steps: Steps, sampler: EngineSampler, can: ReplyAbilities, slack: Floats) -> np.ndarray:
    """The tokens that the cuts keep if each is favoured by `slack` over all others at its step.

    A positive slack gives all that may be kept, and a negative one those that surely are.
    """
    if not sampler.temperature:
        sampler = replace(sampler, temperature=1.0, top_k=1)
    logits, favour, heat = steps.logits, slack[:, None], 1.0
    is_kept = np.isfinite(logits)
    # By step, by token, and by each other token: whether that other one ranks above it.
    is_above = logits[:, None, :] > (logits + favour)[:, :, None]
    is_above &= ~np.eye(logits.shape[1], dtype=bool)
    for stage in (each for each in can.sampler if each in sampler.stages()):
        weights = np.exp((logits - logits.max(axis=1, keepdims=True)) / heat)
        if stage is SamplerStage.TEMPERATURE:
            heat = sampler.temperature
        elif stage is SamplerStage.MIN_P:
            is_kept &= weights * np.exp(favour / heat) >= sampler.min_p
        elif stage is SamplerStage.TOP_P:
            above = np.einsum("sto,so->st", is_above, weights)
            rest = np.einsum("sto,so->st", ~is_above, weights * is_kept)
            # An earlier cut that removed a watched token removed the tail too. A ban does not.
            has_cut = (np.isfinite(logits) & ~is_kept)[:, :-1].any(axis=1)
            rest += np.where(has_cut, 0.0, _tail(steps, heat, slack))[:, None]
            is_kept &= above * (1 - sampler.top_p) < rest * np.exp(favour / heat) * sampler.top_p
        elif stage is SamplerStage.TOP_K:
            is_kept &= is_above.sum(axis=2) < sampler.top_k
    if sampler.top_k == 1:  # also on an engine that has no top-k, as greedy decoding needs none
        is_kept &= ~is_above.any(axis=2)
    return is_kept


def _tail(steps: Steps, heat: float, slack: Floats) -> Floats:
    """The weight of the unwatched tokens: at most, or for a negative slack at least."""
    # The sum is exact at a temperature of 1. Elsewhere it is a bound, which holds on one side.
    best = steps.logits.max(axis=1)
    bound = np.exp(steps.tail - steps.ceiling + (steps.ceiling - best) / heat)
    most, least = (bound if heat <= 1 else np.inf), (bound if heat >= 1 else 0.0)
    weight: Floats = np.where(slack >= 0, most, least)
    return weight
