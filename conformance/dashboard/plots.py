"""The geometry of the plots; the templates draw it."""

import math
from dataclasses import dataclass
from statistics import median

from conformance.results.case import Detail

Point = tuple[float, float]


@dataclass(frozen=True)
class StepPlot:
    """Errors by step, on a logarithmic scale, in percent of the plot's width and height."""

    errors: list[Point]
    over: list[Point]  # the errors above their step's limit
    non_finite: list[float]
    control: list[Point]
    limits: list[Point]
    median: float | None
    median_limit: float | None  # its height
    decades: list[tuple[float, str]]
    steps: list[tuple[float, int]]


def step_plot(detail: Detail) -> StepPlot | None:
    series = (detail.errors, detail.control, detail.limits, [detail.median_limit])
    sizes = [value for values in series for value in values if value and 0 < value < math.inf]
    if not detail.errors or not sizes:
        return None
    low = math.floor(math.log10(min(sizes)))
    high = math.floor(math.log10(max(sizes))) + 1
    count = len(detail.errors)

    def x(step: int) -> float:
        return round(100 * (step + 0.5) / count, 2)

    def y(value: float) -> float:
        exponent = math.log10(value) if value > 0 else low  # an exact answer sits on the floor
        return round(100 * (high - exponent) / (high - low), 2)

    def points(values: list[float | None]) -> list[Point]:
        return [(x(at), y(value)) for at, value in enumerate(values) if value is not None]

    pairs = zip(detail.errors, detail.limits, strict=False)
    finite = [error for error in detail.errors if error is not None]
    return StepPlot(
        errors=points(detail.errors),
        over=points(
            [error if error and limit and error > limit else None for error, limit in pairs]
        ),
        non_finite=[x(at) for at, error in enumerate(detail.errors) if error is None],
        control=points(detail.control),
        limits=points(detail.limits),
        median=median(finite) if finite else None,
        median_limit=y(detail.median_limit) if detail.median_limit else None,
        decades=[
            (round(100 * (high - power) / (high - low), 2), _power_of_ten(power))
            for power in range(high, low - 1, -math.ceil((high - low) / 7))
        ],
        steps=[(x(at), at + 1) for at in range(0, count, math.ceil(count / 8))],
    )


def _power_of_ten(power: int) -> str:
    return f"{10.0**power:g}" if -3 <= power <= 3 else f"1e{power}"
