"""The end of a run in the terminal: a grid for each target, then a line for each red cell."""

from pathlib import Path

import pytest

from conformance import shipped
from conformance.history.nights import package_versions
from conformance.history.signatures import grouped
from conformance.matrix.cells import Matrix
from conformance.matrix.unmatched import unmatched_rules
from conformance.references.tally import Tally
from conformance.results.case import Verdict
from conformance.results.folder import Run, TargetRecord
from conformance.results.grid import CellSummary, Grid, grids_by_target, reached_a_device
from conformance.results.opinions import has_one_opinion, one_opinion_remark
from conformance.results.stale import stale_entries
from conformance.results.wording.commands import our_command
from conformance.results.wording.loss import loss_figures
from conformance.results.wording.phrases import some_of
from conformance.results.wording.text import one_line

_MOST_ROWS = 16  # past that, the rows that are all green are only counted
_COLUMN = 18


def print_summary(
    terminal: pytest.TerminalReporter, run: Run, folder: Path, matrix: Matrix, tally: Tally
) -> None:
    terminal.ensure_newline()
    terminal.section("conformance")
    grids = grids_by_target(run.cases)
    for name, grid in grids.items():
        _print_grid(terminal, name, run.header.targets[name], grid)
    terminal.line("")
    cells = [cell for grid in grids.values() for cell in grid.cells]
    for line in _losses(cells):
        terminal.line(line)
    for cell in cells:
        if cell.verdict in (Verdict.FAIL, Verdict.ERROR):
            terminal.line(_red_line(cell, matrix), red=True)
            for case in cell.red:
                if case.reproduction:
                    terminal.line(f"  To see the failure of {case.check}:")
                    terminal.line(case.reproduction.indented(4))
    for alike in grouped((cell for cell in cells if cell.weakness), lambda cell: cell.why_weak):
        names = some_of(str(cell.worst.cell) for cell in alike)
        terminal.line(f"WEAK {names}: {alike[0].why_weak}", yellow=True)
    for stale in stale_entries(run.cases):
        terminal.line(f"STALE {stale}", yellow=True)
    for unmatched in unmatched_rules(matrix):
        terminal.line(f"UNMATCHED {unmatched}", yellow=True)
    for card, why in run.header.sick_cards.items():
        terminal.line(f"SICK {card} was taken out: {why}.", red=True)
    for case in run.cases:
        if case.note:
            terminal.line(f"NOTE {case.cell} {case.check}: {case.note}", yellow=True)
    for line in _recompiling(run):
        terminal.line(line, yellow=True)
    if not_run := sum(case.verdict is Verdict.NOT_RUN for case in run.cases):
        resume = our_command("run", _matrix_name(matrix.file), "--out", folder, "--resume")
        terminal.line(f"{not_run} planned case(s) did not run. Resume: {resume}", red=True)
    if not reached_a_device(run.cases):
        terminal.line("No case reached a device, so this run tested nothing.", red=True)
    if remark := one_opinion_remark(run.cases):
        targets = some_of(case.target for case in run.cases if has_one_opinion(case))
        terminal.line(f"One opinion on {targets}: {remark}")
    for name, seconds in run.header.card_seconds.items():
        if seconds.working:
            terminal.line(f"Card time:  {name} {seconds}")
    if tally:
        terminal.line(f"References: {tally}")
    terminal.line(f"Results:    {folder}")
    terminal.line(f"Dashboard:  {folder / 'dashboard' / 'index.html'}", bold=True)


def _losses(cells: list[CellSummary]) -> list[str]:
    """A line for each quantised cell, the largest KL first."""
    cases = [cell.loss for cell in cells if cell.loss and loss_figures(cell.loss)]
    cases.sort(key=lambda case: -(case.kl or 0))
    lines = [f"QUALITY {case.cell}: {', '.join(loss_figures(case))}" for case in cases]
    rest = len(lines) - _MOST_ROWS
    return lines[:_MOST_ROWS] + [f"QUALITY of {rest:,} more: see the dashboard"] * (rest > 0)


def _recompiling(run: Run) -> list[str]:
    """A line for each target that compiles for each token, with its first case that did."""
    lines: dict[str, str] = {}
    for case in run.cases:
        if case.compilations and case.compilations.is_one_for_each_token:
            line = f"RECOMPILES {case.cell} {case.check}: {case.compilations}."
            lines.setdefault(case.target, line)
    return list(lines.values())


def _print_grid(
    terminal: pytest.TerminalReporter, name: str, target: TargetRecord, grid: Grid
) -> None:
    terminal.write(name, bold=True)
    if all(cell.verdict is Verdict.SKIP for cell in grid.cells):
        terminal.line(f"  skipped: {target.absent or grid.cells[0].worst.message}", yellow=True)
        return
    shown = target.versions if target.served else {"torch", "transformers", *target.modified}
    versions = [one_line(f"{p} {v}") for p, v in package_versions(target).items() if p in shown]
    terminal.line("  " + ", ".join(filter(None, [target.device_name, *versions])))
    rows = grid.rows
    if len(rows) > _MOST_ROWS:
        rows = {
            model: row
            for model, row in rows.items()
            if any(cell.verdict is not Verdict.PASS or cell.weakness for cell in row.values())
        }
    width = max(map(len, rows), default=0) + 4
    if rows:
        terminal.line((" " * width + "".join(d.ljust(_COLUMN) for d in grid.dtypes)).rstrip())
    for model, row in rows.items():
        terminal.write(f"  {model}".ljust(width))
        for dtype in grid.dtypes:
            cell = row.get(dtype)
            colour = _colour(cell) if cell else "light"
            terminal.write((_label(cell) if cell else "-").ljust(_COLUMN), **{colour: True})
        terminal.line("")
    if hidden := len(grid.rows) - len(rows):
        terminal.line(
            f"  {hidden} {'other ' if rows else ''}models pass in every dtype", green=True
        )


def _colour(cell: CellSummary) -> str:
    if cell.verdict.is_red:
        return "red"
    return "green" if cell.verdict is Verdict.PASS and not cell.weakness else "yellow"


def _label(cell: CellSummary) -> str:
    if cell.verdict in (Verdict.FAIL, Verdict.ERROR):
        return f"{cell.verdict.value.upper()} {cell.worst.check}"
    if cell.verdict is Verdict.PASS:
        return f"pass {cell.passed}/{len(cell.cases)}" + " weak" * bool(cell.weakness)
    return str(cell.verdict.value)


def _red_line(cell: CellSummary, matrix: Matrix) -> str:
    case = cell.worst
    others = [
        red.check for red in cell.red if red is not case and red.verdict is not Verdict.NOT_RUN
    ]
    also = ""
    if others:
        also = f" Also red: {', '.join(others) if len(others) < 5 else f'{len(others)} more'}."
    rerun = our_command("run", _matrix_name(matrix.file), "-k", f"[{case.cell}]")
    verdict = case.verdict.value.upper()
    message = case.message.removesuffix(".")  # an exception's text may have none
    return f"{verdict} {case.cell} {case.check} ({case.cause}): {message}.{also} Rerun: {rerun}"


def _matrix_name(file: Path) -> str:
    if file.parent == shipped.MATRICES and not Path(file.stem).is_file():
        return file.stem
    return str(file)
