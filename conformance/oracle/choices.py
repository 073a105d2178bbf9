"""Judge a stack that shows which token it chose at each step, and no scores."""

from dataclasses import replace

import numpy as np

from conformance.oracle.tolerance import after_unseen_flips, spread, tolerance, unfit_dtype
from conformance.oracle.trace import Expected, Finding, Judged
from conformance.results.visible_faults import FaultKind, VisibleFault
from conformance.worker.protocol.decoding import Observed
from conformance.worker.protocol.verdicts import Blame, Evidence

_MOST_FLIPS = 2
_STEPS_FOR_A_MEAN = 8


class Choices:
    """Judges the tokens that a device chose along one path, step by step.

    A choice may differ from the reference's at a near-tie. In a mixture of experts it may also
    differ twice at steps where rounding can make a router choose another expert.

    With a coarse control, the near-tie limit can be wider than the range of all watched logits, so
    that any single token would pass. The mean gap to the best token is then judged too.
    """

    def __init__(self, expected: Expected) -> None:
        self._expected = expected
        self._allowed = after_unseen_flips(expected) or tolerance(expected)
        self._gaps: dict[int, float] = {}  # by step
        self.shown: list[tuple[float, float]] = []  # each judged step's gap and limit
        self._used = 0.0
        self._flips = 0

    @property
    def count(self) -> int:
        return len(self._gaps)

    def objection(self, step: int, token: int) -> Finding | None:
        gap, allowed = self._gap(step, token), self._allowed
        limit = float(allowed.near_ties[step])
        if gap > limit and allowed.may_flip[step] and self._flips < _MOST_FLIPS:
            self._flips += 1
            limit = allowed.near_tie_at_a_flip
        self.shown.append((gap, limit))
        is_unstable = self._expected.is_given and allowed.unstable[step]
        if is_unstable and limit > np.ptp(self._expected.trace.logits[step]):
            return None  # any token would pass, so the step does not count
        if gap > limit:
            return self._departure(step, token, gap, limit)
        self._gaps[step], self._used = gap, max(self._used, gap / limit)
        return None

    def conclusion(self, due: int, why_not_all: str | None = None) -> Finding:
        """The finding on all choices so far. Call it only if none of them had an objection."""
        expected, allowed, steps = self._expected, self._allowed, list(self._gaps)
        depths = expected.trace.logits[steps, 0] - expected.trace.logits[steps, -1]
        count, used, problem = len(steps), self._used, None
        if expected.is_coarse:
            if count >= _STEPS_FOR_A_MEAN and allowed.median < depths.mean():
                mean = float(np.mean(list(self._gaps.values())))
                used = max(used, mean / allowed.median)
                if mean > allowed.median:
                    problem = (
                        f"On {expected.name}, the reference scores the device's tokens {mean:.2g} "
                        f"below its own on average. That is {used:,.1f} times the "
                        f"{allowed.median:.2g} allowed."
                    )
            elif (count := int((depths > allowed.near_tie).sum())) < len(steps):
                why_not_all = f"rounding to {expected.dtype} would explain any token"
        judged = Judged(expected.name, count, due, why_not_all=why_not_all)
        return Finding(problem, used, judged=judged, visible_faults=self._visible_gap(steps))

    def _visible_gap(self, steps: list[int]) -> tuple[VisibleFault, ...]:
        """The widest limit at any of these steps. Coarse rounding could hide any one token."""
        if not steps or self._expected.is_coarse:
            return ()
        allowed, expected = self._allowed, self._expected
        limits = np.maximum(allowed.near_ties, allowed.may_flip * allowed.near_tie_at_a_flip)
        fault = VisibleFault(
            kind=FaultKind.TOKEN_GAP,
            size=limits[steps].max(),
            spread=spread(expected.trace),
            is_floor=expected.control is None,
        )
        return (fault,)

    def _gap(self, step: int, token: int) -> float:
        expected = self._expected
        logits = expected.trace.logits[step]
        rank = np.flatnonzero(expected.watched[step] == token)
        if len(rank):
            return float(logits[0] - logits[rank[0]])
        # Coarse rounding can lift an unwatched token; its gap is at least the last watched one's.
        return float(logits[0] - logits[-1]) if expected.is_coarse else np.inf

    def _departure(self, step: int, token: int, gap: float, limit: float) -> Finding:
        expected = self._expected
        choices = f"On {expected.name}, at step {step + 1} the device chose {expected.spelt(token)}"
        if expected.private:
            choices += " that the reference did not choose."
        else:
            choices += f" and the reference chose {expected.spelt(expected.trace.best[step])}."
        blame = None if expected.cache_agrees else Blame.TRANSFORMERS
        if not np.isfinite(gap):
            top = expected.watched.shape[1]
            problem = f"{choices} The device's token is not among the reference's top {top}."
            return Finding(problem, blame=blame)
        problem = (
            f"{choices} The reference prefers its choice by {gap:.2g}; "
            f"rounding explains at most {limit:.2g}."
        )
        return Finding(problem, gap / limit, blame=blame)


def judge_choices(expected: Expected, observed: Observed, steps: int | None = None) -> Finding:
    """Each of `observed.tokens` was chosen after the reference's earlier ones."""
    return replace(_judged(expected, observed, steps), evidence=observed.evidence)


def _judged(expected: Expected, observed: Observed, steps: int | None) -> Finding:
    if unfit := unfit_dtype(expected):
        return unfit
    due = len(expected.tokens[:steps])
    if observed.complaint or not observed.tokens:
        problem = f"On {expected.name}, {observed.complaint or 'the reply is empty'}."
        return Finding(problem, cause=observed.cause)
    if len(observed.tokens) > due:
        return Finding(f"On {expected.name}, the reply runs past the {due} tokens asked for.")

    def with_detail(finding: Finding, step: int | None) -> Finding:
        forced = observed.evidence == Evidence.TOKENS
        text = None if expected.private else observed.text
        detail = expected.detail(
            expected.tokens, observed.tokens, forced=forced, device_text=text, step=step
        )
        return replace(finding, detail=detail.with_gaps(None if observed.unseen else choices.shown))

    choices = Choices(expected)
    for step, token in enumerate(observed.tokens):
        if step not in observed.unseen and (objection := choices.objection(step, token)):
            return with_detail(objection, step)
    due = len(observed.tokens) if observed.ended else due
    finding = choices.conclusion(due, "the reply does not show which tokens were chosen")
    return with_detail(finding, None) if finding.problem else finding
