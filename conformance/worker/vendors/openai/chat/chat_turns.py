"""Read the turns of a conversation from a server's chat route."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable

from ....checks.templates import takes_a_date
from ....model.tokenizing import reads_the_clock, text_after
from ....protocol.decoding import ForcedPath, Observed
from ....protocol.records import Messages
from ....protocol.replies import EngineKind
from ...engines.base import Engine
from ...engines.http import RequestRejected
from ..api import Api, Reply, prompt_mismatch
from . import thoughts

_NO_CHAT_ROUTE = "The server has no chat route, so each turn was judged as a plain completion."
_DATED = "The chat template holds today's date, so each turn was judged as a plain completion."
_PARSED = "What the server's reasoning parser drops, and where it ends a thought, were not judged."
_HIDDEN = "The chat route hides the model's thoughts, so the turn was judged as a plain completion."


@dataclass(frozen=True)
class ChatTurns:
    """The three functions are the server's ways of judging plain completions."""

    engine: Engine
    api: Api
    force: Callable[[ForcedPath], Observed]
    read: Callable[[ForcedPath, Reply], Observed]
    resume: Callable[[ForcedPath, int], Reply | None]

    def turn(self, path: ForcedPath, messages: Messages) -> Observed:
        try:
            reply = self.api.chat(messages, len(path.tokens))
        except RequestRejected as rejected:
            if rejected.status not in (404, 405):
                raise
            return with_gap(_NO_CHAT_ROUTE, self.force(path))
        tokenizer = self.engine.tokenizer
        is_llama = self.engine.engine_kind is EngineKind.LLAMA_SERVER
        if reads_the_clock(tokenizer) or (is_llama and takes_a_date(tokenizer)):
            return with_gap(_DATED, self.force(path))
        ends = (at for at, token in enumerate(path.tokens) if token in self.engine.eos_ids)
        due = path.tokens[: next(ends, None)]
        is_parsed = thoughts.is_parsed(reply, *self.engine.decode_ids([due]))
        if is_parsed and not prompt_mismatch(reply, path.prompt):
            return self._read_parsed(path, reply, due)
        return self.read(path, reply)

    def _read_parsed(self, path: ForcedPath, reply: Reply, due: list[int]) -> Observed:
        """Judge the text that the server's parser was given."""
        text = text_after(self.engine.tokenizer, path.prompt[-8:], due)
        if thoughts.is_cut_from(reply, text):
            whole = replace(reply, text=text)
        elif thoughts.hides_thoughts(reply, *self.engine.decode_ids([due])):
            return with_gap(_HIDDEN, self.force(path))
        elif (plain := self.resume(path, 0)) and thoughts.is_cut_from(reply, plain.text):
            whole = plain  # the reply left the path, perhaps at a near-tie that the parser hid
        else:
            whole = replace(reply, text=thoughts.with_tags(reply, text))
        return with_gap(_PARSED, self.read(path, whole))


def with_gap(gap: str, observed: Observed) -> Observed:
    return replace(observed, gaps=[gap, *observed.gaps])
