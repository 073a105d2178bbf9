"""`conformance explain`: where a red cell's wrong answer begins."""

import argparse
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from conformance.cli import UsageError
from conformance.cli._cell import add_cell_arguments, cell_named, matrix_of
from conformance.matrix import names

if TYPE_CHECKING:
    from conformance.results.case import CellId
    from conformance.results.folder import Run

HELP = "find where a red cell's wrong answer begins"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs the cell again, names the first module that goes wrong, and writes a script for a "
        "bug report. Exits with 1 if the failure cannot be reproduced."
    )
    add_cell_arguments(parser)
    parser.add_argument("--check", help="the case to explain, if the cell has several faults")


def execute(options: argparse.Namespace) -> int:
    from conformance.results.case import Verdict

    run, cases = cell_named(options)
    if not (failed := [c.check for c in cases if c.verdict in (Verdict.FAIL, Verdict.KNOWN)]):
        print(f"No case of {cases[0].cell} failed in this run, so there is nothing to explain.")
        errors = [case for case in cases if case.verdict is Verdict.ERROR]
        for case in errors[:1]:
            print(f"{case.check} could not be decided: {case.message}")
        return 1 if errors else 0
    if (check := options.check and names.folded(options.check)) and check not in failed:
        raise UsageError(f"--check: {check!r} did not fail; {names.suggestion(check, failed)}")
    if (status := explain_cell(options.run, run, cases[0].cell, options.matrix, check)) == 0:
        print(f"Dashboard: {options.run / 'dashboard' / 'index.html'}")
    return status


def explain_cell(
    folder: Path, run: "Run", cell: "CellId", moved_matrix: str | None, check: str | None = None
) -> int:
    """The cell has a case that failed. Returns an exit code."""
    from conformance.dashboard.site import write_site
    from conformance.explain.command import explain
    from conformance.history.archive import read_runs
    from conformance.results.explanations import case_to_explain

    case = case_to_explain(c for c in run.cases if c.cell == cell and c.check == (check or c.check))
    assert case is not None
    matrix, plan = matrix_of(run, cell, moved_matrix)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if not explain(folder, matrix, plan, case, lambda line: print(line, flush=True)):
            return 1
        write_site(read_runs([folder]), folder / "dashboard")
    except KeyboardInterrupt:
        return 2
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be written ({error.strerror}).") from None
    return 0
