"""Which cases broke or were mended on each of a target's nights.

`compare` needs whole cases. An earlier night keeps only verdicts, so its marks come from those.
"""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from conformance.history.past import PastCell, PastNight
from conformance.history.signatures import grouped
from conformance.history.slowdown import Cell
from conformance.history.targets import CaseHistory, TargetHistory
from conformance.results.case import Case, Verdict

Marks = dict[Cell, dict[str, str]]  # for each check of a cell: new, first, flaky or fixed
_BROKEN = (Verdict.FAIL, Verdict.ERROR)


class Line(NamedTuple):
    """The checks of a cell that a night's page tells of together."""

    checks: list[str]
    mark: str | None
    failure: Case | None  # None if they pass


def marks_by_night(target: TargetHistory) -> dict[int, Marks]:
    found: dict[int, Marks] = {}
    for (model, dtype, check), history in target.case_histories.items():
        verdicts: list[tuple[int, Verdict | None]] = [(-1, None), *history.verdicts.items()]
        for (_, was), (night, now) in pairwise(verdicts):
            if night and was is not now and (mark := _mark(history, night, was)):
                found.setdefault(night, {}).setdefault((model, dtype), {})[check] = mark
    return found


def _mark(history: CaseHistory, night: int, was: Verdict | None) -> str | None:
    now = history.verdicts[night]
    if now is Verdict.PASS and was in (*_BROKEN, Verdict.KNOWN):
        return "flaky" if history.is_flaky(night) else "fixed"
    if now not in _BROKEN or was is Verdict.FAIL:
        return None
    if (was, now) == (Verdict.PASS, Verdict.FAIL) and history.is_flaky(night):
        return "flaky"
    return "new" if history.had_run_before(night) else "first"


def mark_counts(marks: Marks) -> Counter[str]:
    return Counter(mark for own in marks.values() for mark in own.values())


def lines_of(cell: PastCell, marks: dict[str, str]) -> list[Line]:
    """The cell's failures, and then the checks that pass again."""
    failures = {case.check: case for case in cell.failures}

    def what(check: str) -> tuple[str | None, ...]:
        case = failures.get(check)
        return (marks.get(check), case.cause, case.message) if case else (marks[check],)

    return [
        Line(checks, marks.get(checks[0]), failures.get(checks[0]))
        for checks in grouped(dict.fromkeys([*failures, *marks]), what)
    ]


def news_first(night: PastNight, marks: Marks) -> list[str]:
    """The night's models: those with a mark, then those with a failure, then the rest."""
    marked = {model for model, _ in marks}
    failing = {model for model, row in night.rows.items() if any(c.failures for c in row.values())}
    return sorted(night.rows, key=lambda model: (model not in marked, model not in failing))
