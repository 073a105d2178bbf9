"""The arguments that name one cell of a finished run."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from conformance.cli import UsageError, read_named
from conformance.matrix import names

if TYPE_CHECKING:
    from conformance.matrix.cells import CellPlan, Matrix
    from conformance.results.case import Case, CellId
    from conformance.results.folder import Run


def add_cell_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN_DIR", type=Path)
    for name in ("model", "target", "dtype"):
        parser.add_argument(name, metavar=name.upper())
    parser.add_argument("--matrix", help="the run's matrix, if it has moved since")


def cell_named(options: argparse.Namespace) -> tuple["Run", list["Case"]]:
    from conformance.results.folder import RunFolderError, read_run

    try:
        run = read_run(options.run)
    except RunFolderError as error:
        raise UsageError(str(error)) from None
    cases = run.cases
    for key, spelt in (
        ("model", names.folded),
        ("target", names.folded),
        ("dtype", names.dtype_name),
    ):
        typed = getattr(options, key)
        valid = dict.fromkeys(getattr(case, key) for case in cases)
        cases = [case for case in cases if spelt(getattr(case, key)) == spelt(typed)]
        if not cases:
            raise UsageError(
                f"{options.run} has no such cell with the {key} {typed!r}; "
                + names.suggestion(typed, valid)
            )
    return run, cases


def matrix_of(run: "Run", cell: "CellId", moved: str | None) -> tuple["Matrix", "CellPlan"]:
    from conformance.execution.record.run_inputs import has_settings_of
    from conformance.matrix.read import ONLY_THE_CALLER
    from conformance.matrix.stacks import LIVE

    if run.header.targets[cell.target].stack == LIVE:
        raise UsageError(f"{cell}: {ONLY_THE_CALLER}")
    try:
        matrix = read_named(moved or run.header.matrix_file or run.header.matrix)
    except UsageError as error:
        raise UsageError(f"{error} If the run's matrix has moved, add --matrix FILE.") from None
    if (plan := matrix.cells.get(str(cell))) is None:
        raise UsageError(
            f"{matrix.file} has no cell {cell}: give the run's own matrix with --matrix."
        )
    if run.header.settings_digest and not has_settings_of(run.header, matrix):
        print(f"{matrix.file.name} has changed since the run; it is used as it is now.")
    return matrix, plan
