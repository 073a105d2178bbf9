"""Send a server whole requests, and record what a client would get from each."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ...protocol.exchanges import CHAT, OK, ApiRequest, Exchange, ToolCall, Usage
from ...protocol.records import Settings
from ..engines.http import Client, RequestRejected, ServerError, UnusableReply

_THOUGHTS = ("reasoning_content", "reasoning", "thinking")


def send(
    client: Client, model: str, neutral: Settings, requests: list[ApiRequest], together: bool
) -> list[Exchange]:
    def one(request: ApiRequest) -> Exchange:
        body = {**request.body, "model": model}
        if request.is_neutral:
            body.update((key, value) for key, value in neutral.items() if key not in request.body)
        return _exchange(client, replace(request, body=body))

    if not together:
        return [one(request) for request in requests]
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(one, requests))


def _exchange(client: Client, request: ApiRequest) -> Exchange:
    try:
        if request.is_streamed:
            return joined(request, list(client.events(request.route, request.body)))
        return joined(request, [client.ask(request.route, request.body)])
    except (RequestRejected, ServerError) as error:
        return Exchange(request, error.status, str(error))
    except UnusableReply as error:
        return Exchange(request, OK, error.what)


def joined(request: ApiRequest, events: list[Settings]) -> Exchange:
    """A whole reply is read as a stream of one event."""
    for failure in filter(None, (event.get("error") for event in events)):
        code = failure.get("code") if isinstance(failure, dict) else None
        status = code if isinstance(code, int) and 400 <= code < 600 else 500
        return Exchange(request, status, json.dumps(failure, ensure_ascii=False)[:1000])
    try:
        return _read(request, events)
    except (LookupError, TypeError, ValueError, AttributeError):
        return Exchange(request, OK, f"The reply to {request.route} is not in OpenAI's format.")


def _read(request: ApiRequest, events: list[Settings]) -> Exchange:
    every = (choice for event in events for choice in event.get("choices") or [])
    choices = [choice for choice in every if not choice.get("index")]
    if not choices:
        return Exchange(request, OK, f"The reply to {request.route} holds no choice.")
    content, thoughts, is_continued = [], [], False
    deltas: list[ToolCall] = []
    reasons: list[str] = []
    for choice in choices:
        message = _message(request, choice)
        content.append(message.get("content") or "")
        thoughts.append(thoughts_in(message))
        calls = [_call(*each) for each in enumerate(message.get("tool_calls") or [])]
        is_continued |= bool(reasons and (content[-1] or thoughts[-1] or calls))
        deltas += calls
        reasons += map(str, filter(None, [choice.get("finish_reason")]))
    counts = next(filter(None, (event.get("usage") for event in reversed(events))), None)
    return Exchange(
        request,
        content="".join(content),
        thoughts="".join(thoughts),
        tool_calls=_whole_calls(deltas) if request.is_streamed else deltas,
        deltas=deltas if request.is_streamed else [],
        finish_reasons=reasons,
        is_continued=is_continued,
        usage=counts and Usage(**{key: _count(counts.get(key)) for key in vars(Usage())}),
    )


def thoughts_in(message: Settings) -> str:
    return str(next(filter(None, map(message.get, _THOUGHTS)), ""))


def _message(request: ApiRequest, choice: Settings) -> Settings:
    if request.route != CHAT:
        return {"content": choice.get("text") if request.is_streamed else choice["text"]}
    return (choice.get("delta") or {}) if request.is_streamed else choice["message"]


def _count(value: Any) -> int | None:
    return None if value is None else int(value)


def _call(place: int, call: Settings) -> ToolCall:
    function, index = call.get("function") or {}, call.get("index")
    texts = [each or "" for each in (call.get("id"), *map(function.get, ("name", "arguments")))]
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("a call's id, name and arguments must be text")
    return ToolCall(place if index is None else int(index), *texts)


def _whole_calls(deltas: list[ToolCall]) -> list[ToolCall]:
    """OpenAI's client appends every text of a delta, so a repeated name comes out twice."""
    calls: dict[int, ToolCall] = {}
    for part in deltas:
        call = calls.get(part.index, ToolCall(part.index))
        calls[part.index] = ToolCall(
            part.index, call.id + part.id, call.name + part.name, call.arguments + part.arguments
        )
    return list(calls.values())
