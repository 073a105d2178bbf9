"""Keep secrets out of all that we write."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

HIDDEN = "***"
_SHORTEST = 4  # a shorter value would blank out ordinary words and numbers
_HUB_TOKEN = r"(?:hf|api_org)_[A-Za-z0-9]{20,}"
# TOKENIZERS_PARALLELISM, max_new_tokens and KEYBOARD are no secrets.
_SECRET_NAME = re.compile(
    r"(?i:token(?!iz|s\b|s_)|secret|passw(or)?d)|(?i:keys?)(?![a-z]|[A-Z]{2})"
)
_SWITCHES = ("true", "false")  # as in HF_HUB_DISABLE_IMPLICIT_TOKEN
_ONLY_A_VARIABLE = re.compile(r"\$\{\w+\}")


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def secret_values(table: Mapping[str, Any]) -> Iterator[str]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from secret_values(value)
        elif isinstance(value, str) and is_secret_name(name):
            yield value


class Scrubber:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {
            form
            for secret in secrets
            for form in (secret, repr(secret)[1:-1], " ".join(secret.split()), *secret.splitlines())
            if len(form) >= _SHORTEST and form.lower() not in _SWITCHES
        }
        longest_first = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile("|".join([*map(re.escape, longest_first), _HUB_TOKEN]))

    def text(self, text: str) -> str:
        return self._pattern.sub(HIDDEN, text)

    def table(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """A copy fit to record. A secret's `${NAME}` stays, since it tells nothing."""
        return {name: self._value(name, value) for name, value in table.items()}

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return self.table(value)
        if isinstance(value, list):
            return [self._value(name, item) for item in value]
        if is_secret_name(name) and not _ONLY_A_VARIABLE.fullmatch(str(value)):
            return HIDDEN
        return self.text(value) if isinstance(value, str) else value
