"""A lab's own prompts and conversations, read from JSON Lines files."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.matrix import names
from conformance.matrix.layers import MatrixError
from conformance.matrix.schema import PromptSet

MAX_BYTES = 16 << 20
MAX_PROMPTS = 1_000
MAX_CHARACTERS = 100_000
_ROLES = ("system", "user", "assistant")
_FORMS = 'write {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'


@dataclass(frozen=True)
class Prompt:
    name: str  # its file and line
    private: bool
    text: str | None = field(default=None, repr=False)
    messages: list[dict[str, str]] | None = field(default=None, repr=False)  # the user's is last


def read_prompts(sets: list[PromptSet]) -> list[Prompt]:
    """No message quotes a line, which may be private."""
    prompts: list[Prompt] = []
    for file in dict.fromkeys(Path(each.file) for each in sets):
        private = any(each.private for each in sets if Path(each.file) == file)
        for number, line in _lines(file):
            try:
                if len(prompts) == MAX_PROMPTS:
                    raise ValueError(f"the limit is {MAX_PROMPTS:,} prompts; keep a sample.")
                prompts.append(Prompt(f"{file.name}:{number}", private, **_content(line)))
            except ValueError as error:
                raise MatrixError(f"{file}, line {number}", (), str(error)) from None
    return prompts


def _lines(file: Path) -> list[tuple[int, str]]:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise MatrixError(file, (), "the limit is 16 MiB a file; keep a sample.")
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise MatrixError(file, (), "this is not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise MatrixError(
            file, (), f"cannot be read ({error.strerror}); correct `prompts`."
        ) from None
    # Not splitlines(): a JSON string may hold U+2028.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise MatrixError(file, (), f"holds no prompt; on each line, {_FORMS}")
    return lines


def _content(line: str) -> dict[str, Any]:
    try:
        record = _folded(json.loads(line.strip(), object_pairs_hook=tuple))
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"this is not JSON ({problem}); on each line, {_FORMS}") from None
    except RecursionError:
        raise ValueError(f"this is nested too deeply; {_FORMS}") from None
    prompt, messages = record.get("prompt"), record.get("messages")
    if (prompt is None) == (messages is None):
        raise ValueError(f"give either `prompt` or `messages`: {_FORMS}")
    if messages is None:
        return {"text": _text(prompt, "`prompt`")}
    if not isinstance(messages, list):
        raise ValueError(f"`messages` must be a list; {_FORMS}")
    turns = [_message(message, number) for number, message in enumerate(messages, 1)]
    while turns and turns[-1]["role"] != "user":  # training data ends with the wanted reply
        turns.pop()
    if not turns:
        raise ValueError("`messages` has none from the user; add one.")
    _text("".join(turn["content"] for turn in turns), "the conversation")
    return {"messages": turns}


def _folded(pairs: Any) -> dict[str, Any]:
    if not isinstance(pairs, tuple):
        raise ValueError(f"a JSON object is due; {_FORMS}")
    record = {names.folded(key): value for key, value in pairs}
    if len(record) < len(pairs):
        raise ValueError("a key is given twice; keep one.")
    return record


def _message(message: Any, number: int) -> dict[str, str]:
    record = _folded(message)
    if (role := names.folded(str(record.get("role")))) not in _ROLES:
        raise ValueError(f"message {number} needs a `role`, one of {', '.join(_ROLES)}.")
    return {"role": role, "content": _text(record.get("content"), f"`content` of message {number}")}


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{what} must be text in quotes, and not empty.")
    if len(value) > MAX_CHARACTERS:
        raise ValueError(f"{what} is over the limit of {MAX_CHARACTERS:,} characters; shorten it.")
    if any("\ud800" <= letter <= "\udfff" for letter in value):
        raise ValueError(f"{what} holds half of a character (a lone surrogate); remove it.")
    return value
