"""Read a chat reply that a server's reasoning parser has cut into thoughts and content.

Parsers drop tags, whitespace and empty thoughts, each in its own way.
"""

from __future__ import annotations

import re

from ..api import Reply

_THOUGHT_TAG = re.compile(r"[<\[]/?(\w+:)?think[>\]]|<\|channel\|?>", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"[<\[]/(?:\w+:)?think[>\]]|<channel\|>|final<\|message\|>", re.I)
_ANY_TAG = r"<[^<>\s]+>|\[/?THINK\]"
_MARKUP = re.compile(rf"(?:{_ANY_TAG}|\s)*")
_NOT_KEPT = re.compile(rf"{_ANY_TAG}|[\s\ufffd]")


def is_parsed(reply: Reply, due: str) -> bool:
    """`due` is the reference's reply, with its special tokens."""
    lost_its_tags = _THOUGHT_TAG.search(due) and not _THOUGHT_TAG.search(reply.text)
    return bool(reply.thoughts or lost_its_tags)


def is_cut_from(reply: Reply, whole: str) -> bool:
    """Whether the thoughts and then the content are most of that text, up to its end."""
    thoughts, content, whole = map(_kept, (reply.thoughts, reply.text, whole))
    before = whole.removesuffix(content)
    is_in_order = thoughts in before if content else whole.endswith(thoughts)
    return whole.endswith(content) and is_in_order and 2 * len(thoughts + content) > len(whole)


def hides_thoughts(reply: Reply, due: str) -> bool:
    """Whether the reply is just what follows the thoughts, which is nothing until they end."""
    _, *closed = _CLOSING_TAG.split(due)
    return not reply.thoughts and _kept(reply.text) == _kept("".join(closed[-1:]))


def with_tags(reply: Reply, due: str) -> str:
    """The thoughts and the content as one text, with the reference's tags for as far as it fits."""
    text = ""
    for part in filter(None, (reply.thoughts.strip(), reply.text.strip())):
        markup = _MARKUP.match(due, len(text)) if due.startswith(text) else None
        text += (markup[0] if markup else "") + part
    return text


def _kept(text: str) -> str:
    return _NOT_KEPT.sub("", text)
