"""Hold what a server's parsers make of the reply to one chat request against the reference."""

from conformance.execution.cell.cell import Cell
from conformance.execution.cell.contract.served_prompts import require_right_numbers
from conformance.execution.cell.contract.validating import CANNOT_VALIDATE, can_validate
from conformance.oracle.contract.calls import (
    fits_schemas,
    has_near_tie,
    judge_parsed,
    leaves_thoughts_in,
    schemas_of,
)
from conformance.oracle.contract.exchanges import unanswered
from conformance.oracle.trace import Expected
from conformance.references.questions import Question
from conformance.references.service import Reference
from conformance.worker.protocol.exchanges import ApiRequest, Send
from conformance.worker.protocol.templates import ReadReply, TrueTurns, WrittenReply
from conformance.worker.protocol.truth import Continuations

MOST_STEPS = 192  # of a reference's reply; few longer ones have no near-tie
_SPARE_STEPS = 16  # so that the budget is not what ends the server's reply
_NO_THOUGHTS = "The server leaves thoughts in the content, so no parsing of thoughts was judged."


def true_replies(cell: Cell, asked: list[tuple[ApiRequest, list[int]]]) -> list[Expected | None]:
    """The reference's reply to each request's prompt, or None if it has no whole one.

    They are asked for together, so that the reference model is loaded once.
    """
    questions = [
        Question(TrueTurns({"a chat request": prompt}, MOST_STEPS), request.name, request.private)
        for request, prompt in asked
    ]

    def whole(answer: Reference) -> Expected | None:
        ends = answer.reply_as(Continuations).eos
        return next((path for path in answer.paths if path.tokens[-1] in ends), None)

    return list(map(whole, cell.answers(questions))) if questions else []


def certain_reply(cell: Cell, request: ApiRequest, path: Expected | None) -> WrittenReply | str:
    """What every healthy server must make of the request, or else why that is not certain."""
    if path is None:
        return f"the reference's reply does not end within {MOST_STEPS} tokens"
    written = cell.ask(ReadReply(request.body, path.tokens), request.private)
    if written is None:
        return "the reference's reply is not in the form that its chat template writes"
    if has_near_tie(path):
        return "the reference's reply has a near-tie"
    tools = request.body.get("tools") or []
    if not all(can_validate(schemas_of(tools)[c.name], c.arguments) for c in written.calls):
        return CANNOT_VALIDATE
    if not fits_schemas(written.calls, tools):
        return "the reference's arguments do not follow the tool's schema"
    return written


def judge_reply(cell: Cell, request: ApiRequest, path: Expected, written: WrittenReply) -> bool:
    """Whole and streamed. Whether the server took the request. A wrong reply ends the case."""
    request = request.having(max_tokens=len(path.tokens) + _SPARE_STEPS)
    whole, streamed = cell.ask(Send([request.whole(), request.streamed()]), request.private)
    parses_thoughts = not leaves_thoughts_in(whole, written)
    if not parses_thoughts:
        cell.leaves_gap(_NO_THOUGHTS)
    feature = "tools" if request.body.get("tools") else "thinking"
    findings = [
        unanswered(answer, name) or judge_parsed(answer, written, parses_thoughts)
        for answer, name in ((whole, feature), (streamed, f"{feature} in a stream"))
    ]
    if all(finding.problem for finding in findings):
        require_right_numbers(cell, path)
    cell.judge(*findings)
    return whole.error is None
