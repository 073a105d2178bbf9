"""A target's cases, summed up for each check."""

from typing import NamedTuple

from conformance.catalogue import CHECKS
from conformance.history.signatures import grouped
from conformance.history.tally import Tally
from conformance.history.targets import TargetHistory
from conformance.results.case import Case
from conformance.results.grid import CellSummary


class CheckRow(NamedTuple):
    """One check over all of a target's cells."""

    name: str
    claim: str  # what a pass shows; empty for a lab's own check
    tally: Tally
    worst: Case
    closest_pass: Case | None


def check_rows(target: TargetHistory) -> list[CheckRow]:
    """In the order of running, with a lab's own checks last."""
    rows = []
    for cases in grouped(target.standing.cases.values(), lambda case: case.check):
        name, summary = cases[0].check, CellSummary(cases)
        claim = CHECKS[name].test.__doc__ or "" if name in CHECKS else ""
        rows.append(CheckRow(name, claim, Tally.of(cases), summary.worst, summary.closest_pass))
    order = {name: at for at, name in enumerate(CHECKS)}
    return sorted(rows, key=lambda row: order.get(row.name, len(order)))
