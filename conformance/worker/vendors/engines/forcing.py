"""Follow a path with an engine that cannot be forced, by putting it back after each departure.

Only a reply's first token comes from prefill, so decoding is judged by asking for whole replies.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Callable

from ...protocol.decoding import Departure, ForcedPath, Observed
from ...protocol.replies import Wanted
from ...protocol.verdicts import Evidence
from .base import Engine, choices, complaining
from .logprobs import choice_in, scores_along
from .replies import Written, wrong_length
from .tops import Top

# All that follows a departure is wasted, so a path that is left this often gets short replies.
_WHOLE_REPLIES, _SHORT_REPLY = 3, 8
_TIE = 1e-4  # two equal logits can have log-probabilities that differ by rounding


@dataclass
class _Walk:
    """What is known of one path so far."""

    path: ForcedPath
    tokens: list[int] = field(default_factory=list)  # the engine's choices, -1 if unknown
    tops: list[Top] = field(default_factory=list)
    firsts: set[int] = field(default_factory=set)  # the steps at which a reply began
    departures: list[Departure] = field(default_factory=list)  # as in `Observed`
    cached: int | None = None
    complaint: str | None = None

    @property
    def left(self) -> int:
        return 0 if self.complaint else len(self.path.tokens) - len(self.tokens)

    def before(self, step: int) -> list[int]:
        return self.path.prompt + self.path.tokens[:step]


@dataclass(frozen=True)
class Forcing:
    """How one engine is kept on a path."""

    engine: Engine
    write: Callable[[list[Wanted]], list[Written]]
    asked: int = 0  # how many scores of a step are asked for; with none, tokens are the evidence
    width: int = 0  # how many of them are judged
    use_cache: bool = False  # for the path's own prompt; a request that resumes it always may
    stops: bool = False
    # The scores of a reply's first step, for a step at which a longer reply showed none.
    first_top: Callable[[Wanted], Top] = lambda wanted: []

    def along(self, paths: list[ForcedPath]) -> list[Observed]:
        """The requests of all paths are sent together."""
        walks = [_Walk(path) for path in paths]
        while going := [walk for walk in walks if walk.left]:
            wanted = list(map(self._rest, going))
            for each in zip(going, wanted, self.write(wanted)):
                self._read(*each)
        return list(map(self._observed, walks))

    def _rest(self, walk: _Walk) -> Wanted:
        steps = walk.left if len(walk.firsts) < _WHOLE_REPLIES else min(walk.left, _SHORT_REPLY)
        return self._wanted(walk, len(walk.tokens), steps)

    def _wanted(self, walk: _Walk, start: int, steps: int) -> Wanted:
        use_cache = self.use_cache or start > 0
        return Wanted(walk.before(start), steps, None, None, self.asked, use_cache, self.stops)

    def _read(self, walk: _Walk, wanted: Wanted, written: Written) -> None:
        start, reply = len(walk.tokens), written.reply
        walk.firsts.add(start)
        walk.cached = walk.cached if start else reply.cached
        walk.complaint = reply.complaint or (
            wrong_length(wanted, written) if written.has_ids else None
        )
        if walk.complaint:
            return
        count = len(reply.tokens) if written.has_ids else max(1, len(written.tops))
        for at in range(min(count, wanted.steps)):
            step, top = start + at, written.tops[at] if at < len(written.tops) else []
            if written.has_ids:
                token = reply.tokens[at]
            else:
                ranked = walk.path.watched[step].tolist()
                token = choice_in(self.engine, walk.before(step), ranked, top)
            walk.tokens.append(token)
            walk.tops.append(top)
            if token != walk.path.tokens[step]:
                if written.has_ids and not _is_by_id(top):
                    walk.departures.append(Departure(step, token))
                break

    def _observed(self, walk: _Walk) -> Observed:
        path, firsts = walk.path, set(walk.firsts)
        if walk.complaint:
            return complaining(path, Evidence.TOKENS, walk.complaint)
        if not self.asked:
            found = choices(path, walk.tokens, Evidence.TOKENS)
        else:
            firsts.update(step for step, top in enumerate(walk.tops) if not top)
            tops = [
                t or self.first_top(self._wanted(walk, at, 1)) for at, t in enumerate(walk.tops)
            ]
            found = scores_along(self.engine, path, tops, self.width, self.asked)
            if not found.complaint and (complaint := _not_greedy(walk)):
                return complaining(path, Evidence.LOGITS, complaint)
            found = replace(found, departures=walk.departures)
        return replace(found, first_tokens=len(firsts), cached=walk.cached)


def _is_by_id(top: Top) -> bool:
    return bool(top) and isinstance(top[0][0], int)


def _not_greedy(walk: _Walk) -> str | None:
    """Right scores would hide a wrong token, as that is only a departure."""
    for step, (token, top) in enumerate(zip(walk.tokens, walk.tops)):
        if token < 0 or not _is_by_id(top):
            continue
        scores = dict(top)
        if scores.get(token, -math.inf) < max(scores.values()) - _TIE:
            return f"the token at step {step + 1} is not the one that the engine scored highest"
    return None


def with_another_ending(prompt: list[int]) -> list[int]:
    """A prompt that shares all but its last few tokens with this one."""
    return prompt[:-3] + prompt[:8]
