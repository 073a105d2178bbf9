"""`conformance references`: fill the store, with no device."""

import argparse
import signal

from conformance.cli import read_named

HELP = "fill the reference store, with no device"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Computes the matrix's miniatures, references and controls into CONFORMANCE_CACHE. A copy "
        "of that folder serves `conformance run MATRIX --conformance-references=require`."
    )
    parser.add_argument("matrix", metavar="MATRIX", help="a file or a shipped name")


def execute(options: argparse.Namespace) -> int:
    from conformance.references.filling import fill

    matrix = read_named(options.matrix)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return 0 if fill(matrix, _reference_kinds(), lambda line: print(line, flush=True)) else 1
    except KeyboardInterrupt:
        print("Interrupted; what was computed is in the store.")
        return 2


def _reference_kinds() -> dict[str, str]:
    """The kind of reference that each check names in its marker."""
    import importlib

    from conformance.matrix.names import CHECKS

    kinds = {}
    for check in CHECKS:
        test = getattr(importlib.import_module(f"conformance.checks.test_{check}"), f"test_{check}")
        for mark in test.pytestmark:
            if kind := mark.kwargs.get("reference"):
                kinds[check] = kind
    return kinds
