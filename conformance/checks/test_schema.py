"""The `schema` check."""

import contextlib
import json
from dataclasses import replace
from itertools import cycle, islice

import pytest

from conformance import shipped
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.contract.asking import REFERENCE, Asker, asking
from conformance.execution.cell.contract.own_requests import OwnRequests
from conformance.execution.cell.contract.validating import CANNOT_VALIDATE, can_validate
from conformance.oracle.contract.foresight import Foreseen
from conformance.oracle.contract.schemas import bound_to, judge_beside, judge_schema
from conformance.oracle.trace import Finding, Judged
from conformance.results.wording.phrases import counted
from conformance.worker.protocol.exchanges import CHAT, COMPLETIONS, ApiRequest, Exchange

BUDGET, FREE_BUDGET = 64, 16
# Constrained and free requests that are sent together. Batches of 3, 5 and 9 need padding.
BATCHES = ((2, 1), (4, 1), (7, 2), (7, 2), (7, 2), (2, 1))
FREE_REQUESTS = 3


@pytest.mark.conformance_check("schema", order=76, reference=REFERENCE, engines_only=True)
def test_schema(conformance_cell: Cell) -> None:
    """A constrained reply fits its schema, and the free requests beside it are not disturbed."""
    cell, asker = conformance_cell, Asker(conformance_cell)
    (name, first), *others = _requests(asker).items()
    (answer,) = asker.send(first)
    finding = judge_schema(answer, "schemas", _may_be_thought(asker, answer))
    if finding.problem and first.route != CHAT and _is_ignored(asker, answer):
        cell.does_not_apply(
            f"the model has no chat template, and the server ignores a schema on {COMPLETIONS}"
        )
    answers, fitting = [answer], int(asker.judge(finding, answer))
    own = _judge_own_requests(asker)
    if answer.is_refused:
        cell.passed(own.strip())
        return
    free, waiting, beside = cycle(_alone(asker)), iter(others), 0
    for constrained, unconstrained in BATCHES:
        names, bound = zip(*islice(waiting, constrained), strict=True)
        pairs = list(islice(free, unconstrained))
        batch = asker.send(*bound, *(alone.request for alone, _ in pairs), together=True)
        for name, answer in zip(names, batch, strict=False):
            finding = judge_schema(answer, f"the {name} schema", _may_be_thought(asker, answer))
            fitting += asker.judge(finding, answer)
            answers.append(answer)
        sent = [each.request for each in batch[:constrained]]
        for (alone, foreseen), answer in zip(pairs, batch[constrained:], strict=True):
            beside += asker.judge(judge_beside(alone, answer, foreseen, sent), answer)
    cell.passed(_conclude(asker, answers, fitting, beside) + own)


def _may_be_thought(asker: Asker, answer: Exchange) -> bool:
    """Where the prompt has ended the thought, only a tag can begin another."""
    has_a_tag = answer.content.lstrip().startswith(("<", "["))
    return asker.truth.may_think and (has_a_tag or not asker.truth.can_skip_thought)


def _is_ignored(asker: Asker, answer: Exchange) -> bool:
    """OpenAI has schemas only for chats. A server that acts on one elsewhere must keep to it."""
    (free,) = asker.send(answer.request.without("response_format", "json_schema"))
    # A near-tie may part the rest, but a schema acts from the first character.
    return not answer.error and free.content.lstrip()[:1] == answer.content.lstrip()[:1]


def _judge_own_requests(asker: Asker) -> str:
    """A stop string could rightly cut the JSON, so it is left to `stops`."""
    own = OwnRequests(asker.cell, "response_format")
    for request, answer in own.answered(asker, "stop"):
        with contextlib.suppress(ValueError, RecursionError):  # which the judge reports
            if not can_validate(request.schema, json.loads(answer.content)):
                own.count(request, False, CANNOT_VALIDATE)
                continue
        is_judged = asker.judge(judge_schema(answer, may_think=asker.truth.may_think), answer)
        own.count(request, is_judged, "the reply was cut, or is a call of a tool")
    return own.conclude()


def _requests(asker: Asker) -> dict[str, ApiRequest]:
    schemas = json.loads((shipped.FIXTURES / "schemas.json").read_bytes())
    question = shipped.fixture("contract")["schema"]["question"]
    request = asker.without_thoughts(asking("", question, BUDGET))
    if not any(each.route == CHAT for each in asker.on_each_route):
        request = ApiRequest("", COMPLETIONS, {"prompt": f"{question}\n", "max_tokens": BUDGET})
    return {
        name: bound_to(replace(request, name=f"the {name} schema"), schema)
        for name, schema in schemas.items()
    }


def _alone(asker: Asker) -> list[tuple[Exchange, Foreseen]]:
    """The free requests of which most is certain, each with the answer that it gets alone."""
    plain = [each for each in asker.scripts if each.request.route == COMPLETIONS]
    plain.sort(key=lambda each: -each.foreseen.certain)
    steered = [each for each in asker.steered if each.request.route == COMPLETIONS]
    found = []
    for request, foreseen in (steered + plain)[:FREE_REQUESTS]:
        (alone,) = asker.send(request.having(max_tokens=FREE_BUDGET))
        if foreseen.shown_by(alone).certain_text:
            found.append((alone, foreseen))
    return found


def _conclude(asker: Asker, answers: list[Exchange], fitting: int, beside: int) -> str:
    cell, replies = asker.cell, [each for each in answers if not each.error]
    cut = [each for each in replies if each.finish_reason == "length"]
    if asker.truth.may_think and not asker.truth.can_skip_thought and not fitting and cut:
        cell.does_not_apply(f"the model thinks for more than the {BUDGET} tokens of a reply")
    why = f"the others were cut at {BUDGET} tokens"
    cell.judge(Finding(judged=Judged("the check", fitting, len(replies), "schema", why)))
    if 2 * len(cut) > len(replies):
        cell.leaves_gap(f"{len(cut)} of {len(replies)} replies were cut at {BUDGET} tokens.")
    if not beside:
        cell.leaves_gap("No free request could be judged beside the constrained ones.")
    return (
        f"{fitting} of {len(answers)} constrained replies were whole, and each fits its schema. "
        f"Beside them, {counted(beside, 'free request')} got the same reply as alone "
        f"({counted(asker.sent, 'request')})."
    )
