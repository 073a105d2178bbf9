"""What is kept of a target's earlier night: enough for its page, and few of its green cases."""

from dataclasses import dataclass
from typing import NamedTuple

from conformance.history.nights import Night, Origin
from conformance.history.slowdown import Speeds
from conformance.history.tally import Tally
from conformance.results.case import Case, Verdict
from conformance.results.grid import CellSummary, grids_by_target, has_loss

_HEAVY: dict[str, object] = {"log": None, "detail": None, "operators": [], "layers": []}


class PastCell(NamedTuple):
    """A cell's verdict, with the cases that were red or known."""

    verdict: Verdict
    alike: int  # the cases that have this verdict
    planned: int
    tolerance_used: float | None
    weakness: str | None
    failures: list[Case]

    @classmethod
    def of(cls, cell: CellSummary) -> "PastCell":
        failures = [case.model_copy(update=_HEAVY) for case in cell.not_passing]
        counts = cell.count, len(cell.cases)
        return cls(cell.verdict, *counts, cell.shown_share, cell.weakness, failures)


@dataclass(frozen=True)
class PastNight:
    """One closed night."""

    number: int
    origin: Origin
    tally: Tally
    dtypes: list[str]
    rows: dict[str, dict[str, PastCell]]
    speeds: Speeds
    losses: dict[tuple[str, str], Case]  # the cases that measured what quantising loses

    @classmethod
    def of(cls, number: int, night: Night, tally: Tally) -> "PastNight":
        (grid,) = grids_by_target(night.cases.values()).values()
        rows = {
            model: {dtype: PastCell.of(cell) for dtype, cell in row.items()}
            for model, row in grid.rows.items()
        }
        measured = filter(has_loss, night.cases.values())
        losses = {(case.model, case.dtype): case.model_copy(update=_HEAVY) for case in measured}
        return cls(number, night.origin, tally, grid.dtypes, rows, speeds_of(night), losses)


def speeds_of(night: Night) -> Speeds:
    return {(case.model, case.dtype): case.speed for case in night.cases.values() if case.speed}
