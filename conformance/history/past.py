"""What is kept of a target's earlier night: enough for its page, and few of its green cases."""

from dataclasses import dataclass
from typing import NamedTuple

from conformance.history.nights import Night, Origin
from conformance.history.tally import Tally
from conformance.results.case import Case, Verdict
from conformance.results.grid import CellSummary, grids_by_target, has_loss
from conformance.worker.protocol.placement import Timing

_HEAVY: dict[str, object] = {"log": None, "detail": None, "operators": [], "layers": []}


class PastCell(NamedTuple):
    """A cell's verdict, with the cases that were red or known."""

    verdict: Verdict
    passed: int
    planned: int
    tolerance_used: float | None
    weakness: str | None
    failures: list[Case]

    @classmethod
    def of(cls, cell: CellSummary) -> "PastCell":
        fine = (Verdict.PASS, Verdict.SKIP)
        failures = [c.model_copy(update=_HEAVY) for c in cell.cases if c.verdict not in fine]
        counts = cell.passed, len(cell.cases)
        return cls(cell.verdict, *counts, cell.shown_share, cell.weakness, failures)


@dataclass(frozen=True)
class PastNight:
    """One closed night."""

    number: int
    origin: Origin
    tally: Tally
    dtypes: list[str]
    rows: dict[str, dict[str, PastCell]]
    speeds: dict[tuple[str, str], Timing]  # by model and dtype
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


def speeds_of(night: Night) -> dict[tuple[str, str], Timing]:
    return {(case.model, case.dtype): case.speed for case in night.cases.values() if case.speed}
