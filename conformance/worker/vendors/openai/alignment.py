"""Tell from text alone which tokens an engine chose.

If the text shows that the engine did not choose the reference's token, we report the best-ranked
token that fits the text. So the oracle sees the smallest error that is possible. If the text shows
nothing about a step, the step is given the reference's token and is listed as `unseen`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ...model.tokenizing import text_after
from ...protocol.decoding import ForcedPath, Observed
from ...protocol.verdicts import Evidence
from ..engines.base import Engine, choices
from .api import Reply

_PART_OF_A_CHARACTER = "\ufffd"
_STEPS_BACK = 4  # one token can cover the text of several of the reference's
_SLACK = 3  # in tokens: an unfinished character that is held back, or a word split differently
_Departure = tuple[int, int]  # a step, and the token chosen there


def _whole(text: str) -> str:
    """Drop invalid bytes, which servers treat in different ways."""
    return text.replace(_PART_OF_A_CHARACTER, "")


@dataclass
class _Choices:
    tokens: list[int] = field(default_factory=list)
    unseen: list[int] = field(default_factory=list)
    ended: bool = False
    complaint: str | None = None
    first_tokens: int = 1

    def add(self, token: int, is_seen: bool) -> None:
        if not is_seen:
            self.unseen.append(len(self.tokens))
        self.tokens.append(token)

    def depart(self, step: int, token: int) -> None:
        self.tokens[step:] = [token]
        self.unseen = [at for at in self.unseen if at < step]


def aligned(
    engine: Engine,
    path: ForcedPath,
    reply: Reply,
    resumed: Callable[[int], Reply | None],
    enough: float = 0.5,
) -> Observed:
    """The choices in a free reply.

    Once a reply has left the reference's path, the rest of its text cannot be judged. So
    `resumed(step)` asks for a new reply from a later step, until the share `enough` is seen.
    """
    tokens, found, text = path.tokens, _Choices(), reply.text
    due = next((at + 1 for at, token in enumerate(tokens) if token in engine.eos_ids), len(tokens))
    _Reading(engine, path, reply, found).read()
    for step in range(due):
        if found.complaint or len(found.tokens) - len(found.unseen) >= enough * due:
            break
        if step >= len(found.tokens) and _can_begin(engine, path, step) and (more := resumed(step)):
            for token in tokens[len(found.tokens) : step]:
                found.add(token, is_seen=False)
            text += f"\n[asked again from step {step + 1}] {more.text}"
            found.ended = False
            found.first_tokens += 1
            _Reading(engine, path, more, found).read()
    return replace(choices(path, found.tokens, Evidence.TEXT), text=text, **vars(found))


def _can_begin(engine: Engine, path: ForcedPath, step: int) -> bool:
    """A new reply must not begin inside a character, or with a token that has no visible text."""
    token = path.tokens[step]
    (before,) = engine.decode_ids([(path.prompt + path.tokens[:step])[-8:]])
    shows = token in engine.eos_ids or bool(_spelt(engine, path, step, token).strip())
    return shows and not before.endswith(_PART_OF_A_CHARACTER)


def _spelt(engine: Engine, path: ForcedPath, step: int, token: int) -> str:
    return text_after(engine.tokenizer, (path.prompt + path.tokens[:step])[-8:], [token])


class _Reading:
    """Reads the tokens of one reply, up to and including the first that is not the reference's."""

    def __init__(self, engine: Engine, path: ForcedPath, reply: Reply, found: _Choices) -> None:
        self._engine, self._path, self._reply, self._found = engine, path, reply, found
        self._tokens: list[int] = path.tokens
        self._start = len(found.tokens)
        # Some servers strip leading space. One whose reply begins with a new line does not.
        self._stripped = " " if _whole(reply.text).lstrip(" ")[:1].isspace() else None
        self._text = _whole(reply.text).lstrip(self._stripped)
        self._agreed = ""

    def read(self) -> None:
        found, text, last = self._found, self._text, len(self._tokens) - 1
        for step, token in enumerate(self._tokens[self._start :], self._start):
            if token in self._engine.eos_ids:
                # Some servers name the budget as the reason when EOS is the last of it.
                if self._is_spent() and (self._reply.stopped or step == last):
                    found.add(token, self._reply.stopped)
                    found.ended = True
                    return
            elif text.startswith(longer := self._with(step, token)) or text == longer.rstrip():
                self._agree(step, longer)
                continue
            if not self._is_spent():
                found.depart(*(self._visible(step) or self._in_a_character(step) or (step, -1)))
            elif self._reply.stopped:
                self._stop(step)
            elif other := self._short(step):
                found.depart(*other)
            else:
                found.complaint = "the reply " + ("is cut short" if text else "is empty")
            return
        if self._is_spent():
            return
        # The last token may be a longer one that begins alike, or an earlier one stood for two.
        more = self._engine.tokenizer.encode(text[len(self._agreed) :], add_special_tokens=False)
        merged = self._cut_otherwise(last, is_longer=True) if len(more) <= _SLACK else None
        if other := self._visible(last) or merged:
            found.depart(*other)
        else:
            found.complaint = "the reply runs past `max_tokens`"

    def _agree(self, step: int, longer: str) -> None:
        is_seen = len(self._agreed) < min(len(longer), len(self._text))
        if is_seen:  # a complete character confirms its earlier bytes too
            whole = self._raw(step, self._tokens[step])
            for at in range(max(self._start, self._since_seen(step)), step):
                if not whole.startswith(self._raw(at, self._tokens[at])):
                    self._found.unseen.remove(at)
        self._found.add(self._tokens[step], is_seen)
        self._agreed = longer

    def _with(self, step: int, token: int) -> str:
        return _whole(self._raw(step, token)).lstrip(self._stripped)

    def _raw(self, step: int, token: int) -> str:
        """The reference's text before the step, and then that token."""
        context = (self._path.prompt + self._tokens[: self._start])[-8:]
        tokens = [*self._tokens[self._start : step], token]
        return text_after(self._engine.tokenizer, context, tokens)

    def _is_spent(self) -> bool:
        return len(self._text) <= len(self._agreed) or self._text.rstrip() == self._agreed

    def _best(self, first: int, last: int, fits: Callable[[int, int], bool]) -> _Departure | None:
        """The best-ranked token that fits at one of these steps, other than the reference's."""
        steps = range(max(self._start, first), last + 1)
        for ranked in self._path.watched[steps.start : steps.stop].T.tolist():
            for step, token in zip(steps, ranked):
                if token != self._tokens[step] and fits(step, token):
                    return step, token
        return None

    def _since_seen(self, step: int) -> int:
        """A departure may have come at any of the unseen steps just before this one."""
        while step - 1 in self._found.unseen:
            step -= 1
        return step

    def _visible(self, step: int) -> _Departure | None:
        def explains_more(at: int, token: int) -> bool:
            text = self._with(at, token)
            if at == len(self._tokens) - 1 and text.rstrip() != self._text.rstrip():
                return False  # nothing may follow the last token
            return len(text) > len(self._agreed) and self._text.startswith(text)

        first = min(step - _STEPS_BACK, self._since_seen(step))
        return self._best(first, step, lambda *at: explains_more(*at) or self._begins_next(*at))

    def _begins_next(self, step: int, token: int) -> bool:
        """Whether the token is a part of the very character that the reply goes on with."""
        character = self._text[len(self._agreed) :][:1]
        if character.isascii() or self._with(step, token) != self._agreed:
            return False
        return token in self._engine.tokenizer.encode(character, add_special_tokens=False)

    def _in_a_character(self, step: int) -> _Departure | None:
        """Find a token that is part of a character, where the reply has U+FFFD."""
        text = self._reply.text.lstrip(self._stripped)
        marks = [at for at, each in enumerate(text) if each == _PART_OF_A_CHARACTER]
        if not any(_whole(text[:at]).lstrip(self._stripped) == self._agreed for at in marks):
            return None

        def is_part(at: int, token: int) -> bool:
            is_broken = self._raw(at, token).endswith(_PART_OF_A_CHARACTER)
            return is_broken and self._with(at, token) == self._agreed

        return self._best(self._since_seen(step), step, is_part)

    def _short(self, step: int) -> _Departure | None:
        """A reply that used its budget up can lack only the last few tokens' text."""
        if other := self._visible(step) or self._in_a_character(step):
            return other
        if len(self._tokens) - step > _SLACK:
            return None

        def is_dropped(at: int, token: int) -> bool:
            has_text = bool(_spelt(self._engine, self._path, at, token))
            return has_text and self._with(at, token).rstrip() == self._text.rstrip()

        dropped = self._best(step, step, is_dropped)
        found = filter(None, (dropped, self._cut_otherwise(step, is_longer=False)))
        return min(found, key=lambda at: list(self._path.watched[at[0]]).index(at[1]), default=None)

    def _cut_otherwise(self, step: int, is_longer: bool) -> _Departure | None:
        """The same text in fewer or more tokens than the reference's."""

        def fits(at: int, token: int) -> bool:
            text, due = self._with(at, token), self._with(at, self._tokens[at])
            has_text = _whole(_spelt(self._engine, self._path, at, token))
            differs = len(text) > len(due) if is_longer else len(text) < len(due)
            return bool(has_text) and differs and self._text.startswith(text)

        return self._best(self._start, step, fits)

    def _stop(self, step: int) -> None:
        """The reply ended early: record its EOS, or an earlier token that left the path."""
        ends = self._engine.eos_ids
        end = self._best(self._since_seen(step), step, lambda _, token: token in ends)
        self._found.depart(*(self._visible(step) or end or (step, -1)))
        self._found.ended = self._found.tokens[-1] in ends
