"""The `tools` check."""

import contextlib
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest

from conformance.execution.cell.cell import Cell, no_reference
from conformance.execution.cell.contract.own_requests import (
    TEMPLATE_REFUSES,
    OwnRequests,
    as_rendered,
)
from conformance.execution.cell.contract.served_calls import (
    certain_reply,
    judge_reply,
    true_replies,
)
from conformance.execution.cell.contract.served_prompts import is_served, judge_prompt
from conformance.matrix.request_keys import why_no_schema
from conformance.oracle.contract.rendering import judge_rendering
from conformance.oracle.trace import Expected, Finding
from conformance.references.baselines import CHECKPOINT, Baseline
from conformance.references.chat_requests import shipped_requests
from conformance.references.questions import Question
from conformance.results.case import Stage
from conformance.results.outcome import Outcome
from conformance.results.wording.phrases import counted, some_of
from conformance.supervisor.errors import WorkerError, WorkerRefused
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.exchanges import ApiRequest
from conformance.worker.protocol.records import Settings
from conformance.worker.protocol.templates import Render, RenderAfresh, Rendered, TemplateVariables
from conformance.worker.protocol.verdicts import Blame, Cause


@pytest.mark.conformance_check("tools", order=78)
def test_tools(conformance_cell: Cell) -> None:
    """Tools are rendered, and calls are parsed, as the checkpoint's chat template says."""
    cell = conformance_cell
    cell.load()
    variables = cell.loaded.ask(TemplateVariables(), Stage.TOKENIZE)
    if variables is None:
        cell.does_not_apply("the model has no chat template")
    if "tools" not in variables:
        cell.does_not_apply("the model's chat template has no tools")
    histories = shipped_requests("histories", variables)
    findings = _judge_own_rendering(cell, histories)
    own = OwnRequests(cell, "tools")
    logged = _taken_by_the_template(cell, own)
    findings += _judge_own_rendering(cell, logged) if logged else []
    if not is_served(cell):
        cell.judge(*findings)
        if cell.is_engine:
            cell.leaves_gap("The engine is given token ids, so none of its own code was judged.")
        judged = {finding.judged.subject for finding in findings if finding.judged}
        for request in logged:
            own.count(request, request.name in judged, "no other rendering could be compared")
        summary = f"{len(judged)} prompts with tools, calls and results are as the template says."
        cell.passed(summary + own.conclude())
        return
    # The server is held against this rendering, but a right one is no merit of the server's.
    cell.judge(*(replace(finding, judged=None) for finding in findings))
    prompts = sum(bool(judge_prompt(cell, request, "tools")) for request in histories)
    if prompts:
        replies = _judge_parsing(cell, shipped_requests("questions", variables))
        summary = f"{prompts} prompts with tools, calls and results are as the template says."
        _judge_logged(cell, own, logged)
        cell.passed(f"{summary} Parsed rightly, whole and streamed: {replies}.{own.conclude()}")


def _taken_by_the_template(cell: Cell, own: OwnRequests) -> list[ApiRequest]:
    taken = []
    for request in map(as_rendered, own.requests):
        if cell.ask(Render(request.body), request.private).prompts:
            taken.append(request)
        else:
            own.count(request, False, TEMPLATE_REFUSES)
    return taken


def _judge_own_rendering(cell: Cell, requests: list[ApiRequest]) -> list[Finding]:
    """Hold the stack's tokenizer against Jinja alone, and against a trusted transformers."""
    holder, trusted = _trusted(cell, requests)
    findings, unjudged = [], []
    for request, other in zip(requests, trusted, strict=True):
        own, name = cell.ask(Render(request.body), request.private), request.name
        judge = partial(judge_rendering, name, own, is_private=request.private)
        if own.by_jinja:  # a fresh tokenizer that agrees with Jinja clears transformers
            is_stacks = holder is None and any(each in own.by_jinja for each in other.prompts)
            blame = Blame.STACK if is_stacks else Blame.TRANSFORMERS
            findings.append(judge(own.by_jinja, "the template alone", blame))
        if other.prompts:
            blame = Blame.TRANSFORMERS if holder else Blame.STACK
            who = holder or "a freshly loaded tokenizer"
            findings.append(judge(other.prompts, who, blame))
        if own.prompts and not (own.by_jinja or (holder and other.prompts)):
            unjudged.append(name)
    if unjudged:
        cell.leaves_gap(f"Only the target's own transformers has rendered {some_of(unjudged)}.")
    elif not findings:
        cell.does_not_apply("the model's chat template takes no tools in OpenAI's format")
    return findings


def _trusted(cell: Cell, requests: list[ApiRequest]) -> tuple[str | None, list[Rendered]]:
    """Who the trusted code is, and its renderings. Without any, those of the target's own code."""
    rendering = RenderAfresh(ModelFiles(), [request.body for request in requests])
    question = Question(rendering, private=any(request.private for request in requests))
    ask = partial(cell.service.answer, asked=[question], baseline=Baseline(CHECKPOINT, None))
    with contextlib.suppress(WorkerError):  # the suite's own Python need not have transformers
        if plan := cell.service.opinions.trusted_plan(cell.plan):
            return "the trusted transformers", ask(plan).reply_as(list)
    try:
        return None, ask(cell.plan).reply_as(list)
    except WorkerError as error:
        if not (isinstance(error, WorkerRefused) and error.cause == Cause.NO_REFERENCE):
            raise no_reference(error) from None
    cell.leaves_gap("The store has no rendering of tools, so only the template was compared.")
    return None, [Rendered([])] * len(requests)


def _stored_replies(
    cell: Cell, asked: list[tuple[ApiRequest, list[int]]]
) -> list[Expected | None] | None:
    """None if the store lacks them, and they may not be computed."""
    try:
        return true_replies(cell, asked)
    except Outcome as outcome:
        if outcome.cause != Cause.NO_REFERENCE:
            raise
        return None


def _judge_parsing(cell: Cell, requests: list[ApiRequest]) -> str:
    """Returns what was judged, in words."""
    asked = [(each, prompt) for each in requests if (prompt := judge_prompt(cell, each, "tools"))]
    if (paths := _stored_replies(cell, asked)) is None:
        cell.leaves_gap("No parsing was judged: the store has no reference for it.")
        return "nothing"
    calls = thoughts = 0
    uncertain: dict[str, list[str]] = defaultdict(list)  # the requests that have each reason
    for (request, _), path in zip(asked, paths, strict=True):
        written = certain_reply(cell, request, path)
        if isinstance(written, str):
            uncertain[written].append(request.name)
        elif (
            path
            and (written.calls or written.thoughts)
            and judge_reply(cell, request, path, written)
        ):
            calls, thoughts = calls + len(written.calls), thoughts + bool(written.thoughts)
    if not calls:
        cell.leaves_gap("No parsing of calls was judged: the reference makes none for certain.")
    for why, names in uncertain.items():
        cell.leaves_gap(f"The parsing of {some_of(names)} was not judged: {why}.")
    return f"{counted(calls, 'call')} and {counted(thoughts, 'thought')}"


def _judge_logged(cell: Cell, own: OwnRequests, requests: list[ApiRequest]) -> None:
    """A lab's own requests. Even a reply with no call is judged, as a parser may invent one."""
    asked, unparsed = [], "no parsing was judged: "
    for request in requests:
        prompt = judge_prompt(cell, request, request.name)
        own.count(request, bool(prompt), "the server refuses it")
        if prompt and not all(map(_is_a_function, request.body["tools"])):
            own.leaves_gap(request, unparsed + "not every tool is a function with a JSON schema")
        elif prompt:
            if "tool_choice" in request.body:  # a server's grammar would lead the model elsewhere
                own.leaves_gap(request, "the reply was judged only without `tool_choice`")
                request = request.without("tool_choice")
                prompt = judge_prompt(cell, request, request.name)
            asked += [(request, prompt)] if prompt else []
    paths = _stored_replies(cell, asked)
    for at, (request, _) in enumerate(asked):
        path = paths[at] if paths else None
        written = certain_reply(cell, request, path) if paths else "the store has no reference"
        if isinstance(written, str):
            own.leaves_gap(request, unparsed + written)
        elif not (path and judge_reply(cell, request, path, written)):
            own.leaves_gap(request, unparsed + "the server refuses it")


def _is_a_function(tool: Settings) -> bool:
    function = tool.get("function")
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        return False
    schema = function.get("parameters") or {}
    return isinstance(schema, dict) and not why_no_schema(schema)
