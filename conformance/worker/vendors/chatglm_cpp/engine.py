"""Convert a checkpoint with chatglm-cpp, and decode by token: it shows no scores."""

from __future__ import annotations

import struct
from dataclasses import replace
from pathlib import Path

from ...checkpoints.damage import absent_weights
from ...checks.spelling import true_spelling
from ...protocol.chat import ForceChat, ObservedChat, conversation
from ...protocol.checkpoints import ModelFiles
from ...protocol.decoding import Complete, Force, ForcedPath, Observed
from ...protocol.engines import Follow
from ...protocol.frames import Refusal
from ...protocol.handlers import handles_in_engine
from ...protocol.records import Messages
from ...protocol.replies import FreeReply, Wanted
from ...protocol.tokenizer import Spell, Spelling
from ...protocol.verdicts import Cause, Evidence
from ...stacks.base import Stack
from ..engines.base import Engine, choices, complaining
from ..engines.replies import Written
from ..engines.samplers import CHATGLM_CPP

_TYPES = {"fp16": "F16", "int8": "Q8_0", "int4": "Q4_0"}


class Pipeline(Engine):
    """A model that runs in chatglm-cpp."""

    reply_abilities = CHATGLM_CPP

    def __init__(self, stack: Stack, files: ModelFiles) -> None:
        import chatglm_cpp

        super().__init__(stack, files)
        is_asymmetric = stack.dtype == "int4" and not stack.wanted.get("symmetric", True)
        self._type = "Q4_1" if is_asymmetric else _TYPES[stack.dtype]
        self._file = files.artifact or self._converted()
        self._pipeline = chatglm_cpp.Pipeline(self._file)
        self._longest = self._pipeline.model.config.max_length
        self._greedy = chatglm_cpp._C.GenerationConfig(do_sample=False)

    def _converted(self) -> str:
        from chatglm_cpp.convert import convert

        if not self.files.trust_remote_code:
            raise Refusal(
                "chatglm-cpp's converter runs the model's own code: read it, then set "
                "`trust_remote_code = true` on the model in the matrix."
            )
        if fault := absent_weights(Path(self.files.folder), {}):
            raise Refusal(fault, Cause.MODEL_UNAVAILABLE)
        with open("converted.bin", "wb") as file:  # in the worker's scratch folder
            convert(file, self.files.folder, dtype=self._type)
        return file.name

    def fallbacks(self) -> list[str]:
        from chatglm_cpp.convert import GGMLType

        with open(self._file, "rb") as file:
            *_, stored = struct.unpack("4siii", file.read(16))  # after magic, family and version
        found = GGMLType(stored).name
        return [] if found == self._type else [f"The weights are {found}, not {self._type}."]

    @handles_in_engine(Complete)
    def complete(self, text: str, max_new_tokens: int) -> str:
        lengths = {"max_length": self._longest, "max_context_length": self._longest}
        reply = self._pipeline.generate(
            text, max_new_tokens=max_new_tokens, do_sample=False, **lengths
        )
        return str(reply)

    def write(self, wanted: list[Wanted]) -> list[Written]:
        return list(map(self._written, wanted))

    def _written(self, wanted: Wanted) -> Written:
        """It takes no seed."""
        from chatglm_cpp._C import GenerationConfig

        settings = self._greedy
        if how := wanted.sampler:
            own = {stage.value: vars(how)[stage.value] for stage in CHATGLM_CPP.sampler}
            settings = GenerationConfig(do_sample=how.temperature > 0, **own)
        tokens: list[int] = []
        cached, next_token = 0, self._pipeline.model.generate_next_token
        while len(tokens) < wanted.steps:
            ids = wanted.prompt + tokens
            tokens.append(next_token(ids, None, settings, cached, len(wanted.prompt)))
            cached = len(ids)
            if wanted.stops and tokens[-1] in self.eos_ids:
                return Written(FreeReply(tokens, cached=0), stopped=True)
        return Written(FreeReply(tokens, cached=0))

    @handles_in_engine(Force)
    def force(self, paths: list[ForcedPath]) -> list[Observed]:
        return [self._along(path, path.prompt) for path in paths]

    @handles_in_engine(Follow)
    def follow(self, path: ForcedPath) -> Observed:
        """From the text, through its own tokenizer."""
        text = self.text_of(path.prompt)
        return self._along(path, self._pipeline.tokenizer.encode(text, self._longest))

    @handles_in_engine(Spell)
    def spell(self, strings: list[str], as_prompt: bool = False) -> Spelling:
        text = "\n".join(strings)
        for special in self.tokenizer.get_added_vocab():  # by design, it reads them as plain text
            text = text.replace(special, "")
        found, _ = true_spelling(self.tokenizer, text)
        return replace(found, ids=self._pipeline.tokenizer.encode(text, 8 + len(text.encode())))

    @handles_in_engine(ForceChat)
    def force_chat(
        self,
        paths: list[ForcedPath],
        earlier: Messages,
        queries: list[str],
        replies: list[str],
        steps: int,
    ) -> ObservedChat:
        from chatglm_cpp import ChatMessage

        turns = []
        for number, path in enumerate(paths):
            said = [ChatMessage(**m) for m in conversation(earlier, queries, replies[:number])]
            prompt = self._pipeline.tokenizer.apply_chat_template(said, self._longest)
            turns.append(self._along(path, prompt))
        return ObservedChat(turns, replies)

    def _along(self, path: ForcedPath, prompt: list[int]) -> Observed:
        if prompt != path.prompt:
            complaint = "the prompt's token ids differ from the reference's"
            return complaining(path, Evidence.TOKENS, complaint)
        chosen, cached, next_token = [], 0, self._pipeline.model.generate_next_token
        for step in range(len(path.tokens)):
            ids = prompt + path.tokens[:step]
            chosen.append(next_token(ids, None, self._greedy, cached, len(prompt)))
            cached = len(ids)
        return replace(choices(path, chosen, Evidence.TOKENS), first_tokens=1, cached=0)
