"""The geometry of the modules' plot: error ÷ limit for each module, in order of execution."""

import math
from dataclasses import dataclass

from conformance.dashboard.plots import LogScale, Point
from conformance.results.inner_errors import ModuleError

_COLUMNS = 400  # more would add to the page's size and not to the picture
_LEAST = 1e-3  # smaller ratios share one line, or they would take up most of the plot
_LISTED = 12


@dataclass(frozen=True)
class DepthPlot:
    """The plot of error ÷ limit by module, in percent of its width and height."""

    ratios: list[Point]
    non_finite: list[float]
    limit: float
    first: ModuleError | None  # to be over its limit
    first_over: Point | None
    phases: list[tuple[float, str]]  # the position at which each phase begins
    decades: list[tuple[float, str]]
    ticks: list[tuple[float, int]]
    count: int
    per_point: int  # a point is the worst of so many modules
    listed: list[tuple[int, ModuleError]]  # `first`, and then the worst, with their numbers


def depth_plot(modules: list[ModuleError]) -> DepthPlot:
    count = len(modules)
    scale = LogScale.around([0.5, 1, *(module.ratio for module in modules)], _LEAST)
    first = next((at for at, module in enumerate(modules) if module.is_over), None)
    per_point = math.ceil(count / _COLUMNS)

    def x(at: int) -> float:
        return round(100 * (at + 0.5) / count, 2)

    def point(at: int) -> Point:
        return x(at), scale.y(modules[at].ratio)

    def worst(span: range) -> int:
        return max(span, key=lambda at: modules[at].ratio)

    spans = (range(count)[at : at + per_point] for at in range(0, count, per_point))
    drawn = sorted({*map(worst, spans), *([] if first is None else [first])})
    # A NaN spreads to all later modules, so one mark per twentieth of the width is enough.
    spoilt = {20 * at // count: x(at) for at in reversed(drawn) if modules[at].error is None}
    starts = {module.phase: at for at, module in reversed(list(enumerate(modules)))}
    ranked = sorted(range(count), key=lambda at: (at != first, -modules[at].ratio))[:_LISTED]
    return DepthPlot(
        ratios=[point(at) for at in drawn],
        non_finite=sorted(spoilt.values()),
        limit=scale.y(1),
        first=None if first is None else modules[first],
        first_over=None if first is None else point(first),
        phases=sorted((round(100 * at / count, 2), phase) for phase, at in starts.items()),
        decades=scale.decades,
        ticks=[(x(at), at + 1) for at in range(0, count, math.ceil(count / 6))],
        count=count,
        per_point=per_point,
        listed=[(at + 1, modules[at]) for at in ranked],
    )
