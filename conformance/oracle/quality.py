"""Measure what a quantised cell loses, and judge the part that its device adds.

A distribution here has a column for each watched token, and a last one for all other tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from conformance.oracle.choices import judge_choices
from conformance.oracle.forced import unusable_scores
from conformance.oracle.tolerance import AFTER_FLIP_OF_SPREAD, MEDIAN_FACTOR, spread, tolerance
from conformance.oracle.trace import Expected, Finding, Judged
from conformance.results.quality import Quality
from conformance.worker.protocol.decoding import Observed, Trace
from conformance.worker.protocol.quality import ParentScores
from conformance.worker.protocol.records import Floats
from conformance.worker.protocol.verdicts import Evidence

KL_FACTOR = MEDIAN_FACTOR**2  # a KL grows with the square of the logits' error
_STUDENTS_T = 2.365  # for 95% and eight passages; with more, the interval is a little too wide
_FLIPPED_SHARE = 0.01  # of a mixture of experts' positions, whose KL is left out as the worst
_LEAST_KNOWN_REST = 1e-4  # an engine's probabilities add up to 1 no more exactly than this
_FEWEST_SHOWN = 3  # tokens at a position


class Scored(NamedTuple):
    """One passage, with what the device and the float parent gave along it."""

    path: Expected
    device: Observed
    parent: ParentScores | None  # None if there is none, or if it is the truth itself


@dataclass(frozen=True)
class Loss:
    """The figures of a case, and the findings on its device."""

    findings: list[Finding]
    kl: float | None = None
    top1_agreement: float | None = None
    quality: Quality | None = None


def measure_loss(passages: Sequence[Scored]) -> Loss:
    if complaints := [judge_choices(p.path, p.device) for p in passages if p.device.complaint]:
        return Loss(complaints)
    if all(each.device.evidence == Evidence.LOGITS for each in passages):
        return _from_scores(passages)
    return _from_choices(passages)


def _from_choices(passages: Sequence[Scored]) -> Loss:
    findings = []
    for path, device, _ in passages:
        # The text's tokens are no choices. A thousand choices get the limits of a free reply.
        chosen = replace(path, tokens=path.trace.best.tolist(), is_given=True)
        findings.append(judge_choices(chosen, device, len(device.tokens) or None))
    seen = [np.delete(np.arange(len(each.device.tokens)), each.device.unseen) for each in passages]
    chosen_tokens = [
        np.array(each.device.tokens)[at] for each, at in zip(passages, seen, strict=True)
    ]
    if not sum(map(len, seen)) or any(len(p.device.tokens) > len(p.path.tokens) for p in passages):
        return Loss(findings)
    agreement = _agreement(passages, seen, chosen_tokens)
    return Loss(findings, None, agreement, _of_the_file(passages, seen))


def _from_scores(passages: Sequence[Scored]) -> Loss:
    for path, observed, _ in passages:
        if unusable := unusable_scores(path, observed, len(observed.tokens) or None):
            return Loss([unusable])
    shown = [_shown(each) for each in passages]
    seen = [np.flatnonzero(mask.sum(axis=1) >= _FEWEST_SHOWN) for mask in shown]
    due, why = sum(map(len, shown)), "at the others, the engine shows too few scores"
    judged = Judged("the text", sum(map(len, seen)), due, why_not_all=why)
    if not all(map(len, seen)):
        return Loss([Finding(judged=replace(judged, count=0))])
    added, control, whole = [], [], []
    slack = max(map(_slack, passages))
    for each, mask, at in zip(passages, shown, seen, strict=True):
        truth = _distribution(each.path.trace, mask)
        device = _of_the_device(each.device, mask, truth, slack)
        added.append(_kl(truth, device)[at])
        control.append(_kl(truth, _distribution(each.path.control or each.path.trace, mask))[at])
        whole.append(_from_the_parent(each, mask, truth, device)[at])
    finding, found, limit = _judge_added(passages[0].path, added, control)
    quality = _of_the_file(passages, seen)
    agreement = _agreement(
        passages, seen, [p.device.trace.best[at] for p, at in zip(passages, seen, strict=True)]
    )
    is_coarse, kl = passages[0].path.is_coarse, None
    figures: dict[str, object] = {} if is_coarse else {"added_kl": found, "added_kl_limit": limit}
    if is_coarse or passages[0].parent:
        kl, figures["kl_interval"] = _mean_with_interval(whole)
        figures["kl_p99"] = float(np.quantile(np.concatenate(whole), 0.99))
        figures["is_lower_bound"] = is_coarse
    return Loss(
        [replace(finding, judged=judged)], kl, agreement, quality.model_copy(update=figures)
    )


def _shown(passage: Scored) -> np.ndarray:
    """For each position that the device scored: which of the watched tokens it has a score for."""
    logits = passage.device.trace.logits
    mask = np.zeros((len(logits), passage.path.watched.shape[1]), bool)
    mask[:, : logits.shape[1]] = ~np.isnan(logits)
    return mask


def _distribution(trace: Trace, shown: np.ndarray) -> Floats:
    scores = np.column_stack([trace.logits, trace.tail])[: len(shown)].astype(np.float64)
    shares = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    rest = shares[:, -1] + (shares[:, :-1] * ~shown).sum(axis=1)
    return np.column_stack([shares[:, :-1] * shown, rest])


def _slack(passage: Scored) -> float:
    """How far an engine's probabilities may be from adding up to 1, as when it sums in bf16."""
    if not passage.device.is_partial:
        return 0.0
    trace = passage.device.trace
    totals = np.nansum(np.exp(trace.logits), axis=1) + np.exp(trace.tail)
    if totals.min() > 1 - _LEAST_KNOWN_REST:  # it shares all probability among those that it shows
        return np.inf
    return max(_LEAST_KNOWN_REST, 2 * (float(totals.max()) - 1))


def _of_the_device(device: Observed, shown: np.ndarray, truth: Floats, slack: float) -> Floats:
    if not device.is_partial:
        return _distribution(device.trace, shown)
    shares, logprobs = np.zeros_like(truth), device.trace.logits
    shares[:, : logprobs.shape[1]] = np.nan_to_num(np.exp(logprobs))
    rest, true_rest = 1 - shares.sum(axis=1), truth[:, -1]
    rest = np.where(np.abs(rest - true_rest) < slack, true_rest, np.maximum(rest, slack))
    shares *= ((1 - rest) / np.maximum(shares.sum(axis=1), np.finfo(float).tiny))[:, None]
    shares[:, -1] = rest
    return shares


def _kl(due: Floats, found: Floats) -> Floats:
    logs = [np.log(np.maximum(each, np.finfo(float).tiny)) for each in (due, found)]
    divergences: Floats = np.maximum(0, (due * (logs[0] - logs[1])).sum(axis=1))
    return divergences


def _from_the_parent(passage: Scored, shown: np.ndarray, truth: Floats, device: Floats) -> Floats:
    """One column for all unlikely tokens hides some of the KL. The file's part of that is known."""
    if passage.parent is None:
        return _kl(truth, device)
    parent = _distribution(passage.parent.trace, shown)
    hidden = passage.parent.kl[: len(shown)] - _kl(parent, truth)
    divergences: Floats = _kl(parent, device) + np.maximum(0, hidden)
    return divergences


def _judge_added(
    path: Expected, added: list[Floats], control: list[Floats]
) -> tuple[Finding, float, float]:
    """Also the device's mean KL from the truth, and its limit."""
    error, kept = tolerance(replace(path, control=None)).step, sum(map(len, added))
    if path.routing_margins is not None:  # rounding can send a token to another expert
        error = max(error, AFTER_FLIP_OF_SPREAD * spread(path.trace))
        kept -= int(np.ceil(_FLIPPED_SHARE * kept))
    found, usual = (float(np.sort(np.concatenate(each))[:kept].mean()) for each in (added, control))
    limit = max(KL_FACTOR * usual, error**2 / 2)
    what = "The KL from the float parent is" if path.is_coarse else "The device adds a KL of"
    how = "rounding its weights to nearest" if path.is_coarse else "rounding"
    problem = f"{what} {found:.2g}, where {how} allows {limit:.2g}."
    # The root puts the share on the scale of the logits' error, as in the other checks.
    return Finding(problem if found > limit else None, (found / limit) ** 0.5), found, limit


def _mean_with_interval(passages: list[Floats]) -> tuple[float, tuple[float, float]]:
    """The tokens of a passage are correlated, so each passage counts as one sample."""
    mean, count = float(np.concatenate(passages).mean()), len(passages)
    deviations = [(each - mean).sum() for each in passages]
    error = np.sqrt(np.square(deviations).sum() * count / (count - 1)) / sum(map(len, passages))
    return mean, (max(0.0, mean - _STUDENTS_T * float(error)), mean + _STUDENTS_T * float(error))


def _agreement(
    passages: Sequence[Scored], seen: list[np.ndarray], tokens: list[np.ndarray]
) -> float | None:
    """The share of these tokens that are the float parent's best."""
    if not (passages[0].parent or passages[0].path.is_coarse):
        return None
    due = [(p.parent or p.path).trace.best[at] for p, at in zip(passages, seen, strict=True)]
    return float((np.concatenate(due) == np.concatenate(tokens)).mean())


def _of_the_file(passages: Sequence[Scored], seen: list[np.ndarray]) -> Quality:
    pairs, positions = list(zip(passages, seen, strict=True)), sum(map(len, seen))
    if not (divergences := [each.parent.kl[at] for each, at in pairs if each.parent]):
        return Quality(positions=positions)
    best = [each.path.trace.best[at] for each, at in pairs]
    return Quality(
        positions=positions,
        file_kl=float(np.concatenate(divergences).mean()),
        file_top1_agreement=_agreement(passages, seen, best),
    )
