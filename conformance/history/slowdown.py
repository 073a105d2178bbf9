"""Whether a cell's speed tonight is a drop beyond its usual noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import fmean, median

from conformance.worker.protocol.placement import Timing

DEFAULT_LIMIT = 0.1  # of the pages, and of `gate --max-slowdown` with no figure
LEAST_NIGHTS, _MOST_NIGHTS = 3, 10
_DEVIATIONS = 4
_MEAN_RANGE = 2 / math.sqrt(math.pi)  # of two normal samples, in standard deviations

Cell = tuple[str, str]  # model and dtype
Speeds = dict[Cell, Timing]  # of one night


@dataclass(frozen=True)
class Measure:
    """One figure of a `Timing`."""

    name: str
    of: Callable[[Timing], float | None]
    pattern: str
    worse: int  # 1 where more is slower, -1 where less is, and 0 for what the gate leaves alone


MEASURES = (
    Measure("tokens a second", lambda speed: speed.tokens_per_second, "{:,.1f}", -1),
    Measure("first token", lambda speed: 1e3 * (speed.first_token_seconds or 0), "{:,.1f} ms", 1),
    Measure("peak memory", lambda speed: (speed.peak_bytes or 0) / 1e9, "{:,.2f} GB", 0),
)


@dataclass(frozen=True)
class Drop:
    """A figure that is worse than usual. Growths of time are logarithms of a ratio."""

    measure: Measure
    usual: float
    found: float
    growth: float
    allowed: float

    @property
    def change(self) -> str:
        """Of the figure itself, such as `30% fewer`."""
        if self.measure.worse > 0:
            return f"{_percent(self.growth)} longer"
        return f"{_percent(-self.growth)} fewer"

    def __str__(self) -> str:
        usual, found = map(self.measure.pattern.format, (self.usual, self.found))
        if self.measure.worse > 0:
            what = f"Its {self.measure.name} took {found}, up from {usual}."
        else:
            fall = _percent(-self.growth)
            what = f"Its speed fell by {fall}, from {usual} to {found} {self.measure.name}."
        more, allowed = _percent(self.growth), _percent(self.allowed)
        return f"{what} That is {more} more time, where {allowed} is allowed."


def slowdown(measure: Measure, earlier: list[Timing], tonight: Timing, most: float) -> Drop | None:
    """The drop from the last nights' median, if it exceeds both `most` and their noise."""
    if not measure.worse or not (now := measure.of(tonight)):
        return None
    values = list(islice(filter(None, map(measure.of, reversed(earlier))), _MOST_NIGHTS))
    if len(values) < LEAST_NIGHTS:
        return None
    usual = median(values)
    if (growth := measure.worse * math.log(now / usual)) <= math.log1p(most):
        return None
    # Steps from night to night, so that one lasting change does not pass for noise.
    noise = fmean(abs(math.log(b / a)) for a, b in pairwise(values)) / _MEAN_RANGE
    allowed = max(math.log1p(most), _DEVIATIONS * noise)
    return Drop(measure, usual, now, growth, allowed) if growth > allowed else None


def drops_by_cell(earlier: list[Speeds], tonight: Speeds, most: float) -> dict[Cell, list[Drop]]:
    """Has every cell of `tonight` that can be judged, slower or not.

    A time that was taken on a shared host measures the neighbours, so it is compared with nothing.
    """
    judged = {}
    for cell, speed in tonight.items():
        before = [it for night in earlier if (it := night.get(cell)) and not it.host_was_shared]
        if len(before) >= LEAST_NIGHTS and not speed.host_was_shared:
            judged[cell] = list(filter(None, (slowdown(m, before, speed, most) for m in MEASURES)))
    return judged


def _percent(logarithm: float) -> str:
    percent = 100 * abs(math.expm1(logarithm))
    return f"{percent:,.0f}%" if percent >= 10 else f"{round(percent, 2):g}%"
