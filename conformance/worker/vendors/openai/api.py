"""Greedy requests for a completion or a chat turn, in OpenAI's dialect and in Ollama's."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

from ...protocol.records import Messages, Settings
from ..engines.http import Client, unusable
from ..engines.tops import Top, tops_of
from .exchanges import thoughts_in

_GIVEN_UP = ("abort", "error", "content_filter")
# Where servers put each count of a `Reply`: llama-server's place first, then vLLM's and SGLang's.
_COUNTS = {
    "length": ("usage.completion_tokens",),
    "cached": ("timings.cache_n", "usage.prompt_tokens_details.cached_tokens"),
    "drafted": (
        "timings.draft_n",
        "metrics.speculative_decoding.num_draft_tokens",
        "sglext.spec_tokens_details.spec_num_proposed_drafts",
    ),
    "accepted": (
        "timings.draft_n_accepted",
        "metrics.speculative_decoding.num_accepted_draft_tokens",
        "sglext.spec_tokens_details.spec_num_correct_drafts",
    ),
}


@dataclass(frozen=True)
class Reply:
    """A server's reply to a completion or a chat request."""

    text: str
    stopped: bool  # the reply ended by itself, and not at `max_tokens`
    prompt_length: int  # 0 if the server does not tell
    thoughts: str = ""  # which the server took out of `text`
    tops: list[Top] = field(default_factory=list)  # by step
    is_ollama: bool = False
    # Each of the rest is None if the server does not tell.
    tokens: list[int] | None = None
    length: int | None = None  # in tokens
    cached: int | None = None
    drafted: int | None = None
    accepted: int | None = None

    @property
    def top(self) -> Top:
        return self.tops[0] if self.tops else []


def counts_in(reply: Settings) -> Settings:
    found: Settings = {}
    for name, places in _COUNTS.items():
        for place in places:
            value: Any = reply
            for key in place.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if isinstance(value, int):
                found[name] = value
    return found


def prompt_mismatch(reply: Reply, prompt: list[int]) -> str | None:
    if reply.prompt_length in (0, len(prompt)):
        return None
    cut = ", or its context is too short" if reply.prompt_length < len(prompt) else ""
    return (
        f"the server's prompt has {reply.prompt_length} tokens and the reference's has "
        f"{len(prompt)}. The server's tokenizer or chat template differs{cut}"
    )


class Api:
    """Greedy requests in OpenAI's dialect."""

    def __init__(self, client: Client, model: str) -> None:
        self.client = client
        self.model = model
        self.settings: dict[str, float] = {"temperature": 0}

    def complete(self, prompt: str | list[int], steps: int, **more: Any) -> Reply:
        return self._ask("/completions", steps, prompt=prompt, **more)

    def chat(self, messages: Messages, steps: int) -> Reply:
        return self._ask("/chat/completions", steps, messages=messages)

    def streamed(self, prompt: str | list[int], steps: int, **more: Any) -> Reply:
        """A completion that comes as events, put together again."""
        events = self.client.events(
            "/completions", self._body(steps, prompt=prompt, stream=True, **more)
        )
        parts = [self._read("/completions", each) for each in events if each.get("choices") != []]
        if not parts:
            raise unusable("to /completions holds no event")
        text, tops = "".join(p.text for p in parts), [top for p in parts for top in p.tops]
        ids = [part.tokens for part in parts if part.tokens is not None]
        tokens = [token for each in ids for token in each] if ids else None
        return replace(parts[-1], text=text, tops=tops, tokens=tokens)

    def cancel(self, prompt: str | list[int], steps: int) -> None:
        """Hang up on a completion after its first event."""
        events = self.client.events("/completions", self._body(steps, prompt=prompt, stream=True))
        with contextlib.closing(events):
            next(events, None)

    def _body(self, steps: int, **body: Any) -> Settings:
        return {"model": self.model, "stream": False, "max_tokens": steps, **self.settings, **body}

    def _ask(self, route: str, steps: int, **body: Any) -> Reply:
        return self._read(route, self.client.ask(route, self._body(steps, **body)))

    def _read(self, route: str, reply: Settings) -> Reply:
        try:
            choice = reply["choices"][0]
            message = choice["message"] if "chat" in route else {"content": choice["text"]}
            thoughts = thoughts_in(message)
            text = message.get("content") if thoughts else message["content"]
            length = int((reply.get("usage") or {}).get("prompt_tokens") or 0)
            ids = choice.get("token_ids")
            told = {"tokens": ids and [int(token) for token in ids], **counts_in(reply)}
        except (LookupError, TypeError, ValueError, AttributeError):
            raise unusable(f"to {route} holds no choice with a text") from None
        if (reason := choice.get("finish_reason")) in _GIVEN_UP:
            raise unusable(f"to {route} was broken off ({reason})")
        is_ollama = reply.get("system_fingerprint") == "fp_ollama"
        stopped, tops = reason != "length", tops_of(choice)
        return Reply(str(text or ""), stopped, length, thoughts, tops, is_ollama, **told)


class OllamaApi(Api):
    """Ollama's own routes. Its OpenAI routes add the chat template and take no repeat penalty."""

    def complete(self, prompt: str | list[int], steps: int, **more: Any) -> Reply:
        return self._ask("/api/generate", steps, prompt=prompt, raw=True, think=False)

    def chat(self, messages: Messages, steps: int) -> Reply:
        return self._ask("/api/chat", steps, messages=messages)

    def _ask(self, route: str, steps: int, **body: Any) -> Reply:
        options = {**self.settings, "num_predict": steps}
        usual = {"model": self.model, "stream": False, "options": options}
        reply = self.client.ask(route, {**usual, **body})
        try:
            message = reply["message"] if "messages" in body else {"content": reply["response"]}
            text, thoughts = str(message["content"]), thoughts_in(message)
            length = int(reply.get("prompt_eval_count") or 0)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise unusable(f"to {route} holds no text") from None
        if not reply.get("done"):
            raise unusable(f"to {route} was broken off")
        return Reply(text, reply.get("done_reason") != "length", length, thoughts)
