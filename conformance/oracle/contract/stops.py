"""Judge where a reply ends: at the end of a turn, at a stop string, or at its budget."""

import json
from functools import partial

from conformance.oracle.contract.exchanges import breach, kept, quoted, unanswered
from conformance.oracle.contract.foresight import UNFORESEEN, Doubt, Foreseen
from conformance.oracle.trace import Finding
from conformance.worker.protocol.exchanges import CHAT, Exchange
from conformance.worker.protocol.plain_replies import REPLACEMENT
from conformance.worker.protocol.verdicts import Cause

# Speculation hands over several tokens at once, and those after a stop string are counted too.
MOST_TOKENS_AFTER_A_STOP = 8
STOP_STRINGS, BUDGETS_OF_TOKENS = "stop strings", "budgets of tokens"  # if they are refused
_FINISH_REASONS = ("stop", "length", "tool_calls")


def judge_ending(plain: Exchange, foreseen: Foreseen = UNFORESEEN) -> Finding:
    """A reply with no stop string ends with the model's turn, or else at its budget."""
    if found := unanswered(plain, f"the route {plain.request.route}") or _wrong_counts(plain):
        return found
    known, budget = foreseen.shown_by(plain), plain.request.budget
    steps = len(known.pieces)
    if known.is_certain_to_end and (budget is None or steps < budget):
        # Some servers count the end token, and some do not.
        due = _Due(known.text(), "stop", range(steps, steps + 2))
        if part := due.missed_by(plain):
            is_run_on = (plain.completion_tokens or 0) > steps + 1 or plain.content != due.text
            what = "the reply runs on past the end of the turn"
            return due.breach(plain, what if is_run_on else f"at the end of the turn, {part}")
    elif budget and known.certain >= budget:
        due = _Due(known.text(budget), "length", range(budget, budget + 1))
        if part := due.missed_by(plain):
            return due.breach(plain, f"at the end of the budget, {part}")
    return kept(plain.request)


def judge_budget(plain: Exchange, cut: Exchange, foreseen: Foreseen = UNFORESEEN) -> Finding:
    """`cut` answers the request of `plain` with a smaller budget."""
    if found := unanswered(plain, f"the route {plain.request.route}"):
        return found
    if found := unanswered(cut, BUDGETS_OF_TOKENS) or _wrong_counts(cut):
        return found
    known, budget = foreseen.shown_by(plain), cut.request.budget
    if budget is None or max(plain.completion_tokens or 0, len(known.pieces)) <= budget:
        return Finding()
    is_certain = known.certain >= budget
    text = known.text(budget) if is_certain else cut.content.rstrip(REPLACEMENT)
    if not plain.content.lstrip().startswith(text.strip()):
        expected = f"a start of {quoted(plain.content)}, as with a larger budget"
        what = f"with a budget of {budget}, the reply is not the start of the longer one"
        return Doubt.unless(False, _broken(cut, what, expected, _ending(cut)))
    due = _Due(text, "length", range(budget, budget + 1))
    if part := due.missed_by(cut):
        return Doubt.unless(is_certain, due.breach(cut, f"with a budget of {budget}, {part}"))
    return kept(cut.request)


def judge_stop_strings(
    plain: Exchange, stopped: Exchange, foreseen: Foreseen = UNFORESEEN
) -> Finding:
    """`plain` answers the request of `stopped` without its `stop`."""
    if found := unanswered(plain, f"the route {plain.request.route}"):
        return found
    if found := unanswered(stopped, STOP_STRINGS) or _wrong_counts(stopped):
        return found
    stops, known = stopped.request.stop_strings, foreseen.shown_by(plain)
    if any(stop in plain.thoughts for stop in stops) or plain.tool_calls:
        return Finding()  # servers differ on whether a stop string holds there
    if ends := {s: plain.content.index(s) + len(s) for s in stops if s in plain.content}:
        stop = min(ends, key=ends.__getitem__)
        steps = known.steps_to(ends[stop])
        is_certain = steps is not None and steps <= known.certain
        least, most = 1, plain.completion_tokens or plain.request.budget or len(plain.content)
        if steps is not None and is_certain:
            least, most = steps, steps + MOST_TOKENS_AFTER_A_STOP
        # Of overlapping stop strings, the one that begins first may be taken too.
        cuts = [plain.content[: ends[each] - len(each)] for each in (stop, *ends)]
        cuts = [cut for cut in cuts if not any(each in cut for each in stops)]
        text = next((cut for cut in cuts if cut == stopped.content), cuts[0])
        due, where = _Due(text, "stop", range(least, most + 1)), "at a stop string"
    else:
        count, is_certain = plain.completion_tokens, False
        counts = range(count, count + 1) if count is not None else None
        due = _Due(plain.content, plain.finish_reason, counts)
        where = "although no stop string occurs"
        is_short = stopped.content != due.text and due.text.startswith(stopped.content)
        if stopped.request.is_streamed and is_short and ends_in_a_start_of(stops, due.text):
            what = "the stream loses the text that it held back as the start of a stop string"
            return Doubt.unless(False, due.breach(stopped, what))
    if any(stop in stopped.content for stop in stops):
        return due.breach(stopped, "the reply holds a stop string")
    if part := due.missed_by(stopped):
        return Doubt.unless(is_certain, due.breach(stopped, f"{where}, {part}"))
    return kept(stopped.request)


def ends_in_a_start_of(stops: list[str], text: str) -> bool:
    """Whether none of them occurs, and a stream must still hold back the end of the text."""
    starts = tuple(stop[:length] for stop in stops for length in range(1, len(stop)))
    return text.rstrip(REPLACEMENT).endswith(starts) and not any(stop in text for stop in stops)


class _Due:
    """How a reply must end."""

    def __init__(self, text: str, finish_reason: str | None, counts: range | None) -> None:
        self.text, self.finish_reason, self.counts = text, finish_reason, counts

    def missed_by(self, exchange: Exchange) -> str | None:
        count = exchange.completion_tokens
        due, text = _comparable(self.text, exchange), _comparable(exchange.content, exchange)
        if due != text:
            return "the text is wrong"
        if exchange.finish_reason != self.finish_reason:
            return "`finish_reason` is wrong"
        if count is not None and self.counts is not None and count not in self.counts:
            return "`usage` has the wrong count of tokens"
        return None

    def breach(self, exchange: Exchange, what: str) -> Finding:
        counts = self.counts and " to ".join(map(str, sorted({self.counts[0], self.counts[-1]})))
        expected = _described(quoted(self.text, exchange.content), self.finish_reason, counts)
        return _broken(exchange, what, expected, _ending(exchange, self.text))


def _comparable(text: str, exchange: Exchange) -> str:
    """A chat's parser may trim the text, and a budget may cut it inside a character."""
    text = text.rstrip(REPLACEMENT)
    return text.strip() if exchange.request.route == CHAT else text


def _wrong_counts(exchange: Exchange) -> Finding | None:
    """What is wrong whichever tokens the model chose."""
    budget, count, usage = exchange.request.budget, exchange.completion_tokens, exchange.usage
    broken = partial(_broken, exchange, came=_ending(exchange))
    if exchange.finish_reason not in _FINISH_REASONS:
        return broken("`finish_reason` is missing or unknown", 'finish_reason "stop" or "length"')
    if exchange.request.body.get("n", 1) != 1 or usage is None or count is None:
        return None
    if budget and count > budget:
        return broken(f"the reply runs past its budget of {budget}", f"at most {budget} tokens")
    prompt, total = usage.prompt_tokens, usage.total_tokens
    if prompt is not None and total is not None and total != prompt + count:
        what, came = "the total of `usage` is not the sum of its parts", json.dumps(vars(usage))
        return _broken(exchange, what, "prompt_tokens + completion_tokens", came)
    return None


def _broken(exchange: Exchange, what: str, expected: str, came: str) -> Finding:
    return breach(exchange.request, what, Cause.STOP_IGNORED, expected, came)


def _ending(exchange: Exchange, due: str = "") -> str:
    text = quoted(exchange.content, due)
    return _described(text, exchange.finish_reason, exchange.completion_tokens)


def _described(text: str, finish_reason: str | None, count: object) -> str:
    counted = "" if count is None else f", completion_tokens {count}"
    return f"{text}, finish_reason {json.dumps(finish_reason)}{counted}"
