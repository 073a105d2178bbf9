"""`conformance report`: the dashboard."""

import argparse
import sys
from pathlib import Path

from conformance.cli import UsageError

HELP = "draw the dashboard of one or more runs"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN_DIR", nargs="+", type=Path)
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("reports/site"), help="default: %(default)s"
    )


def execute(options: argparse.Namespace) -> int:
    from conformance.dashboard.site import write_site
    from conformance.results.folder import RunFolderError, read_run

    try:
        runs = [read_run(folder) for folder in options.runs]
        index = write_site(runs, options.out)
    except RunFolderError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}; choose another folder.") from None
    for problem in (problem for run in runs for problem in run.problems):
        print(f"WARNING: {problem}", file=sys.stderr)
    print(f"Dashboard: {index.absolute()}")
    return 0
