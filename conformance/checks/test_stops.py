"""The `stops` check."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import pytest

from conformance.catalogue import Cost
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.contract.asking import (
    REFERENCE,
    STEPS,
    Asker,
    Script,
    reference_request,
)
from conformance.execution.cell.contract.own_requests import OwnRequests
from conformance.oracle.contract.exchanges import all_of, unanswered, unsupported_in
from conformance.oracle.contract.foresight import UNFORESEEN, Foreseen
from conformance.oracle.contract.stops import (
    BUDGETS_OF_TOKENS,
    STOP_STRINGS,
    ends_in_a_start_of,
    judge_budget,
    judge_ending,
    judge_stop_strings,
)
from conformance.oracle.contract.streams import judge_stream
from conformance.oracle.trace import Finding, Judged
from conformance.results.wording.phrases import counted, some_of
from conformance.worker.protocol.exchanges import CHAT, COMPLETIONS, ApiRequest, Exchange
from conformance.worker.protocol.plain_replies import REPLACEMENT

BUDGETS = (1, 5)
AFTER_THE_END = 4  # a budget in which a reply that runs on shows
NEVER = "§¶"  # it makes a stop string that a reply begins and does not finish
IN_CHINESE = "a stop string inside Chinese text"
ENDS_AT_ONCE = Foreseen(ends=True, certain=1)
_MARKUP = re.compile(r"\A\s*\Z|[<>\[\]]|think")  # a parser hides what stands around a thought
StopStrings = dict[str, list[str]]  # values of `stop`, by what each one tries
BARE_STRING, CUT_STREAM = "a `stop` that is no list", "a stream that is cut while it holds text"


class Trial(NamedTuple):
    """A request with stop strings, and the answer that it got without them."""

    request: ApiRequest
    plain: Exchange
    known: Foreseen


@pytest.mark.conformance_check(
    "stops",
    order=72,
    reference=REFERENCE,
    request=reference_request,
    cost=lambda lengths: Cost(tokens=600, passes=5 * STEPS),
    engines_only=True,
)
def test_stops(conformance_cell: Cell) -> None:
    """A reply ends at each end token, at a stop string and at its budget, and says so."""
    stops = Stops(Asker(conformance_cell))
    for script, path in zip(stops.asker.scripts, stops.asker.paths, strict=True):
        stops.try_reference(script, path.tokens)
    stops.try_turns_as_ids()
    for script in stops.asker.steered:
        stops.try_steered(script)
    for script in stops.asker.spelling_rare_characters:
        stops.try_chinese(script)
    of_own_requests = stops.try_own_requests()
    stops.try_common_faults()
    stops.conclude(of_own_requests)


class Stops:
    """The trials of one cell, and what they have reached."""

    def __init__(self, asker: Asker) -> None:
        self.asker, self.cell = asker, asker.cell
        self._has_streams = self.cell.plan.target.declaration.is_remote
        self._tried: set[tuple[str, str]] = set()  # each kind of trial on each route
        self._ended: set[int] = set()  # the end tokens that were reached
        self._stop_strings: Counter[str] = Counter()  # that were judged, by route
        self._budgets: Counter[str] = Counter()
        self._put_off: dict[str, list[Trial]] = defaultdict(list)  # by the fault that they seek

    def try_reference(self, script: Script, tokens: list[int]) -> None:
        """Each kind of trial takes the first of the reference's replies that suits it."""
        (plain,) = self.asker.send(script.request)
        if not self._judge_ending(plain, script.foreseen, tokens):
            return
        known, route = script.foreseen.shown_by(plain), plain.request.route
        if len(known.pieces) > max(BUDGETS) and self._is_new("budget", route):
            self._try_budgets(plain, known)
        found = stop_strings_in(known) | unfinished_stop_string(plain)
        wanted = {kind: stop for kind, stop in found.items() if self._is_new(kind, route)}
        self._try_stop_strings(plain, known, wanted)

    def try_turns_as_ids(self) -> None:
        for (request, foreseen), path in self.asker.chats_as_ids:
            if foreseen.is_certain_to_end:
                (plain,) = self.asker.send(request)
                if not plain.is_refused:
                    self._judge_ending(plain, foreseen, path.tokens)

    def try_steered(self, script: Script) -> None:
        """A bias leaves no near-tie, and reaches the end tokens that the model seldom writes."""
        (plain,) = self.asker.send(script.request)
        known = script.foreseen.shown_by(plain)
        self.asker.judge(unanswered(plain, "logit_bias") or judge_ending(plain, known), plain)
        if len(known.pieces) <= max(BUDGETS):  # the bias is ignored, or the text is a thought
            return
        self._try_budgets(plain, known)
        self._try_stop_strings(plain, known, stop_strings_in(known))
        if self._stop_strings.total():
            self._try_bare_string(plain, known, known.text(2)[1:])
        if plain.request.route == CHAT:
            self._try_newer_budget(plain, known)
        (unbiased,) = (r for r in self.asker.on_each_route if r.route == plain.request.route)
        for end in self.asker.truth.end_tokens:
            name = f"the end token {end.id} ({end.text})"
            request = self.asker.biased(unbiased, name, end.id, AFTER_THE_END)
            (answer,) = self.asker.send(request)
            self._judge_ending(answer, ENDS_AT_ONCE, [end.id])

    def try_chinese(self, script: Script) -> None:
        """For a route on which the model has written no Chinese of its own accord."""
        if self._stop_strings.total() and self._is_new(IN_CHINESE, script.request.route):
            (plain,) = self.asker.send(script.request)
            if stop := stop_strings_in(script.foreseen.shown_by(plain)).get(IN_CHINESE):
                self._try_stop_strings(plain, UNFORESEEN, {IN_CHINESE: stop})

    def try_own_requests(self) -> str:
        own = OwnRequests(self.cell, "stop", "max_tokens", "max_completion_tokens")
        for request, plain in own.answered(self.asker, "stop"):
            is_judged = self.asker.judge(judge_ending(plain), plain)
            stops = [s for s in request.stop_strings if not (plain.thoughts and _MARKUP.search(s))]
            if stops != request.stop_strings:
                own.leaves_gap(
                    request, "a stop string that could be in a thought's tags was left out"
                )
            if is_judged and stops:
                before = self._stop_strings.total()
                self._try_stop_strings(plain, UNFORESEEN, {"its stop strings": stops})
                is_judged = self._stop_strings.total() > before
                if isinstance(stop := request.body["stop"], str) and stop in plain.content:
                    self._try_bare_string(plain, UNFORESEEN, stop)
            why = "the reply has a call or a stop string in a thought, or an answer was unusable"
            own.count(request, is_judged, why)
        return own.conclude()

    def try_common_faults(self) -> None:
        """Real servers have these. So they come last, and hide no other fault, nor each other."""
        faults = []
        for trials in self._put_off.values():
            for trial in trials:
                if (finding := self._finding(trial)).problem:
                    faults.append(finding)
                    break
                self._stop_strings[trial.request.route] += self.asker.judge(finding)
        if faults:
            self.asker.judge(all_of(*faults))

    def conclude(self, of_own_requests: str) -> None:
        ends = self.asker.truth.end_tokens
        if missed := [f"{end.id} ({end.text})" for end in ends if end.id not in self._ended]:
            self.cell.leaves_gap(
                f"No reply reached the end token {some_of(missed)}: the model did not write it, "
                "and `logit_bias` did not bring it about."
            )
        refused = {each.what for each in unsupported_in(self.cell.state.findings)}
        routes = [each.route for each in self.asker.on_each_route]
        for counts, what in (
            (self._stop_strings, STOP_STRINGS),
            (self._budgets, BUDGETS_OF_TOKENS),
        ):
            untried = " or ".join(route for route in routes if not counts[route])
            if untried and what not in refused:
                self.cell.leaves_gap(f"On {untried}, no reply with {what} could be judged.")
        reached = len(self._ended) + self._stop_strings.total() + self._budgets.total()
        if not reached and any(each.judged for each in self.cell.state.findings):
            why = "no reply was seen to end at an end token, a stop string or a smaller budget"
            self.cell.judge(Finding(judged=Judged("the check", 0, 3, "ending", why)))
        summary = (
            f"Replies end where they must at {counted(len(self._ended), 'end token')}, "
            f"{counted(self._stop_strings.total(), 'stop string')} and "
            f"{counted(self._budgets.total(), 'budget')} ({counted(self.asker.sent, 'request')})."
            f"{of_own_requests}"
        )
        self.cell.passed(summary)

    def _is_new(self, kind: str, route: str) -> bool:
        is_new = (kind, route) not in self._tried
        self._tried.add((kind, route))
        return is_new

    def _judge_ending(self, plain: Exchange, foreseen: Foreseen, tokens: list[int]) -> bool:
        if not self.asker.judge(judge_ending(plain, foreseen), plain):
            return False
        if foreseen.shown_by(plain).is_certain_to_end:
            self._ended.add(tokens[len(foreseen.pieces)])
        if plain.completion_tokens is None:
            self.cell.leaves_gap("The server does not count a reply's tokens in `usage`.")
        return True

    def _try_budgets(self, plain: Exchange, known: Foreseen) -> None:
        judge = partial(judge_budget, foreseen=known)
        for cut in self.asker.send(*(plain.request.having(max_tokens=n) for n in BUDGETS)):
            self._budgets[cut.request.route] += self.asker.compare(judge, plain, cut)

    def _try_newer_budget(self, plain: Exchange, known: Foreseen) -> None:
        """Today's clients send this field. The stop string ends a reply that ignores it."""
        request = plain.request.without("max_tokens").having(max_completion_tokens=max(BUDGETS))
        if self._stop_strings.total():
            request = request.having(stop=[known.text()])
        (cut,) = self.asker.send(request)
        finding = unanswered(cut, "max_completion_tokens") or judge_budget(plain, cut, known)
        self._budgets[CHAT] += self.asker.judge(finding, cut)

    def _try_bare_string(self, plain: Exchange, known: Foreseen, stop: str) -> None:
        name = f"{plain.request.name}, sent to {plain.request.route} with {BARE_STRING}"
        self._try(Trial(replace(plain.request, name=name).having(stop=stop), plain, known))

    def _try_stop_strings(self, plain: Exchange, known: Foreseen, stops: StopStrings) -> None:
        for base in self._whole_and_streamed(plain) if stops else ():
            mode = "streamed " * base.request.is_streamed
            for kind, stop in stops.items():
                named = replace(base.request, name=f"{base.request.name}, {mode}with {kind}")
                self._try(Trial(named.having(stop=stop), base, known))

    def _try(self, trial: Trial) -> None:
        request, plain, _ = trial
        is_cut = request.is_streamed and plain.finish_reason == "length"
        if request.route == COMPLETIONS and isinstance(request.body["stop"], str):
            self._put_off[BARE_STRING].append(trial)
        elif is_cut and ends_in_a_start_of(request.stop_strings, plain.content):
            self._put_off[CUT_STREAM].append(trial)
        else:
            self._stop_strings[request.route] += self.asker.judge(self._finding(trial))

    def _finding(self, trial: Trial) -> Finding:
        (stopped,) = self.asker.send(trial.request)
        if isinstance(trial.request.body["stop"], str) and stopped.is_refused:
            return unanswered(stopped, BARE_STRING) or Finding()
        judge = partial(judge_stop_strings, foreseen=trial.known)
        return self.asker.settled(judge, trial.plain, stopped)

    def _whole_and_streamed(self, plain: Exchange) -> Iterator[Exchange]:
        """A stream that is wrong even with no stop string is for `stream` to report."""
        yield plain
        if not self._has_streams:
            return
        (streamed,) = self.asker.send(plain.request.streamed())
        finding = judge_stream(plain, streamed)
        if finding.problem:
            self.cell.leaves_gap("A stream is not its whole reply, so its stops were not judged.")
        elif self.asker.judge(finding, streamed):
            yield streamed


def stop_strings_in(known: Foreseen) -> StopStrings:
    """A value of `stop` for each kind of place in the text, where its last string first occurs.

    Its first string is one that the reply begins and does not finish.
    """
    text, pieces = known.text(), [piece for piece in known.pieces if piece]
    ends = list(accumulate(map(len, pieces)))
    places = {
        "a stop string inside a token": [
            (end - len(piece) + 1, end - (len(piece) > 2))
            for piece, end in zip(pieces, ends, strict=True)
        ],
        "a stop string across two tokens": [
            (end - 1, end + min(2, len(piece)))
            for end, piece in zip(ends, pieces[1:], strict=False)
        ],
        IN_CHINESE: [
            (found.start(), found.start() + 2)
            for found in re.finditer("(?=[\u4e00-\u9fff]{2})", text)
        ],
    }
    found: StopStrings = {}
    for kind, spans in places.items():
        usable = [
            stop
            for start, end in spans
            if (stop := text[start:end]).strip() and REPLACEMENT not in stop
            if 0 < text.index(stop) == start
        ]
        if usable:
            found[kind] = [text[:2] + NEVER, usable[:3][-1]]
    return found


def unfinished_stop_string(plain: Exchange) -> StopStrings:
    """A stream holds back the start of a stop string, and must let go of it at the end."""
    ending = plain.content[-2:]
    if not ending.strip() or REPLACEMENT in ending:
        return {}
    where = "budget" if plain.finish_reason == "length" else "turn"
    return {f"a stop string that is unfinished when the {where} ends": [ending + NEVER]}
