"""The `conformance` command. Each public module here is a subcommand of its name.

A module has `HELP`, `configure(parser)` and `execute(options) -> int`. It imports what is slow
inside `execute`. With `PASSES_ON = True`, unknown arguments reach it as `options.rest`,
and its own flags as `options.flags`.
"""

import argparse
import difflib
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from conformance import __version__
from conformance.matrix.names import suggestion

if TYPE_CHECKING:
    from conformance.matrix.cells import Matrix

USAGE_ERROR = 4


class UsageError(Exception):
    """An error that ends a command with exit code 4. Its message gives the next step."""


def read_named(matrix: str) -> "Matrix":
    """Read a matrix for a command that does not know the lab's own checks."""
    from conformance.matrix.layers import MatrixError
    from conformance.matrix.read import read_matrix
    from conformance.supervisor.cores import cores_setting

    try:
        cores_setting(os.environ)
        return read_matrix(matrix, Path.cwd(), os.environ, own_checks=None)
    except MatrixError as error:
        raise UsageError(str(error)) from None


def unrecognized(words: list[str], flags: Iterable[str]) -> str:
    typed = next((word.partition("=")[0] for word in words if word.startswith("-")), "")
    bare = [flag.lstrip("-") for flag in flags]  # or the dashes would make any two alike
    close = difflib.get_close_matches(typed.lstrip("-").lower(), bare, 1)
    advice = f"did you mean '--{close[0]}'?" if close else "see --help."
    return f"unrecognized arguments: {' '.join(words)}; {advice}"


class _Parser(argparse.ArgumentParser):
    @property
    def flags(self) -> list[str]:
        return [flag for flag in self._option_string_actions if flag.startswith("--")]

    def error(self, message: str) -> NoReturn:
        self.exit(USAGE_ERROR, f"{self.format_usage()}ERROR: {message}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text may not fit a console's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(
        prog="conformance",
        description="Judge LLMs on a device against a CPU fp32 reference.",
    )
    parser.add_argument("--version", action="version", version=f"llm-conformance {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {
        found.name.replace("_", "-"): importlib.import_module(f"{__name__}.{found.name}")
        for found in pkgutil.iter_modules(__path__)
        if not found.name.startswith("_")
    }
    for name, command in commands.items():
        command.configure(subparsers.add_parser(name, help=command.HELP, allow_abbrev=False))

    words = list(sys.argv[1:] if arguments is None else arguments)
    if words and not words[0].startswith("-") and words[0] not in commands:
        parser.error(f"unknown command {words[0]!r}; {suggestion(words[0], commands)}")
    options, rest = parser.parse_known_args(words)
    command, options.rest = commands[options.command], rest
    own = subparsers.choices[options.command]
    options.flags = own.flags
    if rest and not getattr(command, "PASSES_ON", False):
        own.error(unrecognized(rest, own.flags))
    try:
        status = int(command.execute(options))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except UsageError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return USAGE_ERROR
