"""The `conformance` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from conformance import shipped
from conformance.matrix.names import suggestion

USAGE_ERROR = 4


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(USAGE_ERROR, f"{self.format_usage()}ERROR: {message}\n")


def _parser() -> tuple[_Parser, list[str]]:
    parser = _Parser(
        prog="conformance",
        description="Judge LLMs on a device against a CPU fp32 reference.",
    )
    version = importlib.metadata.version("llm-conformance")
    parser.add_argument("--version", action="version", version=f"llm-conformance {version}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    matrices = ", ".join(sorted(file.stem for file in shipped.MATRICES.glob("*.toml")))
    run = commands.add_parser(
        "run",
        help="run a matrix",
        usage="conformance run [MATRIX] [--out DIR] [pytest arguments]",
        description=f"MATRIX is a file or a shipped name ({matrices}). Other arguments go to "
        "pytest, such as -m hpu, -k smollm2, -x or --collect-only.",
        allow_abbrev=False,
    )
    run.add_argument("--out", metavar="DIR", help="the run folder (default: under reports/runs/)")

    report = commands.add_parser("report", help="draw the dashboard of one or more runs")
    report.add_argument("runs", metavar="RUN_DIR", nargs="+", type=Path)
    report.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("reports/site"), help="default: %(default)s"
    )
    return parser, list(commands.choices)


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    parser, commands = _parser()
    if words and not words[0].startswith("-") and words[0] not in commands:
        parser.error(f"unknown command {words[0]!r}; {suggestion(words[0], commands)}")
    options, rest = parser.parse_known_args(words)
    if options.command == "run":
        return _run(options.out, rest)
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return _report(options.runs, options.out)


def _run(out: str | None, arguments: list[str]) -> int:
    import pytest

    matrix = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "default"
    checks = shipped.PACKAGE / "checks"
    ours = ["-c", str(checks / "run.ini"), f"--rootdir={checks}", f"--conformance-matrix={matrix}"]
    if out is not None:
        ours.append(f"--conformance-out={out}")
    return int(pytest.main([*ours, *arguments]))


def _report(folders: list[Path], out: Path) -> int:
    from conformance.dashboard.site import write_site
    from conformance.results.folder import RunFolderError, read_run

    try:
        runs = [read_run(folder) for folder in folders]
        index = write_site(runs, out)
    except RunFolderError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return USAGE_ERROR
    except OSError as error:
        print(f"ERROR: {error.filename}: {error.strerror}; choose another folder.", file=sys.stderr)
        return USAGE_ERROR
    for problem in (problem for run in runs for problem in run.problems):
        print(f"WARNING: {problem}", file=sys.stderr)
    print(f"Dashboard: {index.absolute()}")
    return 0
