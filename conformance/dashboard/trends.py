"""A cell's speed and KL over the nights: their small plots, and the cells that are slower."""

from dataclasses import dataclass
from typing import NamedTuple

from conformance.dashboard.plots import Point
from conformance.history.nights import Origin
from conformance.history.past import PastNight
from conformance.history.slowdown import DEFAULT_LIMIT, MEASURES, Cell, Drop, drops_by_cell
from conformance.history.targets import TargetHistory
from conformance.results.case import Case

_LEAST_SPAN = 0.25  # of a plot, as a share of its largest value, so that noise looks flat


@dataclass(frozen=True)
class Trend:
    """One measure of one cell by night, in percent of a plot's width and height."""

    latest: str
    span: str
    points: list[Point]


class SpeedRow(NamedTuple):
    """One cell's line in the table of speeds."""

    trends: list[Trend | None]  # one for each of `MEASURES`
    last_timed: Origin | None  # None if it was timed on the latest night
    host_was_shared: bool


class Slowdowns:
    """The cells that `gate --max-slowdown` finds slower on a night, by default the latest."""

    def __init__(self, target: TargetHistory, night: PastNight | None = None) -> None:
        night = night or target.past[-1]
        earlier = [each.speeds for each in target.past if each.number < night.number]
        judged = drops_by_cell(earlier, night.speeds, DEFAULT_LIMIT)
        self.judged = len(judged)
        self.cells = {cell: drops for cell, drops in judged.items() if drops}

    @property
    def worst(self) -> tuple[Cell, Drop]:
        """Of two measures that fell alike, the first is named."""
        drops = ((cell, drop) for cell, own in self.cells.items() for drop in own)
        return max(drops, key=lambda pair: round(pair[1].growth, 6))


def speed_rows(target: TargetHistory) -> dict[Cell, SpeedRow]:
    """Each of the target's cells that was ever timed. A cell that fails is not timed."""
    last = {cell: night for night in target.past for cell in night.speeds}

    def row(cell: Cell) -> SpeedRow:
        speeds = [night.speeds.get(cell) for night in target.past]
        trends = [
            _trend([measure.of(speed) if speed else None for speed in speeds], measure.pattern)
            if measure.of(last[cell].speeds[cell])
            else None
            for measure in MEASURES
        ]
        last_timed = None if last[cell] is target.past[-1] else last[cell].origin
        return SpeedRow(trends, last_timed, last[cell].speeds[cell].host_was_shared)

    cells = ((model, dtype) for model, own in target.grid.rows.items() for dtype in own)
    return {cell: row(cell) for cell in cells if cell in last}


def kl_trend(target: TargetHistory, case: Case) -> Trend | None:
    """None unless the case's cell had a KL on some night."""
    cases = [night.losses.get((case.model, case.dtype)) for night in target.past]
    return _trend([each.kl if each else None for each in cases], "{:#.2g}")


def earlier_losses(target: TargetHistory) -> list[tuple[Case, Origin]]:
    """The last measured loss of each cell that has none now, as when it fails to load."""
    last = {
        cell: (case, night.origin) for night in target.past for cell, case in night.losses.items()
    }
    lacking = (cell.worst for cell in target.grid.cells if not cell.loss)
    return [last[case.model, case.dtype] for case in lacking if (case.model, case.dtype) in last]


def _trend(values: list[float | None], pattern: str) -> Trend | None:
    if not (measured := list(filter(None, values))):
        return None
    low, high = min(measured), max(measured)
    height, middle = max(high - low, _LEAST_SPAN * high), (low + high) / 2
    points = [
        (round(100 * (at + 1) / len(values), 1), round(50 - 90 * (value - middle) / height, 1))
        for at, value in enumerate(values)
        if value
    ]
    span = f"{pattern.format(low)} to {pattern.format(high)}"
    return Trend(pattern.format(measured[-1]), span, points)
