"""A proxy that mends llama-server's two breaches of `stops`, and changes nothing else.

Plant faults in front of it, so that a real breach cannot count as the catch of a planted one.
docs/stacks/openai.md describes the two.
"""

import contextlib
from collections.abc import Iterable, Iterator

from benchmarks.servers.proxy import Call, Fault, Json, proxy


class ListsABareStop(Fault):
    """/completions ignores a `stop` that is a string."""

    def request(self, call: Call) -> None:
        if "prompt" in call.body and isinstance(stop := call.body.get("stop"), str):
            call.body["stop"] = [stop]


class ReleasesHeldText(Fault):
    """A stream that its budget cuts loses the text that might have become a stop string."""

    def events(self, call: Call, events: Iterator[Json]) -> Iterable[Json]:
        sent = ""
        for event in events:
            for choice in event.get("choices", []) if call.body.get("stop") else ():
                part, key = _place_of_text(choice)
                sent += part.get(key) or ""
                if choice.get("finish_reason") == "length" and (held := _held(call, sent)):
                    part[key] = (part.get(key) or "") + held
            yield event


class Mends(ListsABareStop, ReleasesHeldText):
    """Both."""


@contextlib.contextmanager
def mended(url: str) -> Iterator[str]:
    with proxy(url, Mends()) as served:
        yield served.url


def _place_of_text(choice: Json) -> tuple[Json, str]:
    return (choice, "text") if "text" in choice else (choice["delta"], "content")


def _held(call: Call, sent: str) -> str:
    """What the whole reply has after the text that was streamed."""
    (choice,) = call.ask({**call.body, "stream": False}).get("choices", [{}])
    whole = choice.get("text") or choice.get("message", {}).get("content") or ""
    return whole[len(sent) :] if whole.startswith(sent) else ""
