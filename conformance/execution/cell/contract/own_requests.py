"""The whole requests in a lab's prompts files, as each check of the chat contract takes them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from conformance.execution.cell.cell import Cell
from conformance.execution.cell.contract.asking import Asker
from conformance.oracle.contract.exchanges import unanswered
from conformance.results.wording.phrases import counted, some_of
from conformance.worker.protocol.exchanges import CHAT, COMPLETIONS, ApiRequest, Exchange
from conformance.worker.protocol.templates import Render

MOST_TOKENS = 256  # of a reply, whatever budget the log has
TEMPLATE_REFUSES = "the model has no chat template that takes the request"
_RENDERED = ("messages", "tools", "tool_choice", "chat_template_kwargs")


def as_rendered(request: ApiRequest) -> ApiRequest:
    """With only the keys that make the prompt."""
    return request.without(*(key for key in request.body if key not in _RENDERED))


class OwnRequests:
    """Those that have one of the keys, and what one check could not judge of them."""

    def __init__(self, cell: Cell, *keys: str) -> None:
        self._cell = cell
        logged = (prompt.request for prompt in cell.plan.prompts)
        self.requests = [each for each in logged if each and set(keys) & set(each.body)]
        self._gaps: dict[str, list[str]] = defaultdict(list)  # the requests that have each
        self._judged = 0

    def leaves_gap(self, request: ApiRequest, what: str) -> None:
        self._gaps[what].append(request.name)

    def count(self, request: ApiRequest, is_judged: bool, why_not: str) -> None:
        self._judged += is_judged
        if not is_judged:
            self.leaves_gap(request, f"nothing was judged: {why_not}")

    def answered(self, asker: Asker, *without: str) -> Iterator[tuple[ApiRequest, Exchange]]:
        """Each request that gets a reply, with the whole reply to it without those keys."""
        for request in self.requests:
            if not (sent := self._bounded(request.without(*without))):
                self.count(request, False, TEMPLATE_REFUSES)
                continue
            (answer,) = asker.send(sent)
            if answer.is_refused:
                said = "" if request.private else f" ({answer.error})"
                self.count(request, False, f"it was refused with status {answer.status}{said}")
                continue
            if failure := unanswered(answer, request.name):
                self.count(request, asker.judge(failure, answer), "the server gave no reply")
                continue
            if answer.finish_reason == "length" and sent.budget != request.budget:
                self.leaves_gap(request, f"the suite cut the reply at {MOST_TOKENS} tokens")
            yield request, answer

    def conclude(self) -> str:
        """State the gaps. Returns a sentence to add to the summary of a pass, if there is any."""
        for what, names in self._gaps.items():
            self._cell.leaves_gap(f"For {some_of(names)}, {what}.")
        judged = f" Also judged: {self._judged} of your {counted(len(self.requests), 'request')}."
        return judged if self.requests else ""

    def _bounded(self, request: ApiRequest) -> ApiRequest | None:
        """None if the chat template refuses it, as a server then may in any way."""
        if not request.budget or request.budget > MOST_TOKENS:
            request = request.without("max_completion_tokens").having(max_tokens=MOST_TOKENS)
        if request.route != CHAT:
            return request.whole()
        if not (prompts := self._cell.ask(Render(request.body), request.private).prompts):
            return None
        if not self._cell.plan.target.declaration.is_remote:  # such an engine is given token ids
            bare = replace(request.without(*_RENDERED), route=COMPLETIONS)
            request = bare.having(prompt=prompts[0].ids)
        return request.whole()
