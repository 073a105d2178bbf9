"""`conformance report`: the dashboard."""

import argparse
from pathlib import Path

from conformance.cli import UsageError

HELP = "draw the dashboard of one or more runs"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="RUN_DIR", nargs="+", type=Path, help="a run folder, or a folder of them"
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("reports/site"), help="default: %(default)s"
    )


def execute(options: argparse.Namespace) -> int:
    from conformance.dashboard.site import write_site
    from conformance.results.archive import read_runs
    from conformance.results.folder import RunFolderError

    try:
        index = write_site(read_runs(options.runs), options.out)
    except RunFolderError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}; choose another folder.") from None
    print(f"Dashboard: {index.absolute()}")
    print(f"Support matrix: {index.with_name('support.md').absolute()}, and support.csv beside it")
    return 0
