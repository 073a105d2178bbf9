"""Run pytest on the checks from the command line, deaf to the current folder's settings."""

import re
from collections.abc import Callable, Generator

import pytest

from conformance import shipped

# Those of pytest's flags that the docs name, as candidates for a misspelt one.
PYTEST_FLAGS = (
    *("--collect-only", "--maxfail", "--junitxml", "--alluredir", "--verbose", "--quiet"),
    *("--conformance-require", "--conformance-references"),
)


class _UnknownFlags:
    """Replaces pytest's usage text, which is not that of our command."""

    def __init__(self, complain: Callable[[list[str]], str]) -> None:
        self._complain = complain

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        try:
            return (yield)
        except pytest.UsageError as error:
            if unknown := re.search(r"unrecognized arguments: (.*)", str(error)):
                raise pytest.UsageError(self._complain(unknown[1].split())) from None
            raise


def run_checks(matrix: str, arguments: list[str], complain: Callable[[list[str]], str]) -> int:
    """`complain` words the error for arguments that pytest does not know."""
    checks = shipped.PACKAGE / "checks"
    ours = ["-c", str(checks / "run.ini"), f"--rootdir={checks}", f"--conformance-matrix={matrix}"]
    try:
        return int(pytest.main([*ours, *arguments], [_UnknownFlags(complain)]))
    except KeyboardInterrupt:  # raised before pytest handles it, or while the dashboard is drawn
        return int(pytest.ExitCode.INTERRUPTED)
