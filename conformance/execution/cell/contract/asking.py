"""Send a cell's engine whole requests, and hand its answers to the judges of the chat contract."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from conformance import shipped
from conformance.execution.cell.cell import Cell
from conformance.oracle.contract.foresight import Doubt, Foreseen, foreseen_from
from conformance.oracle.contract.schemas import bound_to
from conformance.oracle.trace import Expected, Finding
from conformance.worker.protocol.exchanges import CHAT, COMPLETIONS, ApiRequest, Exchange, Send
from conformance.worker.protocol.plain_replies import PlainReplies, TruePlainReplies
from conformance.worker.protocol.verdicts import Evidence

REFERENCE = "stops"  # the kind that `stops`, `stream` and `schema` share
STEPS, STEERED_STEPS = 32, 16
_BIAS = 100  # the most that the API allows
_MORE_TRIES = 4  # a coin decides five pairs of answers alike once in 512 times
_UNREPEATABLE = (
    "Some answers differed after a near-tie, and changed when asked again, so they were not judged."
)
_INVALID_TEXT = (
    "The model writes bytes that are not UTF-8, and the server answers 500 to some of its replies. "
    "Those were not judged."
)
Comparison = Callable[[Exchange, Exchange], Finding]


class Script(NamedTuple):
    """A request with no stop string, and what is known of its reply."""

    request: ApiRequest
    foreseen: Foreseen


def asking(name: str, question: str, budget: int) -> ApiRequest:
    messages = [{"role": "user", "content": question}]
    return ApiRequest(name, CHAT, {"messages": messages, "max_tokens": budget})


def reference_request(lengths: list[int]) -> TruePlainReplies:
    inputs = shipped.fixture("contract")
    requests = [asking(name, question, STEPS) for name, question in inputs["questions"].items()]
    for name, text in inputs["prompts"].items():
        requests.append(ApiRequest(name, COMPLETIONS, {"prompt": text, "max_tokens": STEPS}))
    return TruePlainReplies(requests, STEPS, inputs["rare_characters"])


class Asker:
    """One check's requests to a cell."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        reference = cell.reference(REFERENCE)
        self.paths, self.truth = reference.paths, reference.reply_as(PlainReplies)
        self.scripts = [
            Script(reply.request, foreseen_from(path, reply))
            for path, reply in zip(self.paths, self.truth.replies, strict=True)
        ]
        self.sent = 0

    @property
    def on_each_route(self) -> list[ApiRequest]:
        """A request for each route that the model can take."""
        return list({each.request.route: each.request for each in self.scripts[::-1]}.values())

    def biased(self, request: ApiRequest, name: str, token: int, budget: int) -> ApiRequest:
        named = replace(request, name=f"{request.name} with a bias towards {name}")
        return self.without_thoughts(named).having(
            logit_bias={str(token): _BIAS}, max_tokens=budget
        )

    def without_thoughts(self, request: ApiRequest) -> ApiRequest:
        """Thoughts would use up a small budget, and a parser would take them out of the text."""
        if request.route == CHAT and self.truth.may_think:
            return request.having(chat_template_kwargs={"enable_thinking": False})
        return request

    @property
    def chats_as_ids(self) -> list[tuple[Script, Expected]]:
        """No parser of thoughts stands before these replies. Not every server takes ids."""
        found = []
        for (chat, foreseen), path in zip(self.scripts, self.paths, strict=True):
            if chat.route == CHAT:
                body = {"prompt": path.prompt, "max_tokens": STEPS}
                request = ApiRequest(f"{chat.name} as ids", COMPLETIONS, body)
                found.append((Script(request, foreseen), path))
        return found

    @property
    def steered(self) -> list[Script]:
        """Requests whose reply is one word again and again, whatever the weights and the dtype."""
        if not (word := self.truth.word):
            return []
        foreseen = Foreseen((word.text,) * STEERED_STEPS, certain=STEERED_STEPS)
        return [
            Script(self.biased(each, "one word", word.id, STEERED_STEPS), foreseen)
            for each in self.on_each_route
        ]

    @property
    def spelling_rare_characters(self) -> list[Script]:
        """A grammar makes any model write them, if the server takes one on that route."""
        text = f"a{shipped.fixture('contract')['rare_characters']}z"
        reply = json.dumps(text, ensure_ascii=False)
        scripts = []
        for each in self.on_each_route:
            named = replace(each, name=f"{each.name} bound to rare characters")
            request = bound_to(self.without_thoughts(named), {"const": text})
            foreseen = Foreseen((reply,), certain=1)
            scripts.append(Script(request.having(max_tokens=2 * len(reply.encode())), foreseen))
        return scripts

    def send(self, *requests: ApiRequest, together: bool = False) -> list[Exchange]:
        self.sent += len(requests)
        return self.cell.ask(Send(list(requests), together), any(r.private for r in requests))

    def judge(self, finding: Finding, *answers: Exchange) -> bool:
        """Ends the check if the finding has a problem. True if the answers were judged."""
        finding = self._unless_excused(finding, *answers)
        self.cell.judge(finding, evidence=Evidence.TEXT)
        return finding.judged is not None

    def compare(self, judge: Comparison, plain: Exchange, varied: Exchange) -> bool:
        return self.judge(self.settled(judge, plain, varied))

    def settled(self, judge: Comparison, plain: Exchange, varied: Exchange) -> Finding:
        """On two answers. Where a near-tie may have parted them, both are asked for again.

        The order alternates, so that neither a prefix cache nor a second replica favours one.
        """
        finding = judge(plain, varied)
        for attempt in range(_MORE_TRIES if isinstance(finding, Doubt) else 0):
            order = 1 if attempt % 2 else -1
            again = self.send(*[plain.request, varied.request][::order])[::order]
            if list(map(_gist, again)) != [_gist(plain), _gist(varied)]:
                if isinstance(anew := judge(*again), Doubt):
                    self.cell.leaves_gap(_UNREPEATABLE)
                    return Finding()
                return self._unless_excused(anew, *again)
        return self._unless_excused(finding, plain, varied)

    def _unless_excused(self, finding: Finding, *answers: Exchange) -> Finding:
        if any(map(self._is_excused, answers)):
            self.cell.leaves_gap(_INVALID_TEXT)
            return Finding()
        return finding

    def _is_excused(self, exchange: Exchange) -> bool:
        """The API does not say what becomes of such bytes. A steered reply has none."""
        is_free = "logit_bias" not in exchange.request.body
        return exchange.status == 500 and is_free and self.truth.writes_invalid_text


def _gist(exchange: Exchange) -> object:
    """All but the ids of its calls, which are random."""
    calls = [(call.name, call.arguments) for call in exchange.tool_calls]
    return replace(exchange, tool_calls=[], deltas=[]), calls
