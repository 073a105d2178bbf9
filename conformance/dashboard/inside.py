"""What the pages show of operators and layers."""

import math
from dataclasses import dataclass, field

from conformance.dashboard.depth import DepthPlot, depth_plot
from conformance.dashboard.explained import Explained
from conformance.dashboard.findings import Entry
from conformance.history.targets import TargetHistory
from conformance.results.inner_errors import OperatorError

_DECADES = 2  # of a bar, on each side of the limit


@dataclass(frozen=True)
class Inside:
    """The errors of a cell's operators, and the plot of its layers."""

    operators: list[OperatorError]
    layers: DepthPlot | None


def inside_of(entry: Entry, explained: Explained | None) -> Inside:
    """From the case's explanation, or else from the checks of its cell that saw the same fault."""
    operators = [operator for case in entry.alike_in_cell for operator in case.operators]
    modules = [module for case in entry.alike_in_cell for module in case.layers]
    if explained:
        operators = explained.explanation.operators or operators
        modules = explained.explanation.modules or modules
    return Inside(operators, depth_plot(modules) if modules else None)


def bar_length(operator: OperatorError) -> int:
    """In percent, with the limit at 50."""
    if not operator.used or operator.used < 0:
        return 100 if operator.problem else 0
    return round(min(100, max(0, 50 + 50 * math.log10(operator.used) / _DECADES)))


@dataclass
class OperatorRow:
    """One operator in one dtype, over all cells of some targets."""

    name: str
    dtype: str
    calls: int = 0
    judged: int = 0
    noise: float | None = None
    gain: float | None = None
    why_not: str | None = None
    wrong: list[Entry] = field(default_factory=list)

    def add(self, operator: OperatorError, entry: Entry) -> None:
        self.calls += operator.calls
        self.judged += operator.judged
        self.noise = _largest(self.noise, operator.noise)
        self.gain = _largest(self.gain, operator.gain)
        self.why_not = self.why_not or operator.why_not
        if operator.problem:
            self.wrong.append(entry)


def operator_rows(targets: list[TargetHistory]) -> list[OperatorRow]:
    """The wrong ones, those that were not judged, and then the others by their noise."""
    rows: dict[tuple[str, str], OperatorRow] = {}
    for target in targets:
        for case in (case for case in target.standing.cases.values() if case.operators):
            entry = Entry(target, case)
            for operator in case.operators:
                if (key := (operator.name, operator.dtype)) not in rows:
                    rows[key] = OperatorRow(*key)
                rows[key].add(operator, entry)
    return sorted(rows.values(), key=lambda row: (not row.wrong, row.judged > 0, -(row.noise or 0)))


def _largest(*values: float | None) -> float | None:
    return max((value for value in values if value is not None), key=abs, default=None)
