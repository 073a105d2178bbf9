"""Judge a reply that is bound to a JSON schema, and a free reply that was written beside it."""

import json
from collections.abc import Sequence
from typing import Any, NoReturn

from conformance.oracle.contract.exchanges import breach, kept, quoted, shared_length, unanswered
from conformance.oracle.contract.foresight import Foreseen
from conformance.oracle.contract.validation import best_error
from conformance.oracle.trace import Finding
from conformance.worker.protocol.exchanges import CHAT, ApiRequest, Exchange
from conformance.worker.protocol.plain_replies import REPLACEMENT
from conformance.worker.protocol.verdicts import Cause

# What can end a text that was cut inside a string, an escape, a number or a word of JSON.
_ENDINGS = ("", '"', 'n"', '0000"', "0", *("true"[n:] for n in (1, 2, 3)))
_ENDINGS += (*("false"[n:] for n in (1, 2, 3)), "ull", "ll", "l")


def bound_to(request: ApiRequest, schema: dict[str, Any]) -> ApiRequest:
    if request.route != CHAT:  # OpenAI has no schemas there; this is llama-server's field
        request = request.having(json_schema=schema)
    wanted = {"name": "reply", "strict": True, "schema": schema}
    return request.having(response_format={"type": "json_schema", "json_schema": wanted})


def judge_schema(exchange: Exchange, feature: str = "schemas", may_think: bool = False) -> Finding:
    """A reply that its budget cut is no evidence, unless no JSON begins as it does.

    Where the model `may_think`, such a reply could be a thought that no parser has taken out.
    """
    if found := unanswered(exchange, feature):
        return found
    request, text, schema = exchange.request, exchange.content, exchange.request.schema

    def violated(what: str, why: str) -> Finding:
        expected = f"JSON that fits {json.dumps(schema, ensure_ascii=False)}"
        return breach(request, what, Cause.SCHEMA_VIOLATED, expected, f"{quoted(text)}: {why}")

    if exchange.tool_calls:
        return Finding()
    if exchange.finish_reason == "length":
        if may_think or _can_begin_json(text.rstrip(REPLACEMENT)):
            return Finding()
        return violated("the reply is not JSON", "no JSON begins so")
    try:
        value = json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        return violated("the reply is not JSON", str(error))
    if error_found := best_error(schema, value):
        what = f"the reply breaks its schema's `{error_found.validator}`"
        return violated(what, f"at {error_found.json_path}, {error_found.message}")
    return kept(request)


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"JSON has no {word}")


def _can_begin_json(text: str) -> bool:
    """Whether the parser, with the last word finished, finds no fault before the text's end."""
    for ending in _ENDINGS:
        try:
            json.loads(text + ending)
        except json.JSONDecodeError as error:
            if error.pos < len(text):
                continue
        except (ValueError, RecursionError):  # too long a number, or too deep, for Python alone
            pass
        return True
    return False


def judge_beside(
    alone: Exchange, beside: Exchange, foreseen: Foreseen, others: Sequence[ApiRequest]
) -> Finding:
    """A free request gets the same reply among `others` as alone, up to the first near-tie.

    Nothing is judged after that: a batch may round differently each time that it is sent.
    """
    due, text = foreseen.shown_by(alone).certain_text, beside.content
    if alone.error or not due:
        return Finding()
    if beside.error:
        return unanswered(beside, "free requests beside constrained ones", others) or Finding()
    if text.startswith(due):
        return kept(beside.request)
    what = (
        f"a free reply changes at character {shared_length(due, text) + 1} when constrained "
        "requests are answered at the same time"
    )
    expected = f"a reply that begins {quoted(due, text)}, as when it is sent alone"
    return breach(beside.request, what, Cause.SCHEMA_VIOLATED, expected, quoted(text, due), others)
