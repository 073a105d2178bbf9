"""The `tools` check."""

import contextlib
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest

from conformance.execution.cell.cell import Cell, no_reference
from conformance.execution.cell.served_calls import certain_reply, judge_reply, true_replies
from conformance.execution.cell.served_prompts import is_served, judge_prompt
from conformance.oracle.rendering import judge_rendering
from conformance.oracle.trace import Finding
from conformance.references.baselines import CHECKPOINT, Baseline
from conformance.references.chat_requests import shipped_requests
from conformance.references.questions import Question
from conformance.results.case import Stage
from conformance.results.outcome import Outcome
from conformance.results.wording.phrases import counted, some_of
from conformance.supervisor.errors import WorkerError, WorkerRefused
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.exchanges import ApiRequest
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
    if not is_served(cell):
        cell.judge(*findings)
        if cell.is_engine:
            cell.leaves_gap("The engine is given token ids, so none of its own code was judged.")
        count = len({finding.judged.subject for finding in findings if finding.judged})
        cell.passed(f"{count} prompts with tools, calls and results are as the template says.")
        return
    # The server is held against this rendering, but a right one is no merit of the server's.
    cell.judge(*(replace(finding, judged=None) for finding in findings))
    prompts = sum(bool(judge_prompt(cell, request, "tools")) for request in histories)
    if prompts:
        replies = _judge_parsing(cell, shipped_requests("questions", variables))
        summary = f"{prompts} prompts with tools, calls and results are as the template says."
        cell.passed(f"{summary} Parsed rightly, whole and streamed: {replies}.")


def _judge_own_rendering(cell: Cell, requests: list[ApiRequest]) -> list[Finding]:
    """Hold the stack's tokenizer against Jinja alone, and against a trusted transformers."""
    holder, trusted = _trusted(cell, requests)
    findings, unjudged = [], []
    for request, other in zip(requests, trusted, strict=True):
        own, name = cell.ask(Render(request.body)), request.name
        if own.by_jinja:  # a fresh tokenizer that agrees with Jinja clears transformers
            is_stacks = holder is None and any(each in own.by_jinja for each in other.prompts)
            blame = Blame.STACK if is_stacks else Blame.TRANSFORMERS
            findings.append(judge_rendering(name, own, own.by_jinja, "the template alone", blame))
        if other.prompts:
            blame = Blame.TRANSFORMERS if holder else Blame.STACK
            who = holder or "a freshly loaded tokenizer"
            findings.append(judge_rendering(name, own, other.prompts, who, blame))
        if own.prompts and not (own.by_jinja or (holder and other.prompts)):
            unjudged.append(name)
    if unjudged:
        cell.leaves_gap(f"Only the target's own transformers has rendered {some_of(unjudged)}.")
    elif not findings:
        cell.does_not_apply("the model's chat template takes no tools in OpenAI's format")
    return findings


def _trusted(cell: Cell, requests: list[ApiRequest]) -> tuple[str | None, list[Rendered]]:
    """Who the trusted code is, and its renderings. Without any, those of the target's own code."""
    question = Question(RenderAfresh(ModelFiles(), [request.body for request in requests]))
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


def _judge_parsing(cell: Cell, requests: list[ApiRequest]) -> str:
    """Returns what was judged, in words."""
    asked = [(each, prompt) for each in requests if (prompt := judge_prompt(cell, each, "tools"))]
    try:
        paths = true_replies(cell, asked)
    except Outcome as outcome:
        if outcome.cause != Cause.NO_REFERENCE:
            raise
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
