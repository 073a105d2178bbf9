"""Everything that a target was not asked, or did not answer, and why."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from conformance.catalogue import CHECKS
from conformance.dashboard.statement.extents import Cell, Extent, extents, listed, where
from conformance.dashboard.statement.record import Record, key_of
from conformance.history.nights import Key
from conformance.results.case import Case, Verdict
from conformance.results.opinions import has_one_opinion
from conformance.results.scope import Scope
from conformance.worker.protocol.dtypes import FLOAT_DTYPES
from conformance.worker.protocol.verdicts import Cause


class Why(Enum):
    """The kinds of omission, from the gravest."""

    NOT_REACHED = auto()
    LEFT_OUT = auto()  # it applies and is usual, so a pass without it is partial
    NOT_POSSIBLE = auto()
    NOT_ASKED = auto()


_UNSELECTED = Why.LEFT_OUT, "In the matrix, but not selected for this run."
_UNLISTED = Why.LEFT_OUT, "Run by default, but this matrix does not list it."
_UNFIXED = Why.LEFT_OUT, "It failed in an earlier run, and has not passed since."
_OPTIONAL = Why.NOT_ASKED, "Run only on request, and this matrix does not ask for it."


class Omission(NamedTuple):
    """`cases` is 0 where what is missing cannot be counted in cases."""

    why: Why
    reason: str
    extents: list[Extent]  # one with no checks is about all of them
    cases: int = 0


def omissions_of(record: Record) -> list[Omission]:
    found = [*_without_verdict(record), *_without_case(record), *_beyond_the_matrix(record)]
    return sorted(found, key=lambda omission: omission.why.value)


def _of_cases(record: Record, why: Why, reason: str, keys: list[Key]) -> Omission:
    return Omission(why, reason, extents(keys, record.cells), len(keys))


def _without_verdict(record: Record) -> Iterator[Omission]:
    reasons: dict[tuple[Why, str], list[Key]] = {}
    refusals: dict[str, list[Key]] = {}
    for case in record.cases:
        if case.verdict in (Verdict.SKIP, Verdict.NOT_RUN):
            reasons.setdefault(_reason(case), []).append(key_of(case))
        if case.cause != Cause.NOT_SUPPORTED:
            for each in case.unsupported:
                refusals.setdefault(each.what, []).append(key_of(case))
    for (why, reason), keys in reasons.items():
        yield _of_cases(record, why, reason, keys)
    for what, keys in refusals.items():
        reason = f"Not supported, so this part of the check was left out: {what}."
        yield Omission(Why.NOT_POSSIBLE, reason, extents(keys, record.cells))


def _reason(case: Case) -> tuple[Why, str]:
    if case.verdict is Verdict.NOT_RUN:
        return Why.NOT_REACHED, "Not reached: the run ended first."
    if has_one_opinion(case):
        return Why.NOT_POSSIBLE, (
            "No second opinion: there was no other release of transformers to compare with. A "
            "fault in the transformers that computed the reference would not have shown."
        )
    return Why.LEFT_OUT if case.excluded else Why.NOT_POSSIBLE, case.message or "Skipped."


def _scopes(record: Record) -> list[Scope]:
    """The latest of each matrix. Where the target has left that, the one that it last ran in."""
    ran_in = {origin.matrix: origin.scope for origin in record.runs if origin.scope}
    latest = record.target.scopes
    return [latest[m] if m in latest and latest[m].models else its for m, its in ran_in.items()]


def _without_case(record: Record) -> Iterator[Omission]:
    """The checks that a cell has no row of, and the matrix's cells that have no row at all."""
    scopes, present = _scopes(record), set(record.cells)
    reasons: dict[Key, tuple[Why, str]] = {}
    absent: dict[Cell, None] = {}
    for scope in scopes:
        for model, dtype in ((model, d) for model, its in scope.models.items() for d in its):
            if (model, dtype) not in present:
                absent[model, dtype] = None
                continue
            for check in (scope.unlisted or {}).get(dtype, ()):
                is_usual = check not in CHECKS or CHECKS[check].by_default
                reasons.setdefault((model, dtype, check), _UNLISTED if is_usual else _OPTIONAL)
            reasons |= {(model, dtype, check): _UNSELECTED for check in scope.checks.get(dtype, ())}
    reasons = {key: why for key, why in reasons.items() if key not in record.standing.cases}
    for cell in record.standing.grid.cells:
        for check in record.standing.missing_checks(cell):
            key = cell.cases[0].model, cell.cases[0].dtype, check
            reasons[key] = _UNFIXED if key in record.standing.cases else _UNSELECTED

    if absent:
        yield Omission(*_UNSELECTED, [Extent([], where(absent, [*present, *absent]))])
    for reason in dict.fromkeys(reasons.values()):
        yield _of_cases(record, *reason, [key for key, its in reasons.items() if its == reason])
    named = {check for _, _, check in (*record.standing.cases, *reasons)}
    named |= {check for scope in scopes for its in scope.checks.values() for check in its}
    if others := [check for check in CHECKS if check not in named]:
        yield Omission(Why.NOT_ASKED, _why_no_case(record, scopes), [Extent(others, "")])


def _why_no_case(record: Record, scopes: list[Scope]) -> str:
    if not scopes or any(scope.unlisted is None for scope in scopes):
        return "Not in this run. Its release lacked the check, or did not record why."
    if record.target.origin.target.feature:
        return "Not among the checks that are run with this feature."
    return "Does not apply to this kind of target, or to these dtypes."


def _beyond_the_matrix(record: Record) -> Iterator[Omission]:
    dtypes = {dtype for _, dtype in record.cells}
    dtypes |= {dtype for scope in _scopes(record) for its in scope.models.values() for dtype in its}
    others = [dtype for dtype in FLOAT_DTYPES if dtype not in dtypes]
    others += ["any quantised dtype"] * (dtypes <= set(FLOAT_DTYPES))
    if others:
        yield Omission(Why.NOT_ASKED, "Not asked of this target.", [Extent([], listed(others))])
