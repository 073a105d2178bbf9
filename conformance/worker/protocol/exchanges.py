"""Whole requests in OpenAI's dialect, and what a server answers to them."""

from dataclasses import field, replace
from typing import Any, Optional

from .frames import ModelRequest
from .records import Record, Settings

CHAT, COMPLETIONS = "/chat/completions", "/completions"
OK, NOT_IMPLEMENTED = 200, 501


class ApiRequest(Record):
    """A request as an OpenAI client sends it. It is streamed if its body says so."""

    name: str  # for messages, such as "the weather question"; it never quotes a private prompt
    route: str  # after the target's `url`
    body: Settings = field(repr=False)  # the worker adds `model`
    private: bool = False
    is_neutral: bool = True  # what the body leaves out is set for plain greedy decoding
    is_above_v1: bool = False  # the route is a server's own, such as /tokenize

    @property
    def is_streamed(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def budget(self) -> Optional[int]:
        budget = self.body.get("max_completion_tokens") or self.body.get("max_tokens")
        return budget if isinstance(budget, int) and budget > 0 else None

    @property
    def stop_strings(self) -> list[str]:
        stop = self.body.get("stop") or []
        return [each for each in ([stop] if isinstance(stop, str) else stop) if each]

    @property
    def schema(self) -> Any:
        """None if the request leaves its reply free."""
        wanted = self.body.get("response_format") or {}
        if wanted.get("type") == "json_schema":
            return (wanted.get("json_schema") or {}).get("schema", {})
        return {"type": "object"} if wanted.get("type") == "json_object" else None

    def having(self, **fields: Any) -> "ApiRequest":
        return replace(self, body={**self.body, **fields})

    def without(self, *keys: str) -> "ApiRequest":
        return replace(self, body={key: v for key, v in self.body.items() if key not in keys})

    def streamed(self) -> "ApiRequest":
        return self.having(stream=True, stream_options={"include_usage": True})

    def whole(self) -> "ApiRequest":
        return self.without("stream_options").having(stream=False)


class ToolCall(Record):
    """A call, or the part of one that an event of a stream holds. What it lacks is empty."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON, as text


class Usage(Record):
    """A server's count of tokens."""

    prompt_tokens: Optional[int] = None
    completion_tokens: Optional[int] = None
    total_tokens: Optional[int] = None


class Exchange(Record):
    """A request and the first choice of its answer. A stream's events are joined."""

    request: ApiRequest  # as it was sent
    status: int = OK  # of HTTP, or of an error in the stream; 0 if the server hung up
    error: Optional[str] = None  # what the server said, or why its answer cannot be read
    content: str = ""
    thoughts: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # joined as a client joins them
    deltas: list[ToolCall] = field(default_factory=list)  # the parts of those calls, in order
    finish_reasons: list[str] = field(default_factory=list)  # there must be just one
    is_continued: bool = False  # the stream had text or calls after a finish reason
    usage: Optional[Usage] = None

    @property
    def is_refused(self) -> bool:
        """Whether the server said cleanly that it does not support the request."""
        return 400 <= self.status < 500 or self.status == NOT_IMPLEMENTED

    @property
    def finish_reason(self) -> Optional[str]:
        return self.finish_reasons[-1] if self.finish_reasons else None

    @property
    def completion_tokens(self) -> Optional[int]:
        return self.usage.completion_tokens if self.usage else None


class Send(ModelRequest[list[Exchange]]):
    """Send an engine these requests, one after another or all at once.

    A refusal, a server's error and a garbled answer are returned, not raised.
    """

    requests: list[ApiRequest]
    together: bool = False
