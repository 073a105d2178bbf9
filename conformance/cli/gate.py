"""`conformance gate`: is this run worse than that one?"""

import argparse
import contextlib
import io
import math
import sys
from pathlib import Path

from conformance.cli import UsageError
from conformance.history.slowdown import DEFAULT_LIMIT

HELP = "compare a run with a baseline; exit 1 on a regression or on lost coverage"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run", metavar="RUN_DIR", type=Path, help="a run folder, or a folder of them"
    )
    parser.add_argument(
        "--baseline",
        metavar="RUN_DIR",
        type=Path,
        required=True,
        help="an earlier run, or the folder of all runs",
    )
    parser.add_argument("--markdown", action="store_true", help="print Markdown, for a CI summary")
    parser.add_argument(
        "--max-slowdown",
        metavar="PERCENT",
        type=_share,
        nargs="?",
        const=DEFAULT_LIMIT,
        help="fail if a cell is slower by over this percentage (default: 10) and its own noise",
    )


def _share(text: str) -> float:
    """The number is a percentage, with or without its sign."""
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(text.strip().removesuffix("%"))) < math.inf:
            return number / 100
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage; write it like 10 or 10%.")


def execute(options: argparse.Namespace) -> int:
    from conformance.exports.baseline import fold_baseline
    from conformance.exports.gate import Gate
    from conformance.history.archive import read_runs
    from conformance.history.targets import fold
    from conformance.results.folder import RunFolderError

    try:
        run = fold(read_runs([options.run]))
        baseline = fold_baseline(read_runs([options.baseline]), run)
    except RunFolderError as error:
        raise UsageError(str(error)) from None
    if run.targets and not baseline.targets:
        raise UsageError(
            f"{options.baseline} holds no night before the one in {options.run}, and a run is "
            "never compared with itself. Name a baseline that has an earlier run."
        )
    gate = Gate(baseline, run, options.max_slowdown)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows' default encoding lacks "→", and a crash would exit 1 like a failed gate.
        sys.stdout.reconfigure(encoding="utf-8")
    print(gate.markdown() if options.markdown else gate.text())
    return 0 if gate.is_open else 1
