"""Judge a streamed reply against the whole reply to the same request."""

import json
import re
from collections import Counter
from dataclasses import replace
from functools import partial

from conformance.oracle.contract.exchanges import breach, kept, quoted, shared_length, unanswered
from conformance.oracle.contract.foresight import UNFORESEEN, Doubt, Foreseen
from conformance.oracle.trace import Finding
from conformance.worker.protocol.exchanges import Exchange, ToolCall, Usage
from conformance.worker.protocol.plain_replies import REPLACEMENT
from conformance.worker.protocol.verdicts import Cause


def judge_stream(whole: Exchange, streamed: Exchange, foreseen: Foreseen = UNFORESEEN) -> Finding:
    """The finding is a `Doubt` where the replies part at a place that may be a near-tie."""
    return (
        unanswered(whole, f"the route {whole.request.route}")
        or unanswered(streamed, f"streams on {streamed.request.route}")
        or _broken_frame(whole, streamed)
        or _garbled(whole, foreseen)
        or _garbled(streamed, foreseen)
        or _other_text(whole, streamed, foreseen.shown_by(whole))
        or _other_calls(whole, streamed)
        or _other_ending(whole, streamed)
        or _kept_unless_empty(streamed)
    )


def _kept_unless_empty(streamed: Exchange) -> Finding:
    """Two empty replies are alike whatever the server does to a stream."""
    is_empty = not (streamed.content or streamed.thoughts or streamed.tool_calls)
    return Finding() if is_empty else kept(streamed.request)


def _differs(exchange: Exchange, what: str, expected: str, came: str) -> Finding:
    return breach(exchange.request, what, Cause.STREAM_DIFFERS, expected, came)


def _broken_frame(whole: Exchange, streamed: Exchange) -> Finding | None:
    """What is wrong whichever tokens the model chose."""
    differs, reasons = partial(_differs, streamed), streamed.finish_reasons
    if len(reasons) != 1:
        what = f"the stream has {len(reasons)} finish reasons"
        return differs(what, "one event with a `finish_reason`", json.dumps(reasons))
    if streamed.is_continued:
        what = "the stream goes on after its finish reason"
        return differs(what, "no text or call after `finish_reason`", quoted(streamed.content))
    wants_usage = (streamed.request.body.get("stream_options") or {}).get("include_usage")
    if wants_usage and whole.usage and not streamed.usage:
        what = "the stream has no `usage`, although `include_usage` asks for it"
        return differs(what, _counts(whole.usage), "no usage")
    for call in streamed.tool_calls:
        parts = [each for each in streamed.deltas if each.index == call.index]
        ids, names = ([getattr(p, key) for p in parts if getattr(p, key)] for key in ("id", "name"))
        if len(ids) != 1 or len(names) != 1:
            what = f"streamed call {call.index + 1} has {len(ids)} ids and {len(names)} names"
            return differs(what, "one id and one name", json.dumps({"ids": ids, "names": names}))
    if max(Counter(call.id for call in streamed.tool_calls).values(), default=0) > 1:
        came = json.dumps([call.id for call in streamed.tool_calls])
        return differs("two streamed calls share an id", "an id of its own for each call", came)
    return None


def _garbled(exchange: Exchange, foreseen: Foreseen) -> Finding | None:
    """This sees a server that garbles its whole replies too."""
    due, text = foreseen.for_prompt_of(exchange).certain_text, _ended(exchange)
    at = shared_length(due, text)
    character = due[at : at + 1]
    if text[at : at + 1] != REPLACEMENT or character.isascii() or character == REPLACEMENT:
        return None
    where = "stream" if exchange.request.is_streamed else "whole reply"
    what = f"the {where} garbles a character that spans tokens"
    return _differs(exchange, what, f"a reply that begins {quoted(due, text)}", quoted(text, due))


def _ended(exchange: Exchange) -> str:
    """Without the unfinished character at which the budget may have cut it."""
    if exchange.finish_reason != "length":
        return exchange.content
    # No character has more than three bytes before its last.
    return re.sub(rf"(?<!{REPLACEMENT}){REPLACEMENT}{{1,3}}\Z", "", exchange.content)


def _comparable(text: str, is_parsed: bool) -> str:
    """Decoders differ in how many marks they write for invalid bytes, and parsers in edge space."""
    text = re.sub(f"{REPLACEMENT}+", REPLACEMENT, text).rstrip(REPLACEMENT)
    return text.strip() if is_parsed else text


def _other_text(whole: Exchange, streamed: Exchange, foreseen: Foreseen) -> Finding | None:
    is_parsed = bool(whole.thoughts or whole.tool_calls)
    for part, name in (("thoughts", "thoughts differ"), ("content", "text differs")):
        due, text = (_comparable(getattr(e, part), is_parsed) for e in (whole, streamed))
        if due == text:
            continue
        at = shared_length(due, text)
        is_garbled = text[at : at + 1] == REPLACEMENT and REPLACEMENT not in due
        what = f"the stream's {name} from the whole reply's at character {at + 1}"
        what += ", where it has a garbled character" * is_garbled
        expected = f"{quoted(due, text)}, as without `stream`"
        is_certain = part == "content" and at < len(foreseen.certain_text)
        return Doubt.unless(is_certain, _differs(streamed, what, expected, quoted(text, due)))
    return None


def _other_calls(whole: Exchange, streamed: Exchange) -> Finding | None:
    due, calls = ([_meaning(call) for call in each.tool_calls] for each in (whole, streamed))
    if due == calls:
        return None
    what = "the streamed tool calls differ from the whole reply's"
    expected, came = (
        ", ".join(f"{call.name}({call.arguments})" for call in each.tool_calls) or "no call"
        for each in (whole, streamed)
    )
    return Doubt.unless(False, _differs(streamed, what, f"{expected}, as without `stream`", came))


def _meaning(call: ToolCall) -> ToolCall:
    """Ids are random, and the spacing of JSON means nothing."""
    try:
        arguments = json.dumps(json.loads(call.arguments), sort_keys=True)
    except (ValueError, RecursionError):
        arguments = call.arguments
    return replace(call, index=0, id="", arguments=arguments)


def _other_ending(whole: Exchange, streamed: Exchange) -> Finding | None:
    """Even with the same text, a near-tie can change the count of tokens."""
    if whole.finish_reason != streamed.finish_reason:
        what = "the stream's finish reason is not the whole reply's"
        expected, came = json.dumps(whole.finish_reason), json.dumps(streamed.finish_reason)
    elif whole.usage and streamed.usage and whole.usage != streamed.usage:
        what = "the stream's `usage` is not the whole reply's"
        expected, came = _counts(whole.usage), _counts(streamed.usage)
    else:
        return None
    return Doubt.unless(False, _differs(streamed, what, f"{expected}, as without `stream`", came))


def _counts(usage: Usage) -> str:
    return json.dumps(vars(usage))
