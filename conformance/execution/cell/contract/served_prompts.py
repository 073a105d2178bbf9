"""Hold the prompt that a server makes of one chat request against the checkpoint's template."""

from dataclasses import replace

from conformance.execution.cell.cell import Cell
from conformance.oracle.contract.exchanges import breach, unanswered
from conformance.oracle.contract.rendering import counted_tokens, is_exact, judge_served_prompt
from conformance.oracle.forced import judge_forced
from conformance.oracle.trace import Expected
from conformance.results.case import Verdict
from conformance.results.outcome import Outcome
from conformance.worker.protocol.exchanges import ApiRequest
from conformance.worker.protocol.templates import Render, ScoreChat, ShowPrompt
from conformance.worker.protocol.verdicts import Cause

_ONLY_LENGTH = (
    "The server does not show the prompts of its chat route, so its template was compared only by "
    "their length, and by the first step's scores where it gives any."
)
_NO_LENGTH = "The server neither shows nor counts its prompts, so its template was not compared."
_UNCOUNTED = "The chat route counts no tokens, so it may use other prompts than the server shows."


def is_served(cell: Cell) -> bool:
    """Whether the model is behind OpenAI's API, and not in the worker's process."""
    return cell.load().dialect is not None


def judge_prompt(
    cell: Cell, request: ApiRequest, feature: str, path: Expected | None = None
) -> list[int] | None:
    """Returns the prompt, or None if the template or the server does not take the request.

    A wrong prompt ends the case. `feature` is what a refusal shows to be unsupported. The
    reference's `path` for the request serves to judge a server that does not show its prompts.
    """
    rendered = cell.ask(Render(request.body, is_today=True), request.private)
    if not rendered.prompts:
        return None
    if request.body.get("tool_choice") == "none":  # the API does not say that the model sees them
        bare = cell.ask(Render(request.without("tools").body, is_today=True), request.private)
        rendered = replace(rendered, by_jinja=rendered.by_jinja + bare.prompts + bare.by_jinja)
    shown = cell.ask(ShowPrompt(request), request.private)
    if failure := unanswered(shown.answer, feature):
        cell.judge(failure)
        return None
    cell.judge(judge_served_prompt(rendered, shown))
    if shown.prompt and is_exact(shown):
        if not counted_tokens(shown):
            cell.leaves_gap(_UNCOUNTED)
        return shown.prompt.ids
    cell.leaves_gap(_ONLY_LENGTH if counted_tokens(shown) else _NO_LENGTH)
    # If the template leaves a choice, as of the date, the server's may not be the reference's.
    if path and [each.ids for each in rendered.prompts] == [path.prompt]:
        _judge_first_step(cell, request, path)
    return rendered.prompts[0].ids


def require_right_numbers(cell: Cell, path: Expected) -> None:
    """Before a template or a parser is blamed, see that the model is right without them."""
    try:
        cell.compare(path)
    except Outcome as outcome:
        if outcome.verdict is not Verdict.SKIP:  # the server takes no rendered prompt
            raise


def _judge_first_step(cell: Cell, request: ApiRequest, path: Expected) -> None:
    if not (scored := cell.ask(ScoreChat(request, path.request(1)), request.private)):
        return
    finding = judge_forced(path, scored.step, steps=1)
    if not finding.problem:
        cell.judge(replace(finding, judged=None))
        return
    require_right_numbers(cell, path)
    what = (
        "the chat route's first scores are not the reference's, so the server's prompt probably "
        "differs from that of the chat template"
    )
    expected = "the reference's log-probabilities for the first token"
    cell.judge(breach(scored.request, what, Cause.CHAT_TEMPLATE, expected, finding.problem))
