"""Read the thoughts, the content and the calls in a model's reply.

No vendor's format is known here. The template renders made-up replies, which show where it puts
each part. A reading of calls counts only if the template renders it back to the model's text.
"""

from __future__ import annotations

import json
import re
from functools import partial
from typing import Any

from ..model.tokenizing import decode_exactly, shared_start
from ..protocol.handlers import handles_with_model
from ..protocol.records import Settings
from ..protocol.templates import ReadReply, WrittenCall, WrittenReply
from .templates import applied, forms_taken, template_text

_THOUGHT, _CONTENT, _NAME = "zqthought", "zqcontent", "zqname"
_KEY, _OTHER_KEY, _TEXT, _NUMBER = "zqkey", "zqlater", "zqvalue", 918273
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


class _Unreadable(Exception):
    """The reply, or the template, has a form that cannot be followed."""


@handles_with_model(ReadReply)
def read_reply(loaded: Any, body: Settings, tokens: list[int]) -> WrittenReply | None:
    text, end = (decode_exactly(loaded.tokenizer, part) for part in (tokens[:-1], tokens[-1:]))
    try:
        return _Reader(loaded.tokenizer, body).read(text, end)
    except _Unreadable:
        return None


class _Reader:
    """Reads replies to one request."""

    def __init__(self, tokenizer: Any, body: Settings) -> None:
        self._tokenizer = tokenizer
        self._tools = {t["function"]["name"]: t["function"] for t in body.get("tools") or []}
        self._render = partial(applied, tokenizer, body, add_generation_prompt=False)
        self._before, _, self._after = self._turn(content=_CONTENT).partition(_CONTENT)

    def read(self, text: str, end: str) -> WrittenReply:
        thoughts, rest, tags = self._split_thoughts(text)
        content, calls = self._split_calls(rest)
        if calls:
            again, written = _squeezed(self._calling(content, calls)), _squeezed(rest)
            if again != written + _squeezed(self._after) and not again.startswith(written + end):
                raise _Unreadable
        # Such leftovers may be a call or a thought in a form that a server's parser knows.
        markup = [tag for tag in (*self._tokenizer.get_added_vocab(), *tags) if tag.strip()]
        if any(tag in thoughts + content for tag in markup) or any(
            name in content for name in self._tools
        ):
            raise _Unreadable
        return WrittenReply(thoughts.strip(), content, calls, tags)

    def _turn(self, **reply: Any) -> str:
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", **reply}]
        for text in forms_taken(self._render, messages):
            return text
        raise _Unreadable

    def _calling(self, content: str, calls: list[WrittenCall]) -> str:
        """What the template writes for this reply, from where it differs from any other."""
        sent = [
            {
                "id": f"call{number:05}",  # Mistral's templates demand nine characters
                "type": "function",
                "function": {"name": call.name, "arguments": _json(call.arguments)},
            }
            for number, call in enumerate(calls)
        ]
        text = self._turn(content=content or None, tool_calls=sent)
        return text[len(shared_start(text, self._before)) :]

    def _split_thoughts(self, text: str) -> tuple[str, str, list[str]]:
        made_up = self._turn(content=_CONTENT, **dict.fromkeys(_THOUGHT_FIELDS, _THOUGHT))
        head, is_shown, rest = made_up.partition(_THOUGHT)
        closer = rest.partition(_CONTENT)[0].strip()
        if not is_shown and "</think>" in template_text(self._tokenizer, bool(self._tools)):
            head, closer = "<think>", "</think>"  # such a template only cuts thoughts out
        if not closer:
            return "", text, []
        tags = [re.split(r"(?=[<\[])", head.strip())[-1], closer]
        thoughts, is_closed, rest = text.partition(closer)
        if not is_closed:
            return "", text, tags
        lead, is_opened, opened = thoughts.partition(tags[0])  # else the prompt has opened it
        if is_opened and not _squeezed(head).endswith(_squeezed(lead + tags[0])):
            raise _Unreadable
        return opened if is_opened else thoughts, rest, tags

    def _split_calls(self, text: str) -> tuple[str, list[WrittenCall]]:
        if not self._tools:
            return text.strip(), []
        made_up = self._calling("", [WrittenCall(_NAME, {_KEY: _TEXT, _OTHER_KEY: _TEXT})])
        opener, is_shown, rest = made_up.partition(_NAME)
        if not is_shown:
            raise _Unreadable
        names = "|".join(map(re.escape, sorted(self._tools, key=len, reverse=True)))
        if not (first := re.search(f"{_loosely(opener)}(?:{names})", text)):
            return text.strip(), []
        is_json = f'"{_KEY}":"{_TEXT}"' in _squeezed(rest)
        calls, at = [], first.start()
        while name := re.compile(names).search(text, at):
            if is_json:
                arguments, at = _value_at(text, text.find("{", name.end()))
            else:
                arguments, at = self._tagged_arguments(name[0], text, name.end())
            calls.append(WrittenCall(name[0], arguments))
        return text[: first.start()].strip(), calls

    def _tagged_arguments(self, tool: str, text: str, at: int) -> tuple[Settings, int]:
        """Each value follows its key, between marks that may depend on whether it is a string."""
        properties = (self._tools[tool].get("parameters") or {}).get("properties") or {}
        words = "|".join(map(re.escape, [*properties, *self._tools]))
        arguments: Settings = {}
        while (key := re.compile(rf"\b(?:{words})\b").search(text, at)) and key[0] in properties:
            is_text = properties[key[0]].get("type") == "string"
            value = _TEXT if is_text else _NUMBER
            made_up = self._calling("", [WrittenCall(_NAME, {_KEY: value, _OTHER_KEY: value})])
            marks = re.search(f"{_KEY}(.*?){value}(.*?){value}(.*)", made_up, re.DOTALL)
            if not (marks and text.startswith(marks[1], key.end())):
                raise _Unreadable
            at = key.end() + len(marks[1])
            if is_text:
                end = text.find(shared_start(marks[2], marks[3]), at)
                arguments[key[0]], at = text[at:end], max(at, end)
            else:
                arguments[key[0]], at = _value_at(text, at)
        return arguments, at


def _value_at(text: str, at: int) -> tuple[Any, int]:
    """The value that begins there, and where it ends."""
    for word, value in _PYTHON_CONSTANTS.items():
        if text.startswith(word, at):
            return value, at + len(word)
    try:
        return json.JSONDecoder().raw_decode(text, at if at >= 0 else len(text))
    except ValueError:
        raise _Unreadable from None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _loosely(text: str) -> str:
    """A pattern for the text, with any whitespace between its characters."""
    return "".join(re.escape(letter) + r"\s*" for letter in _squeezed(text))
