"""Judge the calls, the thoughts and the content that a server's parsers make of a reply."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from conformance.oracle.choices import Choices
from conformance.oracle.contract.exchanges import breach, kept, quoted
from conformance.oracle.contract.validation import best_error
from conformance.oracle.tokenizer import with_its_spaces
from conformance.oracle.trace import Expected, Finding
from conformance.worker.protocol.exchanges import Exchange, ToolCall
from conformance.worker.protocol.records import Settings
from conformance.worker.protocol.templates import WrittenCall, WrittenReply
from conformance.worker.protocol.verdicts import Cause


class _Difference(NamedTuple):
    what: str  # it quotes nothing
    expected: str
    came: str


def has_near_tie(path: Expected) -> bool:
    """Whether rounding could make a healthy device choose another token at any step."""
    for step, token in enumerate(path.tokens):
        rival = next(each for each in path.watched[step].tolist() if each != token)
        if Choices(path).objection(step, rival) is None:
            return True
    return False


def schemas_of(tools: list[Settings]) -> dict[str, Settings]:
    return {t["function"]["name"]: t["function"].get("parameters") or {} for t in tools}


def fits_schemas(calls: list[WrittenCall], tools: list[Settings]) -> bool:
    """If not, a server's grammar may rightly steer the model elsewhere. It fixes the order too."""
    schemas = schemas_of(tools)
    for call in calls:
        schema = schemas[call.name]
        in_order = [key for key in schema.get("properties", {}) if key in call.arguments]
        if best_error(schema, call.arguments) or list(call.arguments) != in_order:
            return False
    return True


def leaves_thoughts_in(answer: Exchange, written: WrittenReply) -> bool:
    """Whether the content is the model's whole text, as from a server with no reasoning parser."""
    content = answer.content
    for tag in written.thought_tags:
        content = content.replace(tag, "")
    is_whole = "".join(content.split()) == "".join((written.thoughts + written.content).split())
    return is_whole and not answer.thoughts and answer.content.strip() != written.content


def judge_parsed(answer: Exchange, written: WrittenReply, parses_thoughts: bool = True) -> Finding:
    request = answer.request
    for what, expected, came in _differences(answer, written, parses_thoughts):
        what = f"the {'streamed' if request.is_streamed else 'whole'} reply {what}"
        if not request.private:
            what += with_its_spaces(f": {came} in place of {expected}")
        return breach(request, what, Cause.TOOL_CALL, expected, came)
    return kept(request)


def _differences(
    answer: Exchange, written: WrittenReply, parses_thoughts: bool
) -> Iterator[_Difference]:
    names, due = [call.name for call in answer.tool_calls], [call.name for call in written.calls]
    if names != due:
        came = json.dumps(names) if names else f"no call, and the content {quoted(answer.content)}"
        yield _Difference("lacks the calls that the model wrote", json.dumps(due), came)
    for call, true_call in zip(answer.tool_calls, written.calls, strict=True):
        yield from _argument_differences(call, true_call)
    ids = [call.id for call in answer.tool_calls]
    if len(set(ids) - {""}) < len(ids) or sum(bool(d.id) for d in answer.deltas) > len(ids):
        yield _Difference("does not give each call an id of its own", "one for each", str(ids))
    if parses_thoughts or not leaves_thoughts_in(answer, written):
        for part, text, true_text in (
            ("other thoughts", answer.thoughts.strip(), written.thoughts),
            ("other content", answer.content.strip(), written.content),
        ):
            if text != true_text:
                what = f"has {part} than the model wrote"
                yield _Difference(what, quoted(true_text, text), quoted(text, true_text))
    if answer.finish_reasons != (reasons := ["tool_calls" if written.calls else "stop"]):
        came = json.dumps(answer.finish_reasons)
        yield _Difference("has the wrong `finish_reason`", json.dumps(reasons), came)


def _argument_differences(call: ToolCall, true_call: WrittenCall) -> Iterator[_Difference]:
    expected = json.dumps(true_call.arguments, ensure_ascii=False)
    texts = quoted(expected, call.arguments), quoted(call.arguments, expected)
    try:
        arguments = json.loads(call.arguments)
    except ValueError:
        yield _Difference("has arguments that are not JSON", *texts)
        return
    # As text, since Python takes True for 1.
    if json.dumps(arguments, sort_keys=True) != json.dumps(true_call.arguments, sort_keys=True):
        yield _Difference("has other arguments than the model wrote", *texts)
