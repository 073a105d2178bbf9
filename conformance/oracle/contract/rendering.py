"""Judge the prompt that a server or a stack makes of a chat request."""

import json
import re
from collections.abc import Callable
from typing import Any

from conformance.oracle.contract.exchanges import breach, kept, quoted
from conformance.oracle.tokenizer import first_difference, with_its_spaces
from conformance.oracle.trace import Finding, Judged
from conformance.worker.protocol.templates import ChatPrompt, Rendered, ShownPrompt
from conformance.worker.protocol.verdicts import Blame, Cause

_BEFORE, _SHOWN = 16, 56  # characters of each prompt, around their first difference
_OUTSIDE_STRINGS = re.compile(r'("(?:[^"\\]|\\.)*")|\s+')


def counted_tokens(shown: ShownPrompt) -> int | None:
    """How many tokens the chat route says that its prompt had."""
    return (shown.answer.usage and shown.answer.usage.prompt_tokens) or None


def is_exact(shown: ShownPrompt) -> bool:
    """Whether the server shows its ids, and its chat route has not counted another number."""
    return shown.prompt is not None and counted_tokens(shown) in (None, len(shown.prompt.ids))


def judge_served_prompt(rendered: Rendered, shown: ShownPrompt) -> Finding:
    """By its ids if they are exact, else by its length. With neither, nothing is judged."""
    request, count = shown.answer.request, counted_tokens(shown)
    right = rendered.prompts + rendered.by_jinja
    if (came := shown.prompt) and shown.shown_by and is_exact(shown):
        if any(came.ids == each.ids for each in right):
            return kept(request)
        due = max(right, key=lambda each: first_difference(each.ids, came.ids))
        what = f"the server's prompt {_differs(came, due, request.private, 'the template')}"
        showing = shown.tokenized_by if shown.text == due.text else None
        expected, got = _described(due, came), _described(came, due)
        return breach(showing or shown.shown_by, what, Cause.CHAT_TEMPLATE, expected, got)
    if count is None:
        return Finding()
    if any(count == len(each.ids) for each in right):
        return kept(request)
    length = len(right[0].ids)
    what = f"the server's prompt has {count} tokens, and that of the chat template has {length}"
    if came and shown.shown_by:
        what += f". The server's {shown.shown_by.route} gives {len(came.ids)}"
    expected, got = (f"`usage.prompt_tokens` of {each}" for each in (length, count))
    return breach(request, what, Cause.CHAT_TEMPLATE, expected, got)


def judge_rendering(
    name: str,
    own: Rendered,
    right: list[ChatPrompt],
    holder: str,
    blame: Blame,
    is_private: bool = False,
) -> Finding:
    """Hold what a stack's tokenizer renders against the prompts that `holder` gives."""
    if not own.prompts:
        what = f"fails, though {holder} renders it"
    elif own.prompts[0] not in right:
        what = f"gives a prompt that {_differs(own.prompts[0], right[0], is_private, holder)}"
    else:
        return Finding(judged=Judged(name, 1, 1, "prompt"))
    problem = f"On {name}, the target's `apply_chat_template` {what}."
    return Finding(problem, cause=Cause.CHAT_TEMPLATE, blame=blame)


def _differs(came: ChatPrompt, due: ChatPrompt, is_private: bool, holder: str) -> str:
    words = f"differs from that of {holder} from token {first_difference(came.ids, due.ids) + 1}"
    if came.text == due.text:
        return f"{words}. The text is the same, but it is cut into other tokens"
    for how, rewritten in (
        ("spacing", lambda _, text: _OUTSIDE_STRINGS.sub(r"\1", text)),
        ("order of keys or escapes", lambda value, _: json.dumps(value, sort_keys=True)),
    ):
        if _with_json(came.text, rewritten) == _with_json(due.text, rewritten):
            words += f", only in its JSON's {how}"
            break
    if is_private:
        return words
    start = max(0, first_difference(came.text, due.text) - _BEFORE)
    got, expected = (repr(each.text[start : start + _SHOWN]) for each in (came, due))
    return with_its_spaces(f"{words}: it has {got} in place of {expected}")


def _with_json(text: str, rewritten: Callable[[Any, str], str]) -> str:
    """The text, with each JSON object or list of objects rewritten from its value and its text."""
    parts, done = [], 0
    for start in (found.start() for found in re.finditer(r"(\[\s*)?\{", text)):
        if start >= done:
            try:
                value, end = json.JSONDecoder().raw_decode(text, start)
            except (ValueError, RecursionError):
                continue
            parts += [text[done:start], rewritten(value, text[start:end])]
            done = end
    return "".join(parts) + text[done:]


def _described(prompt: ChatPrompt, other: ChatPrompt) -> str:
    at = first_difference(prompt.ids, other.ids)
    ids = prompt.ids[at : at + 4]
    return f"the prompt {quoted(prompt.text, other.text)}, with the ids {ids} from token {at + 1}"
