"""A line for each verdict as it comes, under a heading that names its cell."""

from collections import defaultdict

from rich.table import Column, Table
from rich.text import Text

from conformance.results.case import Case, CellId
from conformance.results.check_rows import CheckRows, Row
from conformance.results.weakness import WeakPasses
from conformance.results.wording.phrases import share
from conformance.results.wording.text import printable

_COLOURS = {"pass": "green", "skip": "dim", "fail": "bold red"}


class VerdictLines:
    """Words the verdicts of a run. Those of several cells may arrive mixed."""

    def __init__(self) -> None:
        self._weak = WeakPasses()
        self._rows: defaultdict[CellId, CheckRows] = defaultdict(CheckRows)
        self._cell: CellId | None = None

    def needs_heading(self, case: Case) -> bool:
        return case.cell != self._cell

    def row(self, case: Case) -> Row:
        if self.needs_heading(case):
            self._cell = case.cell
            self._rows[case.cell].begin_again()
        return self._rows[case.cell].row(case, self._weak.why_weak(case))


def as_line(row: Row) -> str:
    return f"{_figures(row).plain}{_message(row)}"


def for_a_terminal(row: Row) -> Table:
    """The line in colour, with a long message wrapped in its own column."""
    figures = _figures(row)
    table = Table.grid(Column(width=len(figures), no_wrap=True), Column(overflow="fold"))
    table.add_row(figures, Text(_message(row), "" if row.case.verdict.is_red else "dim"))
    return table


def _figures(row: Row) -> Text:
    verdict = (f"{row.verdict:<9}", _COLOURS.get(row.verdict, "yellow"))
    used = share(row.case.tolerance_used)
    return Text.assemble(f"  {row.case.check:<10} ", verdict, f"{used:>6}  ")


def _message(row: Row) -> str:
    return " ".join(printable(row.message).split())
