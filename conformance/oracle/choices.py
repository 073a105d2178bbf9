"""Judge a stack that shows which token it chose at each step, and no scores."""

from dataclasses import replace

import numpy as np

from conformance.oracle.tolerance import Tolerance, tolerance, unfit_dtype
from conformance.oracle.trace import Exhibit, Expected, Finding, Observed

_MOST_FLIPS = 2


class Choices:
    """A choice may differ from the reference's at a near-tie, or twice where a router may flip."""

    def __init__(self, expected: Expected) -> None:
        self.used = 0.0
        self._expected = expected
        self._allowed: Tolerance = tolerance(expected)
        self._flips = 0

    def objection(self, step: int, token: int) -> Finding | None:
        gap, limit = self._gap(step, token), self._allowed.near_tie
        if gap <= limit:
            self.used = max(self.used, gap / limit)
        elif self._allowed.may_flip[step] and self._flips < _MOST_FLIPS:
            self._flips += 1
        else:
            return self._departure(step, token, gap, limit)
        return None

    def _gap(self, step: int, token: int) -> float:
        expected = self._expected
        logits = expected.trace.logits[step]
        rank = np.flatnonzero(expected.watched[step] == token)
        if len(rank):
            return float(logits[0] - logits[rank[0]])
        # Coarse rounding can lift a token from beyond the watched ones, which is at least so far.
        return float(logits[0] - logits[-1]) if expected.is_coarse else np.inf

    def _departure(self, step: int, token: int, gap: float, limit: float) -> Finding:
        expected = self._expected
        where = (
            f"On {expected.name}, step {step + 1} gave {expected.spelt(token)} where the reference "
            f"gives {expected.spelt(expected.tokens[step])}"
        )
        blame = None if expected.cache_agrees else "transformers"
        if not np.isfinite(gap):
            top = expected.watched.shape[1]
            return Finding(f"{where} and does not rank it in the top {top}.", blame=blame)
        problem = (
            f"{where}, with a lead of {gap:.2g}, {gap / limit:,.1f} times a near-tie's {limit:.2g}."
        )
        return Finding(problem, gap / limit, blame=blame)


def judge_choices(expected: Expected, observed: Observed) -> Finding:
    """Each of `observed.tokens` was chosen after the reference's earlier ones."""
    return replace(_judged(expected, observed), evidence=observed.evidence)


def _judged(expected: Expected, observed: Observed) -> Finding:
    if unfit := unfit_dtype(expected):
        return unfit
    if observed.complaint or not observed.tokens:
        return Finding(f"On {expected.name}, {observed.complaint or 'the reply is empty'}.")
    choices = Choices(expected)
    for step, token in enumerate(observed.tokens):
        if objection := choices.objection(step, token):
            forced = observed.evidence == "tokens"
            shown = Exhibit.of(expected, expected.tokens, observed.tokens, forced=forced)
            text = None if expected.private else observed.text
            return replace(objection, exhibit=replace(shown, text=text, step=step))
    return Finding(tolerance_used=choices.used)
