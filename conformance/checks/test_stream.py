"""The `stream` check."""

from functools import partial

import pytest

from conformance.execution.cell.cell import Cell
from conformance.execution.cell.contract.asking import REFERENCE, Asker, Script
from conformance.execution.cell.contract.own_requests import OwnRequests
from conformance.oracle.contract.exchanges import unanswered
from conformance.oracle.contract.foresight import UNFORESEEN
from conformance.oracle.contract.streams import judge_stream
from conformance.results.wording.phrases import counted
from conformance.worker.protocol.exchanges import Exchange


@pytest.mark.conformance_check("stream", order=74, reference=REFERENCE, servers_only=True)
def test_stream(conformance_cell: Cell) -> None:
    """The events of a stream, joined, are the reply that comes without `stream`."""
    cell = conformance_cell
    if not cell.plan.target.declaration.is_remote:
        cell.does_not_apply("the engine streams only as a server, which the openai stack tests")
    asker = Asker(cell)
    judged = [whole for script in asker.scripts if (whole := _compared(asker, script))]
    split = set(asker.truth.split_characters)

    def has_split_character(route: str) -> bool:
        replies = (each for each in judged if each.request.route == route)
        return any(split & set(each.thoughts + each.content) for each in replies)

    others = asker.spelling_rare_characters + [script for script, _ in asker.chats_as_ids]
    for script in others if split else ():
        is_needed = not has_split_character(script.request.route)
        if is_needed and (whole := _compared(asker, script, is_optional=True)):
            judged.append(whole)
    for route in (each.route for each in asker.on_each_route):
        if split and not has_split_character(route):
            cell.leaves_gap(f"No stream on {route} held a character that spans tokens.")
    routes = dict.fromkeys(each.request.route for each in judged)
    summary = f"{counted(len(judged), 'stream')} on {' and '.join(routes)} join to the whole reply"
    if any(map(has_split_character, routes)):
        summary += ", also where a character spans tokens"
    own = _judge_own_requests(asker)
    cell.passed(f"{summary} ({counted(asker.sent, 'request')}).{own}")


def _judge_own_requests(asker: Asker) -> str:
    own = OwnRequests(asker.cell, "stream")
    for request, whole in own.answered(asker):
        if request.body.get("tools") and whole.finish_reason == "length":
            own.count(request, False, "the API does not say what becomes of a call that is cut")
        else:
            is_judged = _is_judged(asker, Script(whole.request, UNFORESEEN), whole)
            own.count(request, is_judged, "no stream could be compared with the whole reply")
    return own.conclude()


def _compared(asker: Asker, script: Script, is_optional: bool = False) -> Exchange | None:
    """The whole reply, if its stream could be judged."""
    (whole,) = asker.send(script.request)
    if whole.is_refused and is_optional:
        return None
    return whole if _is_judged(asker, script, whole) else None


def _is_judged(asker: Asker, script: Script, whole: Exchange) -> bool:
    request = script.request
    (streamed,) = asker.send(request.streamed())
    if streamed.is_refused and not whole.is_refused:
        (bare,) = asker.send(request.having(stream=True))
        if not bare.is_refused and (refusal := unanswered(streamed, "usage in streams")):
            asker.judge(refusal)
            streamed = bare
    judge = partial(judge_stream, foreseen=script.foreseen)
    return asker.compare(judge, whole, streamed)
