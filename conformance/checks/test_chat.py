"""The `chat` check."""

import pytest

from conformance import shipped
from conformance.catalogue import Cost, Reproduction
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.contract.asking import asking
from conformance.execution.cell.contract.own_requests import OwnRequests, as_rendered
from conformance.execution.cell.contract.served_prompts import is_served, judge_prompt
from conformance.execution.cell.inputs import CheckInputs
from conformance.oracle.forced import judge_forced
from conformance.oracle.trace import Finding
from conformance.references.chat_requests import shipped_requests
from conformance.references.questions import STEPS
from conformance.references.service import Reference
from conformance.results.case import Verdict
from conformance.results.outcome import Outcome
from conformance.results.wording.phrases import counted, some_of
from conformance.worker.protocol.chat import Conversation, ForceChat, ForceToolChat
from conformance.worker.protocol.exchanges import CHAT, ApiRequest
from conformance.worker.protocol.templates import FindDefaults, TemplateVariables
from conformance.worker.protocol.verdicts import Evidence


@pytest.mark.conformance_check(
    "chat",
    order=70,
    reference="chat",
    cost=lambda lengths: Cost(tokens=400, passes=2 * STEPS),
    explain=Reproduction(own_paths=True),
)
def test_chat(conformance_cell: Cell) -> None:
    """Turns with history build the reference's prompts, and give its logits and replies."""
    cell = conformance_cell
    inputs = CheckInputs(cell, "chat")
    held, with_tools = [inputs.shipped], {}
    for prompt, conversation in inputs.own:
        if cell.is_engine and conversation.reply_as(Conversation).uses_tools:
            with_tools[prompt.name] = conversation
        elif conversation.paths:
            held.append(conversation)
    compared = []
    for conversation in held:
        compared.append(_judge_served_prompts(cell, conversation))
        if is_served(cell) and not compared[-1]:
            cell.leaves_gap("Not every turn's prompt could be compared with the chat template's.")
        _judge_conversation(cell, conversation)
    if with_tools:
        _judge_as_rendered(cell, with_tools)
    turns = sum(len(each.paths) for each in held)
    summary = f"{turns} turns match the reference in prompt and reply."
    if compared[0]:
        count = _judge_other_requests(cell)
        summary += f" So do the prompts of {counted(count, 'other request')}."
    if is_served(cell):
        summary += _judge_own_requests(cell, inputs)
        _state_defaults(cell, _requests(inputs.shipped)[0])
    cell.passed(" ".join([*inputs.remarks(), summary]))


def _requests(conversation: Reference) -> list[ApiRequest]:
    """What a client would send for each turn."""
    truth = conversation.reply_as(Conversation)
    return [
        ApiRequest(path.name, CHAT, truth.body_of_turn(number), path.private)
        for number, path in enumerate(conversation.paths)
    ]


def _judge_served_prompts(cell: Cell, conversation: Reference) -> bool:
    """Whether a server's own rendering of every turn was judged."""
    feature = "tools" if conversation.reply_as(Conversation).uses_tools else "the chat route"
    turns = zip(_requests(conversation), conversation.paths, strict=True)
    return is_served(cell) and all(judge_prompt(cell, each, feature, path) for each, path in turns)


def _judge_other_requests(cell: Cell) -> int:
    """Judge the other forms that a request can have. Returns how many the template takes."""
    variables = cell.ask(TemplateVariables())
    requests = shipped_requests("conversations", variables or [])
    return sum(bool(judge_prompt(cell, request, request.name)) for request in requests)


def _judge_own_requests(cell: Cell, inputs: CheckInputs) -> str:
    """A request may hold more than its conversation, such as variables for the template."""
    own = OwnRequests(cell, "messages")
    seen = {
        prompt.request.name: _requests(conversation)[0].body
        for prompt, conversation in inputs.own
        if prompt.request and conversation.paths
    }
    own.requests = [
        each for each in map(as_rendered, own.requests) if each.body != seen.get(each.name)
    ]
    for request in own.requests:
        is_judged = bool(judge_prompt(cell, request, request.name))
        own.count(request, is_judged, "the chat template or the server refuses it as it is")
    return own.conclude()


def _state_defaults(cell: Cell, request: ApiRequest) -> None:
    """A model can be so sure of one reply that no default changes it, so several are tried."""
    questions = shipped.fixture("contract")["questions"].items()
    requests = [request.having(max_tokens=STEPS)]
    requests += [asking(name, question, STEPS) for name, question in questions]
    if found := next(filter(None, (cell.ask(FindDefaults(each)) for each in requests)), None):
        settings = " and ".join(
            f"`{each.name}`" + (f" ({each.value:g}, says {each.source})" if each.source else "")
            for each in found
        )
        cell.leaves_gap(
            f"The server's own default for {settings} changes the reply to a plain request. The "
            "suite's requests turn it off, so users get other replies than were judged."
        )


def _judge_as_rendered(cell: Cell, conversations: dict[str, Reference]) -> None:
    """An engine continues the prompts that the reference rendered with tools."""
    unseen = [name for name, each in conversations.items() if not _judge_served_prompts(cell, each)]
    if unseen:
        cell.leaves_gap(f"For {some_of(unseen)}, the engine's own rendering was not judged.")
    try:
        cell.compare(*(path for each in conversations.values() for path in each.paths))
    except Outcome as outcome:
        if outcome.verdict is not Verdict.SKIP:
            raise
        why = "the engine takes no rendered prompt"
        cell.leaves_gap(f"For {some_of(conversations)}, no reply was judged: {why}.")


def _judge_conversation(cell: Cell, conversation: Reference) -> None:
    truth, paths = conversation.reply_as(Conversation), conversation.paths
    forced = [path.request() for path in paths]
    request = (
        ForceToolChat(forced, truth.earlier, truth.queries, truth.steps, truth.tools)
        if truth.tools
        else ForceChat(forced, truth.earlier, truth.queries, truth.replies, truth.steps)
    )
    chat = cell.ask(request, paths[0].private)
    turns = zip(paths, chat.turns, chat.replies, truth.replies, strict=True)
    for path, turn, reply, true_reply in turns:
        for gap in turn.gaps:
            cell.leaves_gap(gap)
        cell.judge(judge_forced(path, turn), evidence=Evidence.LOGITS)
        if reply != true_reply:
            text = "another text" if path.private else f"{reply!r}, not {true_reply!r}"
            cell.judge(Finding(f"On {path.name}, the right tokens were decoded as {text}."))
