"""`conformance run`: pytest on the checks, deaf to the folder's own settings."""

import argparse

from conformance import shipped

HELP = "run a matrix"
PASSES_ON = True


def configure(parser: argparse.ArgumentParser) -> None:
    matrices = ", ".join(sorted(file.stem for file in shipped.MATRICES.glob("*.toml")))
    parser.usage = "conformance run [MATRIX] [--out DIR] [pytest arguments]"
    parser.description = (
        f"MATRIX is a file or a shipped name ({matrices}). Other arguments go to "
        "pytest, such as -m hpu, -k smollm2, -x or --collect-only."
    )
    parser.add_argument("--out", metavar="DIR", help="the run folder (default: in reports/runs/)")


def execute(options: argparse.Namespace) -> int:
    import pytest

    arguments = options.rest
    matrix = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "default"
    checks = shipped.PACKAGE / "checks"
    ours = ["-c", str(checks / "run.ini"), f"--rootdir={checks}", f"--conformance-matrix={matrix}"]
    if options.out is not None:
        ours.append(f"--conformance-out={options.out}")
    return int(pytest.main([*ours, *arguments]))
