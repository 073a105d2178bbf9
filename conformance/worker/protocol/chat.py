"""A conversation, in the reference and on a device."""

import json
from dataclasses import field
from typing import Optional

from .decoding import ForcedPath, Observed
from .frames import ModelRequest
from .media import Medium
from .records import Messages, Record, Settings
from .truth import Truth


def conversation(earlier: Messages, queries: list[str], replies: list[str]) -> Messages:
    """Up to the first query that has no reply."""
    messages = [*earlier, *({"role": "user", "content": query} for query in queries[:1])]
    for reply, query in zip(replies, queries[1:]):
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": query}]
    return messages


def as_sent(message: Settings) -> Settings:
    """Clients send a call's arguments as a string."""

    def sent(call: Settings) -> Settings:
        given = call["function"]["arguments"]
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": text}}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(sent, calls))} if calls else message


class ObservedChat(Record):
    """What a device did in a conversation."""

    turns: list[Observed]
    replies: list[str]


class Conversation(Truth):
    """The reference's side of a chat, with a path for each turn."""

    earlier: Messages = field(default_factory=list)
    queries: list[str] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    steps: int = 0
    tools: Optional[list[Settings]] = None
    ignored: Optional[list[str]] = None  # what the template leaves out, such as "the tools"

    @property
    def uses_tools(self) -> bool:
        is_about_tools = (turn["role"] == "tool" or "tool_calls" in turn for turn in self.earlier)
        return bool(self.tools) or any(is_about_tools)

    def body_of_turn(self, number: int) -> Settings:
        """The chat request whose reply is that path."""
        messages = conversation(self.earlier, self.queries, self.replies[:number])
        tools = {"tools": self.tools} if self.tools else {}
        return {"messages": list(map(as_sent, messages)), **tools}


class ForceChat(ModelRequest[ObservedChat]):
    """Hold the reference's conversation. Only an engine, which is not forced, reads `replies`."""

    paths: list[ForcedPath]
    earlier: Messages
    queries: list[str]
    replies: list[str]
    steps: int


class ForceToolChat(ModelRequest[ObservedChat]):
    """Hold a conversation that has tools. No engine is asked."""

    paths: list[ForcedPath]
    earlier: Messages
    queries: list[str]
    steps: int
    tools: Optional[list[Settings]]


class TrueChat(ModelRequest[Conversation]):
    """Compute the reference for a conversation. One that ends in a tool's result has no query."""

    earlier: Messages
    queries: list[str]
    steps: int
    medium: Optional[Medium] = None
    tools: Optional[list[Settings]] = None
