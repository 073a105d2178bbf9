"""Hide secrets in the texts of a case, wherever in the case they stand."""

from collections.abc import Callable
from typing import Any

from conformance.results.case import Case
from conformance.results.secrets.scrubber import Scrubber
from conformance.results.wording.excerpts import excerpt
from conformance.results.wording.text import one_line, printable

# The keys of a case and of an explanation whose text may repeat a setting.
_SENTENCES = ("message", "note", "advice", "location", "gaps", "reason", "why_not", "summary")
_VERBATIM = ("proof", "name", "reference_text", "device_text", "expected", "came")
_COMMANDS = ("curl", "start")  # never cut, or they would not run
_LONGEST_SENTENCE, _LONGEST_VERBATIM = 900, 2000


def publishable(case: Case, scrubber: Scrubber) -> Case:
    """The case as the run folder, the terminal and the exports get it."""

    def cleaned(key: str, text: str) -> str:
        text = scrubber.text(text)  # before it is cut, or half of a secret could remain
        if key in _COMMANDS:
            return text
        if key in _VERBATIM:
            return printable(text)[:_LONGEST_VERBATIM]
        return excerpt(text) if key == "log" else one_line(text, _LONGEST_SENTENCE)

    return Case.model_validate(with_texts(case.model_dump(), cleaned))


def with_texts(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A copy of a record's plain data, with `change(key, text)` in place of each free text."""
    if isinstance(value, dict):
        return {name: with_texts(item, change, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_texts(item, change, key) for item in value]
    is_free_text = isinstance(value, str) and key in (*_SENTENCES, *_VERBATIM, *_COMMANDS, "log")
    return change(key, value) if is_free_text else value
