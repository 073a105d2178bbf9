"""`conformance report`: the dashboard."""

import argparse
import errno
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
    from conformance.history.archive import read_runs
    from conformance.results.folder import RunFolderError

    try:
        index = write_site(read_runs(options.runs), options.out)
    except RunFolderError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(_cannot_write(error, options.out)) from None
    print(f"Dashboard: {index.absolute()}")
    print(f"Support matrix: {index.with_name('support.md').absolute()}, and support.csv beside it")
    print(f"Feature table: {index.with_name('features.md').absolute()}")
    print(f"A conformance statement for each target: {index.with_name('statements').absolute()}")
    return 0


def _cannot_write(error: OSError, folder: Path) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"There is no room for the site in {folder} ({error.strerror}). Nothing there was "
            "replaced. Make room, or choose another folder."
        )
    return f"{error.filename or folder}: {error.strerror}; choose another folder."
