"""Have an engine write freely after the shipped prompts, and get the truth along its replies."""

import math
from collections.abc import Sequence
from dataclasses import replace

from conformance import shipped
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.given_replies import GivenReply, paths_along
from conformance.oracle.free_paths import FreePath, why_too_short
from conformance.oracle.rollout import why_scores_lack
from conformance.oracle.trace import Finding
from conformance.results.case import Stage
from conformance.results.outcome import Outcome
from conformance.worker.protocol.prompts import EncodePrompts
from conformance.worker.protocol.replies import FreeReplies, FreeReply, Wanted
from conformance.worker.protocol.verdicts import Cause

_LONGEST_PROMPT = 64  # tokens; a small vocabulary makes many of a short text
_SCORES, _FEWEST_SCORES = 20, 10  # of a step; vLLM gives no more than 20


class Writer:
    """Collects an engine's replies, so that the reference can score them all at once."""

    def __init__(self, cell: Cell) -> None:
        if (can := cell.load().replies) is None:
            cell.does_not_apply("the engine does not return the ids of the tokens that it writes")
        cell.require_good_weights()
        texts = shipped.fixture("prompts")["replies"]
        request = EncodePrompts(cell.checkpoint().files, {**texts["plain"], **texts["repetitive"]})
        encoded = cell.loaded.ask(request, Stage.TOKENIZE)
        self.can = can
        self.scores = _SCORES if can.most_scores >= _FEWEST_SCORES else 0  # to ask for
        self.context = min(filter(None, (encoded.context, can.context)), default=None)
        longest = min(_LONGEST_PROMPT, (self.context or 4 * _LONGEST_PROMPT) // 4)
        self.plain = {name: encoded.ids[name][:longest] for name in texts["plain"]}
        self.repetitive = {name: encoded.ids[name][:longest] for name in texts["repetitive"]}
        self._cell = cell
        self._vocabulary = encoded.vocabulary or math.inf
        self._written: list[tuple[str, Wanted, FreeReply]] = []
        self._due = 0  # the tokens that were asked for

    def write(self, named: Sequence[tuple[str, Wanted]]) -> list[FreeReply]:
        """Send the requests together. Each reply is cut to the steps that fit the context."""
        fitting = [self._fitting(wanted) for _, wanted in named]
        replies = self._ask(fitting)
        for (name, _), wanted, reply in zip(named, fitting, replies, strict=True):
            if reply.complaint:
                self._cell.judge(Finding(f"On {name}, {reply.complaint}.", cause=reply.cause))
            if strange := [token for token in reply.tokens if not 0 <= token < self._vocabulary]:
                problem = f"On {name}, the engine returned token {strange[0]}, which is no token."
                self._cell.judge(Finding(problem, cause=Cause.BAD_REPLY))
            self._due += wanted.steps
            if reply.tokens:
                self._written.append((name, wanted, reply))
        return replies

    def scored(self) -> list[FreePath]:
        """All replies so far that hold a token, with the truth and the control along each."""
        given = [GivenReply(name, each.prompt, reply.tokens) for name, each, reply in self._written]
        paths = paths_along(self._cell, given) if given else []
        if gap := why_scores_lack([reply for _, _, reply in self._written]):
            self._cell.leaves_gap(gap)
        if gap := why_too_short(sum(len(each.tokens) for each in given), self._due):
            self._cell.leaves_gap(gap)
        return [
            FreePath(wanted, reply, path)
            for (_, wanted, reply), path in zip(self._written, paths, strict=True)
        ]

    def _ask(self, wanted: list[Wanted]) -> list[FreeReply]:
        """If the server fails at more than its context may hold, it gets fewer at a time."""
        lengths = sorted((len(each.prompt) + each.steps + 1 for each in wanted), reverse=True)
        try:
            return self._cell.ask(FreeReplies(wanted))
        except Outcome as outcome:
            room, needed = self.can.context, sum(lengths[: self.can.sharing])
            if outcome.cause != Cause.SERVER_ERROR or room is None or needed <= room:
                raise
            size = max(1, room // lengths[0])
        self._cell.leaves_gap(
            f"The server failed with {self.can.sharing} requests at once, which may not fit "
            f"together in its context of {self.can.context:,} tokens. It was asked again with "
            "fewer. To have it judged under full load, start it with a larger context."
        )
        groups = (wanted[at : at + size] for at in range(0, len(wanted), size))
        return [reply for group in groups for reply in self._cell.ask(FreeReplies(group))]

    def _fitting(self, wanted: Wanted) -> Wanted:
        # Engines differ by a token in what they take a full context to be.
        room = self.context - len(wanted.prompt) - 1 if self.context else wanted.steps
        return replace(wanted, steps=min(wanted.steps, room))
