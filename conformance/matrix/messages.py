"""One record of a prompts file, in the forms that labs and chat services write.

JSON objects arrive as tuples of pairs, so that a key that is given twice can be refused. Errors are
ValueErrors, and never quote the record, which may be private.
"""

import base64
import contextlib
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.matrix import names
from conformance.matrix.media import OwnMedium, own_medium
from conformance.matrix.request_keys import READERS, UnknownForm, refuse_outside_references
from conformance.worker.protocol.chat import as_sent
from conformance.worker.protocol.exchanges import CHAT, COMPLETIONS, ApiRequest
from conformance.worker.protocol.records import Messages, Settings

MAX_CHARACTERS = 100_000
FORMS = 'write {"prompt": "..."} or {"messages": [{"role": "user", "content": "..."}]}.'
SPEECH_TEXT = "Transcribe this."  # for an audio that comes with no words
CHANGE_A_REPLY = ("tool_choice", "chat_template_kwargs", "response_format", "stop")  # of a request
_MAX_DEPTH = 50
_LOGGED_CONTENT = "logged content"  # of a turn: null or parts, which a server gets as they were
_ONLY_IN_CHATS = {"response_format", "chat_template_kwargs"}
# Chat templates know the instructions of a `developer` as the system message.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES.update(developer="system", function="tool")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}
# These would change what the model is given, or what it may say. Other keys only describe a
# request, or choose how to sample.
_INPUT_KEYS = (
    *("chat_template", "continue_final_message", "documents", "suffix", "function_call"),
    *("reasoning_effort", "instructions", "context", "guided_json", "structured_outputs"),
    *("grammar", "json_schema"),
    *("image", "images", "image_url", "audio", "audios", "audio_url", "video", "videos"),
)


@dataclass(frozen=True)
class Prompt:
    """One of a lab's own prompts or conversations, or a text that is judged as both."""

    name: str  # its file, and its line or its place in the array
    private: bool
    text: str | None = field(default=None, repr=False)
    # The last is the user's, or a tool's result.
    messages: Messages | None = field(default=None, repr=False)
    medium: OwnMedium | None = None
    tools: list[Settings] | None = field(default=None, repr=False)
    left_out: tuple[str, ...] = ()  # input that no model is given, each such as "the video"
    unused_keys: tuple[str, ...] = field(default=(), repr=False)  # which are no input
    request: ApiRequest | None = None  # as a client sends it; none if there is an image or audio


class RecordReader:
    """Takes what it knows out of one record, so that what is left can be named."""

    def __init__(self, name: str, private: bool, folder: Path) -> None:
        self._name, self._private, self._folder = name, private, folder
        self._medium: OwnMedium | None = None
        self._left_out: list[str] = []
        self._unused: list[str] = []

    def prompt(self, pairs: Any) -> Prompt:
        record = _folded(pairs)
        if isinstance(record.get("body"), tuple):  # a line of a batch file holds its request there
            record.update(_folded(record.pop("body")))
        for kind in ("image", "audio"):
            if isinstance(record.get(kind), str):
                self._attach(kind, record.pop(kind))
        text, messages = self._text_or_messages(record)
        tools, system = _tools(record), record.pop("system", None)
        keys = self._request_keys(record, bool(tools))
        if text and (tools or system):
            messages = [{"role": "user", "content": text}]
        if messages and system:
            messages.insert(0, {"role": "system", "content": self._content(system, "`system`")})
        if messages:
            calls = [turn["tool_calls"] for turn in messages if "tool_calls" in turn]
            more = json.dumps([tools, calls], ensure_ascii=False) if tools or calls else ""
            _checked("".join(turn["content"] for turn in messages) + more, "the conversation")
        request = self._request(text, messages, {**({"tools": tools} if tools else {}), **keys})
        self._note_the_rest(record)
        left_out, unused = (tuple(dict.fromkeys(each)) for each in (self._left_out, self._unused))
        given = (text, messages, self._medium, tools, left_out, unused, request)
        return Prompt(self._name, self._private, *given)

    def _request_keys(self, record: Settings, has_tools: bool) -> Settings:
        keys: Settings = {}
        for key, (name, read) in READERS.items():
            value = record.pop(key, None)
            is_nan = isinstance(value, float) and math.isnan(value)  # a data frame's empty cell
            if is_nan or value in (None, "", [], ()):
                continue
            if isinstance(value, str) and name != "stop" and value.lstrip().startswith("{"):
                value = _parsed_if_json(value)
            try:
                keys[name] = read(_plain(value), key) or keys.get(name)
            except UnknownForm:
                self._left_out.append(f"the key `{key}`")
        if not has_tools and keys.pop("tool_choice", None):
            self._unused.append("tool_choice")
        keys = {name: value for name, value in keys.items() if value}
        try:
            text = json.dumps(keys, ensure_ascii=False, allow_nan=False)
        except ValueError:
            raise ValueError("the request holds NaN or infinity, which JSON lacks.") from None
        _checked(text, "the request, even without its conversation,")
        return keys

    def _request(
        self, text: str | None, messages: Messages | None, keys: Settings
    ) -> ApiRequest | None:
        """Takes the logged form of each content out of `messages`."""
        sent = []
        for turn in messages or ():
            content = turn.pop(_LOGGED_CONTENT, turn["content"])
            sent.append(as_sent({**turn, "content": content}))
        if self._medium:  # no server is sent one
            self._left_out += [f"the key `{key}`" for key in keys if key in CHANGE_A_REPLY]
            self._unused += [key for key in keys if key not in (*CHANGE_A_REPLY, "tools")]
            return None
        if not sent and _ONLY_IN_CHATS & set(keys):
            sent = [{"role": "user", "content": text}]
        route, given = (CHAT, {"messages": sent}) if sent else (COMPLETIONS, {"prompt": text})
        return ApiRequest(f"request {self._name}", route, {**given, **keys}, self._private)

    def _text_or_messages(self, record: Settings) -> tuple[str | None, Messages | None]:
        prompt, messages = record.pop("prompt", None), record.pop("messages", None)
        if prompt is None and messages is None and self._medium and self._medium.kind == "audio":
            return SPEECH_TEXT, None
        if (prompt is None) == (messages is None):
            raise ValueError(f"give either `prompt` or `messages`: {FORMS}")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], tuple):
            messages = prompt
        if messages is None:
            if not isinstance(prompt, str) or not prompt.strip():
                raise ValueError("`prompt` must be text in quotes, and not empty.")
            return _checked(prompt, "`prompt`"), None
        if not isinstance(messages, list):
            raise ValueError(f"`messages` must be a list; {FORMS}")
        records = [_folded(message) for message in messages]
        roles = [_role(message, number) for number, message in enumerate(records, 1)]
        while roles and roles[-1] not in ("user", "tool"):  # a log ends with the reply
            roles.pop()
        turns = [
            turn
            for number, (role, message) in enumerate(zip(roles, records, strict=False), 1)
            for turn in self._turns(role, message, f"message {number}")
        ]
        asked = [turn["content"] for turn in turns if turn["role"] == "user"]
        if not asked:
            raise ValueError("`messages` has no message from the user; add one.")
        if not ("".join(asked).strip() or self._medium or self._left_out):
            raise ValueError("the user's `content` must be text in quotes, and not empty.")
        return None, turns

    def _turns(self, role: str, record: Settings, what: str) -> Messages:
        """In the form of transformers' templates, where a tool's result is a message of its own."""
        content = record.pop("content", None)
        calls = _list(record.pop("tool_calls", None), f"`tool_calls` of {what}")
        calls += [record.pop("function_call")] if record.get("function_call") else []
        results: Messages = []
        if isinstance(content, list):
            parts, content = content, []
            for part in parts:
                fields = _folded(part) if isinstance(part, tuple) else {}
                if fields.get("type") == "tool_use":
                    calls.append(part)
                elif fields.get("type") == "tool_result":
                    fields["tool_call_id"] = fields.pop("tool_use_id", None)
                    del fields["type"]
                    results += self._turns("tool", fields, what)
                else:
                    content.append(part)
        if content is None and role == "user":
            raise ValueError(f"{what} needs `content`, as text in quotes.")
        turn: Settings = {"role": role, "content": self._content(content, f"`content` of {what}")}
        if calls:
            turn["tool_calls"] = [_call(call, what) for call in calls]
        if calls and content is None:
            turn[_LOGGED_CONTENT] = None
        elif isinstance(content, list) and (texts := _text_parts(content)):
            turn[_LOGGED_CONTENT] = texts
        for key in ("tool_call_id", "name") if role == "tool" else ():
            if isinstance(record.get(key), str):
                turn[key] = record.pop(key)
        self._note_the_rest(record)
        return results if results and not turn["content"] else [*results, turn]

    def _content(self, content: Any, what: str) -> str:
        if content is None or isinstance(content, str):
            return content or ""
        if not isinstance(content, list):
            raise ValueError(f"{what} must be text in quotes, or a list of parts.")
        texts = []
        for part in content:
            fields = {"text": part} if isinstance(part, str) else _folded(part)
            kind = names.folded(str(fields.get("type", "text")))
            text = fields.get("text", fields.get("refusal"))
            if kind in _TEXT_PARTS and isinstance(text, str):
                texts.append(text)
            elif kind in _MEDIA_PARTS:
                self._attach(_MEDIA_PARTS[kind], _address(fields))
            else:
                self._left_out.append("a part that is not text, an image or an audio")
        return "\n".join(texts)

    def _attach(self, kind: str, address: str | None) -> None:
        """From a path or a `data:` URL. Nothing is fetched."""
        source: Path | bytes | None = None
        address = (address or "").strip()
        if address.startswith("data:"):
            with contextlib.suppress(ValueError):
                source = base64.b64decode(address.partition(",")[2])
        elif address and "://" not in address:
            source = self._folder / os.path.expanduser(address)
        if not source:
            self._left_out.append(f"an {kind} that is neither a file's path nor a `data:` URL")
        elif self._medium:
            self._left_out.append("every image and audio after the first")
        else:
            self._medium = own_medium(kind, source, self._name)

    def _note_the_rest(self, record: Settings) -> None:
        for key, value in record.items():
            if value in (None, "", [], ()):
                continue
            if key in _INPUT_KEYS:
                self._left_out.append(f"the key `{key}`")
            else:
                self._unused.append(key)


def _folded(pairs: Any) -> Settings:
    if not isinstance(pairs, tuple):
        raise ValueError(f"this must be a JSON object; {FORMS}")
    record = {names.folded(key): value for key, value in pairs}
    if len(record) < len(pairs):
        raise ValueError("a key is given twice; keep one.")
    return record


def _role(message: Settings, number: int) -> str:
    if (role := names.folded(str(message.pop("role", None)))) not in _ROLES:
        raise ValueError(f"message {number} needs a `role`, one of {', '.join(_ROLES)}.")
    return _ROLES[role]


def _text_parts(content: list[Any]) -> list[Settings] | None:
    """None unless each part is text."""
    texts = [_folded(part).get("text") if isinstance(part, tuple) else part for part in content]
    is_text = all(isinstance(text, str) for text in texts)
    return [{"type": "text", "text": text} for text in texts] if is_text else None


def _address(part: Settings) -> str | None:
    """Where a part has its image or its audio, which each service names in its own way."""
    if isinstance(part.get("data"), str):
        return f"data:,{part['data']}"
    found = next(filter(None, map(part.get, (*_MEDIA_PARTS, "url", "path", "source"))), None)
    if isinstance(found, tuple):
        return _address(_folded(found))
    return found if isinstance(found, str) else None


def _list(value: Any, what: str) -> list[Any]:
    """Data sets often hold such a list as JSON inside a string."""
    if isinstance(value, str):
        value = _parsed_if_json(value) if value.strip() else None
    if value is not None and not (
        isinstance(value, list) and all(isinstance(each, tuple) for each in value)
    ):
        raise ValueError(f"{what} must be a list of JSON objects.")
    return value or []


def _tools(record: Settings) -> list[Settings] | None:
    keys = ("tools", "functions")
    given = [each for key in keys for each in _list(record.pop(key, None), f"`{key}`")]
    tools = []
    for tool in map(_plain, given):
        if "name" in tool:  # the bare function, as older and other APIs write it
            tool.pop("type", None)
            if "input_schema" in tool:
                tool["parameters"] = tool.pop("input_schema")
            tool = {"type": "function", "function": tool}
        tools.append(tool)
    refuse_outside_references(tools, "tools")
    return tools or None


def _call(pairs: Any, what: str) -> Settings:
    """Templates want the arguments as an object, where services write a string."""
    call = _folded(pairs)
    function = _folded(call["function"]) if "function" in call else call
    if not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call of {what} needs the function's `name`.")
    arguments = function.get("arguments", function.get("input")) or ()
    arguments = _parsed_if_json(arguments) if isinstance(arguments, str) else arguments
    named = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    function = {"name": function["name"], "arguments": _plain(arguments)}
    return {**named, "type": "function", "function": function}


def _parsed_if_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return text


def _plain(value: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"a tool or a schema is nested more than {_MAX_DEPTH} deep; simplify it.")
    if isinstance(value, tuple):
        return {key: _plain(item, depth + 1) for key, item in value}
    return [_plain(item, depth + 1) for item in value] if isinstance(value, list) else value


def _checked(text: str, what: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{what} is over the limit of {MAX_CHARACTERS:,} characters; shorten it.")
    if any("\ud800" <= letter <= "\udfff" for letter in text):
        raise ValueError(f"{what} holds half of a character (a lone surrogate); remove it.")
    return text
