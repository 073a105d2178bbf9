"""The end of `conformance check`: a table of checks, the cause of a red one, and one verdict."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conformance.results.case import Case, Verdict
from conformance.results.folder import Run
from conformance.results.grid import CellSummary, grids_by_target, reached_a_device
from conformance.results.phrases import blame_in_words, counted, share
from conformance.results.text import one_line

_COLOURS = {Verdict.PASS: "green", Verdict.SKIP: "dim", Verdict.FAIL: "bold red"}


def cells_of(run: Run) -> list[CellSummary]:
    return [cell for grid in grids_by_target(run.cases).values() for cell in grid.cells]


def subject(run: Run) -> str:
    """Such as `gpt2 on cuda (H100)`."""
    case = run.cases[0]
    device = run.header.targets[case.target].device_name
    return one_line(f"{case.model} on {case.target}" + (f" ({device})" if device else ""))


def rows_of(cell: CellSummary) -> list[tuple[Case, str]]:
    """Each case with its message, unless the case above has the same."""
    above = [None, *(case.message for case in cell.cases)]
    pairs = zip(cell.cases, above, strict=False)
    return [(case, "likewise" if case.message == last else case.message) for case, last in pairs]


def diagnosis(case: Case) -> dict[str, str]:
    facts = {
        "cause": case.cause,
        "blame": blame_in_words(case),
        "at": case.location,
        "note": case.note,
        # `check` runs that command itself.
        "advice": None if "`conformance explain`" in (case.advice or "") else case.advice,
    }
    return {name: one_line(str(value)) for name, value in facts.items() if value}


def show_checks(console: Console, run: Run) -> None:
    for cell in cells_of(run):
        first = cell.cases[0]
        console.out(f"\n{subject(run)} in {first.dtype}", style="bold")
        if console.is_terminal:
            console.print(_table(cell))
        else:
            for case, message in rows_of(cell):
                used = share(case.tolerance_used)
                console.out(f"  {case.check:<11}{case.verdict.value:<8}{used:>7}  {message}")
        for case in cell.cases:
            if case.speed:
                console.out(f"Speed: {case.speed}")
        if cell.verdict in (Verdict.FAIL, Verdict.ERROR):
            console.out(f"\n{cell.worst.check}: {cell.worst.message}", style="red")
            for name, value in diagnosis(cell.worst).items():
                console.out(f"  {name:<8}{value}")


def _table(cell: CellSummary) -> Table:
    table = Table("check", "verdict", box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("tolerance\nused", justify="right")
    table.add_column("", overflow="fold")
    for case, message in rows_of(cell):
        verdict = Text(case.verdict.value, _COLOURS.get(case.verdict, "yellow"))
        said = Text(message, "" if case.verdict.is_red else "dim")
        table.add_row(Text(case.check), verdict, share(case.tolerance_used), said)
    return table


def verdict_of(run: Run) -> Text:
    cells = cells_of(run)
    if failed := [cell for cell in cells if cell.verdict is Verdict.FAIL]:
        hows = (f"{c.worst.check} in {c.worst.dtype} ({c.worst.cause})" for c in failed)
        return Text(f"FAIL: {subject(run)} fails {', '.join(hows)}.", "bold red")
    undecided = [cell.worst for cell in cells if cell.verdict.is_red]
    if undecided or not reached_a_device(run.cases):
        return Text(f"NO VERDICT: {(undecided or run.cases)[0].message}", "bold yellow")
    passed = sum(cell.passed for cell in cells)
    dtypes = ", ".join(cell.cases[0].dtype for cell in cells if cell.passed)
    skipped = f"; {len(run.cases) - passed} did not apply" if passed < len(run.cases) else ""
    weak = "".join(f" In {c.cases[0].dtype} it is {c.weakness}." for c in cells if c.weakness)
    said = f"PASS: {subject(run)} passes {counted(passed, 'check')} in {dtypes}{skipped}.{weak}"
    return Text(said, "bold green")
