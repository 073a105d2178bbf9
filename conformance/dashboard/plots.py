"""The geometry of the plot by step; the templates draw it."""

import math
from dataclasses import dataclass
from statistics import median

from conformance.results.case import Detail

Point = tuple[float, float]

_BELOW = 14  # percent of the height, between the lowest power and the line for what is less


@dataclass(frozen=True)
class LogScale:
    """A logarithmic axis between two powers of ten. Values below it get a line of their own."""

    low: int  # powers of ten
    high: int
    below: str | None = None  # the label of that line, if there is one

    @classmethod
    def around(cls, values: list[float], least: float = 0.0) -> "LogScale":
        """Some of the values must be finite and above `least`. The axis leaves out the others."""
        sizes = [value for value in values if least < value < math.inf]
        low, high = (math.floor(math.log10(size)) for size in (min(sizes), max(sizes)))
        if not (small := [value for value in values if value <= least]):
            return cls(low, high + 1)
        return cls(low, high + 1, f"< {_power_of_ten(low)}" if any(small) else "0")

    def y(self, value: float) -> float:
        """The position in percent from the top."""
        if value <= 0 or (power := math.log10(value)) < self.low:
            return 100
        return self._at(min(power, self.high))

    @property
    def decades(self) -> list[tuple[float, str]]:
        powers = range(self.high, self.low - 1, -math.ceil((self.high - self.low) / 6))
        lines = [(self._at(power), _power_of_ten(power)) for power in powers]
        return [*lines, (100, self.below)] if self.below else lines

    def _at(self, power: float) -> float:
        height = 100 - _BELOW if self.below else 100
        return round(height * (self.high - power) / (self.high - self.low), 2)


@dataclass(frozen=True)
class StepPlot:
    """Errors by step, on a logarithmic scale, in percent of the plot's width and height."""

    errors: list[Point]
    over: list[Point]  # the errors above their step's limit
    non_finite: list[float]
    control: list[Point]
    limits: list[Point]  # two for each step, so that even a single step has a line
    median: float | None
    median_limit: float | None  # its height
    decades: list[tuple[float, str]]
    steps: list[tuple[float, int]]


def step_plot(detail: Detail) -> StepPlot | None:
    series = (detail.errors, detail.control, detail.limits, [detail.median_limit])
    sizes = [value for values in series for value in values if value is not None]
    if not detail.errors or not any(0 < size < math.inf for size in sizes):
        return None
    scale = LogScale.around(sizes)
    count = len(detail.errors)

    def x(step: float) -> float:
        return round(100 * (step + 0.5) / count, 2)

    def points(values: list[float | None]) -> list[Point]:
        return [(x(at), scale.y(value)) for at, value in enumerate(values) if value is not None]

    pairs = zip(detail.errors, detail.limits, strict=False)
    finite = [error for error in detail.errors if error is not None]
    return StepPlot(
        errors=points(detail.errors),
        over=points(
            [error if error and limit and error > limit else None for error, limit in pairs]
        ),
        non_finite=[x(at) for at, error in enumerate(detail.errors) if error is None],
        control=points(detail.control),
        limits=[
            (x(at + side), scale.y(limit))
            for at, limit in enumerate(detail.limits[:count])
            if limit is not None
            for side in (-0.5, 0.5)
        ],
        median=median(finite) if finite else None,
        median_limit=scale.y(detail.median_limit) if detail.median_limit else None,
        decades=scale.decades,
        steps=[(x(at), at + 1) for at in range(0, count, math.ceil(count / 8))],
    )


def _power_of_ten(power: int) -> str:
    return f"{10.0**power:g}" if -4 <= power <= 4 else f"1e{power}"
