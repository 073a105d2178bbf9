"""A cell's cases as the rows of a table, which does not repeat what the rows above have said."""

import re
from typing import NamedTuple

from conformance.results.case import Case, Verdict

_BETWEEN_SENTENCES = re.compile(r"(?<=\.) (?=[A-Z])")


class Row(NamedTuple):
    """A case in a table of checks."""

    case: Case
    verdict: str
    message: str


class CheckRows:
    """Makes the rows of one cell, from its cases in the order of running."""

    def __init__(self) -> None:
        self._above: str | None = None
        self._said: set[str] = set()  # by passes, such as where the cell's truth came from

    def begin_again(self) -> None:
        """The next row does not stand below the last one."""
        self._above = None

    def row(self, case: Case, why_weak: str | None) -> Row:
        sentences = _BETWEEN_SENTENCES.split(case.message)
        new = [each for each in sentences if each not in self._said] or sentences
        if case.verdict is Verdict.PASS:
            self._said.update(sentences)
        message = " ".join(filter(None, [*new, why_weak]))
        above, self._above = self._above, message
        verdict = "weak pass" if why_weak else case.verdict.value
        return Row(case, verdict, "same as above" if message == above else message)
