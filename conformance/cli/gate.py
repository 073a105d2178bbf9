"""`conformance gate`: is this run worse than that one?"""

import argparse
import contextlib
import io
import math
import sys
from pathlib import Path

from conformance.cli import UsageError

HELP = "compare a run with a baseline; exit 1 on a regression or on lost coverage"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN_DIR", type=Path, help="a run folder, or a folder of them"
    )
    parser.add_argument("--baseline", metavar="RUN_DIR", type=Path, required=True, help="likewise")
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for a CI summary")
    parser.add_argument(
        "--max-slowdown",
        metavar="PERCENT",
        type=_share,
        nargs="?",
        const=0.1,
        help="fail if a cell is slower by more than this (default: 10%%) and than its own noise",
    )


def _share(text: str) -> float:
    """10, 10% and 0.1 are the same: nobody gates on a tenth of a percent."""
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text.strip().removesuffix("%"))) < math.inf:
            return number if number < 1 and "%" not in text else number / 100
    raise argparse.ArgumentTypeError(f"{text!r} is no share; write it like 10%.")


def execute(options: argparse.Namespace) -> int:
    from conformance.dashboard.gate import Gate
    from conformance.dashboard.history import fold
    from conformance.results.archive import read_runs
    from conformance.results.folder import RunFolderError

    try:
        baseline, run = (fold(read_runs([path])) for path in (options.baseline, options.run))
    except RunFolderError as error:
        raise UsageError(str(error)) from None
    gate = Gate(baseline, run, options.max_slowdown)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows' default encoding lacks "→", and a crash would exit 1 like a failed gate.
        sys.stdout.reconfigure(encoding="utf-8")
    print(gate.markdown() if options.markdown else gate.text())
    return 0 if gate.is_open else 1
