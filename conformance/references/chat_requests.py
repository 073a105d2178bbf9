"""The shipped chat requests of `chat` and `tools`, as an OpenAI client would send them."""

import json
from collections.abc import Collection
from typing import Literal

from conformance import shipped
from conformance.worker.protocol.exchanges import CHAT, ApiRequest

_THINKING_SWITCHES = ("enable_thinking", "thinking")


def shipped_requests(
    group: Literal["conversations", "histories", "questions"], variables: Collection[str]
) -> list[ApiRequest]:
    """`variables` are those that the checkpoint's chat template reads.

    Conversations have no tools. Histories have tools, past calls and their results. Questions lead
    a model to call a tool or to think; most turn thinking off, as a long thought has near-ties.
    """
    inputs = json.loads((shipped.FIXTURES / "chat_requests.json").read_bytes())
    switch = next((name for name in _THINKING_SWITCHES if name in variables), None)
    preposition = "for" if group == "questions" else "with"
    requests: list[ApiRequest] = []
    for name, case in inputs[group].items():
        body = {"messages": case["messages"]}
        if "tools" in case:
            body["tools"] = [
                {"type": "function", "function": {"name": tool, **inputs["tools"][tool]}}
                for tool in case["tools"]
            ]
        if switch and "thinks" in case:
            body["chat_template_kwargs"] = {switch: case["thinks"]}
        if all(body != each.body for each in requests):
            requests.append(ApiRequest(f"the request {preposition} {name}", CHAT, body))
    return requests
