"""The shipped chat requests of `chat` and `tools`, as an OpenAI client would send them."""

import json
from collections.abc import Collection
from typing import Literal

from conformance import shipped
from conformance.worker.protocol.records import Settings

_THINKING_SWITCHES = ("enable_thinking", "thinking")


def shipped_requests(
    group: Literal["conversations", "histories", "questions"], variables: Collection[str]
) -> dict[str, Settings]:
    """By name. `variables` are those that the checkpoint's chat template reads.

    Conversations have no tools. Histories have tools, past calls and their results. Questions lead
    a model to call a tool or to think; most turn thinking off, as a long thought has near-ties.
    """
    inputs = json.loads((shipped.FIXTURES / "chat_requests.json").read_bytes())
    switch = next((name for name in _THINKING_SWITCHES if name in variables), None)
    requests: dict[str, Settings] = {}
    for name, case in inputs[group].items():
        request = {"messages": case["messages"]}
        if "tools" in case:
            request["tools"] = [
                {"type": "function", "function": {"name": tool, **inputs["tools"][tool]}}
                for tool in case["tools"]
            ]
        if switch and "thinks" in case:
            request["chat_template_kwargs"] = {switch: case["thinks"]}
        if request not in requests.values():
            requests[name] = request
    return requests
