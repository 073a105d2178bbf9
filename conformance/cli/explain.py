"""`conformance explain`: where a red cell's wrong answer begins."""

import argparse
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from conformance.cli import UsageError
from conformance.cli._cell import add_cell_arguments, cell_named, matrix_of

if TYPE_CHECKING:
    from conformance.results.case import Case, CellId
    from conformance.results.folder import Run

HELP = "find where a red cell's wrong answer begins"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Runs the cell again, names the first module that goes wrong, and writes a script for a "
        "bug report. Exits with 1 if the failure cannot be reproduced."
    )
    add_cell_arguments(parser)


def execute(options: argparse.Namespace) -> int:
    from conformance.results.case import Verdict

    run, cases = cell_named(options)
    if not any(case.verdict in (Verdict.FAIL, Verdict.KNOWN) for case in cases):
        print(f"No case of {cases[0].cell} failed in this run, so there is nothing to explain.")
        errors = [case for case in cases if case.verdict is Verdict.ERROR]
        for case in errors[:1]:
            print(f"{case.check} could not be decided: {case.message}")
        return 1 if errors else 0
    if (status := explain_cell(options.run, run, cases[0].cell, options.matrix)) == 0:
        print(f"Dashboard: {options.run / 'dashboard' / 'index.html'}")
    return status


def explain_cell(folder: Path, run: "Run", cell: "CellId", moved_matrix: str | None) -> int:
    """The cell has a case that failed. Returns an exit code."""
    from conformance.dashboard.site import write_site
    from conformance.explain.command import explain
    from conformance.history.archive import read_runs
    from conformance.results.case import Verdict

    failed = (c for c in run.cases if c.cell == cell and c.verdict in (Verdict.FAIL, Verdict.KNOWN))
    # Prefer a failure that a module can have caused.
    case = min(failed, key=_has_no_module)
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


def _has_no_module(case: "Case") -> bool:
    from conformance.results.case import Stage
    from conformance.worker.protocol.verdicts import Cause

    is_of_no_device = case.cause in (Cause.SOFTWARE_DIFFERS, Cause.QUALITY_LOSS)
    return is_of_no_device or case.stage not in (Stage.GENERATE, Stage.COMPARE)
