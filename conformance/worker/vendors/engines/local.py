"""An engine in the worker's own process, which takes ids and returns ids."""

from __future__ import annotations

from dataclasses import replace

from ...model.tokenizing import chat_prompt, text_after
from ...protocol.chat import ForceChat, ObservedChat, conversation
from ...protocol.decoding import Complete, Force, ForcedPath, Observed
from ...protocol.engines import Follow
from ...protocol.handlers import handles_in_engine
from ...protocol.records import Messages
from ...protocol.replies import Wanted
from .base import Engine
from .forcing import Forcing
from .replies import Written


class LocalEngine(Engine):
    """The base of in-process engines. A subclass defines `force` and `write`."""

    @handles_in_engine(Force)
    def force(self, paths: list[ForcedPath]) -> list[Observed]:
        raise NotImplementedError

    @handles_in_engine(Complete)
    def complete(self, text: str, max_new_tokens: int) -> str:
        prompt = list(self.tokenizer(text)["input_ids"])
        (written,) = self.write([Wanted(prompt, max_new_tokens, stops=True)])
        return text_after(self.tokenizer, prompt, written.reply.tokens)

    @handles_in_engine(Follow)
    def follow(self, path: ForcedPath) -> Observed:
        def timed(wanted: list[Wanted]) -> list[Written]:
            with self.stopwatch.lap() as lap:
                written = self.write(wanted)
                lap.tokens = len(written[0].reply.tokens) if wanted[0].prompt == path.prompt else 0
            return written

        return Forcing(self, timed, use_cache=True).along([path])[0]

    @handles_in_engine(ForceChat)
    def force_chat(
        self,
        paths: list[ForcedPath],
        earlier: Messages,
        queries: list[str],
        replies: list[str],
        steps: int,
    ) -> ObservedChat:
        turns = []
        for number, path in enumerate(paths):
            messages = conversation(earlier, queries, replies[:number])
            prompt = chat_prompt(self.tokenizer, messages, path.prompt)
            turns += self.force([replace(path, prompt=prompt)])
        return ObservedChat(turns, replies)
