"""The small plots of a cell's speed and of its KL over the nights."""

from dataclasses import dataclass

from conformance.dashboard.plots import Point
from conformance.history.slowdown import MEASURES
from conformance.history.targets import TargetHistory
from conformance.results.case import Case

_LEAST_SPAN = 0.25  # of a plot, as a share of its largest value, so that noise looks flat


@dataclass(frozen=True)
class Trend:
    """One measure of one cell by night, in percent of a plot's width and height."""

    latest: str
    span: str
    points: list[Point]


def speed_rows(target: TargetHistory) -> dict[tuple[str, str], list[Trend | None]]:
    """By model and dtype, for the cells that were timed tonight."""

    def trends(cell: tuple[str, str]) -> list[Trend | None]:
        speeds = [night.speeds.get(cell) for night in target.past]
        return [
            _trend([measure.of(speed) if speed else None for speed in speeds], measure.pattern)
            for measure in MEASURES
        ]

    return {cell: trends(cell) for cell in target.past[-1].speeds}


def kl_trend(target: TargetHistory, case: Case) -> Trend | None:
    """None unless the case's cell has a KL tonight."""
    cases = [night.losses.get((case.model, case.dtype)) for night in target.past]
    return _trend([each.kl if each else None for each in cases], "{:#.2g}")


def _trend(values: list[float | None], pattern: str) -> Trend | None:
    if not values[-1]:
        return None
    low, high = (extreme(filter(None, values)) for extreme in (min, max))
    height, middle = max(high - low, _LEAST_SPAN * high), (low + high) / 2
    points = [
        (round(100 * (at + 1) / len(values), 1), round(50 - 90 * (value - middle) / height, 1))
        for at, value in enumerate(values)
        if value
    ]
    span = f"{pattern.format(low)} to {pattern.format(high)}"
    return Trend(pattern.format(values[-1]), span, points)
