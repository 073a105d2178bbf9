"""What engines have in common: the checkpoint's tokenizer, and weights that cannot be read."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import transformers

from ...checkpoints.config import config_of, stored_dtype
from ...checkpoints.pretrained import load_config, load_tokenizer
from ...model.loaded import as_list
from ...model.stopwatch import Stopwatch
from ...model.tokenizing import decode_ids
from ...protocol.artifacts import InspectServedFile, NamedFile, NameServedFile, ServedFile
from ...protocol.checkpoints import ModelFiles
from ...protocol.decoding import ForcedPath, Observed, Trace
from ...protocol.engines import TextOf
from ...protocol.frames import Inapplicable, Refusal
from ...protocol.handlers import handles_in_engine
from ...protocol.loading import LoadReport
from ...protocol.placement import ObservePlacement, Placement
from ...protocol.quantisation import Rounding, Scheme
from ...protocol.records import Settings
from ...protocol.replies import EngineKind, FreeReplies, FreeReply, ReplyAbilities, Wanted
from ...protocol.tokenizer import DecodeIds
from ...protocol.verdicts import Cause, Evidence
from ...runtime.torch_dtypes import DTYPES
from ...stacks.base import Stack
from ...stacks.quantised_matrices import declared_rounding
from . import served
from .replies import Written, free_reply, require_samplers

_GGML_BLOCK = 32
_CACHE_FORMATS = {
    **{name: name for name in ("fp8", "fp8_e5m2", "int8", "int4")},
    "fp8_e4m3": "fp8",
    "fp8_inc": "fp8",
    "float16": "fp16",
    "bfloat16": "bf16",
}


class Engine:
    """The base of engines. `handles_in_engine` marks the method that answers each request."""

    is_engine = True
    stream = None
    engine_kind = EngineKind.OTHER
    reply_abilities: ReplyAbilities | None = None

    def __init__(self, stack: Stack, files: ModelFiles) -> None:
        self.stack = stack
        self.files = files
        self.stopwatch = Stopwatch(stack)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.files)

    @cached_property
    def eos_ids(self) -> list[int]:
        try:
            settings = transformers.GenerationConfig.from_pretrained(self.files.folder)
        except OSError:
            settings = load_config(self.files)
        named = getattr(settings, "eos_token_id", None)
        return as_list(named) + as_list(self.tokenizer.eos_token_id)

    def report(self) -> LoadReport:
        return LoadReport(
            takes_batches=False, engine=self.engine_kind, replies=self.reply_abilities
        )

    def write(self, wanted: list[Wanted]) -> list[Written]:
        """Continue the prompts, all at once if the engine can."""
        raise NotImplementedError

    @handles_in_engine(FreeReplies)
    def free_replies(self, wanted: list[Wanted]) -> list[FreeReply]:
        if (can := self.reply_abilities) is None:
            raise Inapplicable("the server does not return the ids of a reply's tokens")
        require_samplers(wanted, can)
        return [free_reply(*pair, can) for pair in zip(wanted, self.write(wanted))]

    @handles_in_engine(DecodeIds)
    def decode_ids(self, sequences: list[list[int]]) -> list[str]:
        return decode_ids(self, sequences)

    @cached_property
    def shared_spellings(self) -> set[str]:
        """The texts that more than one token of the vocabulary has."""
        counts = Counter(self.decode_ids([[token] for token in range(len(self.tokenizer))]))
        return {text for text, count in counts.items() if count > 1}

    @handles_in_engine(TextOf)
    def text_of(self, prompt: list[int]) -> str:
        """The text that the tokenizer turns into these ids."""
        # A chat's prompt has special tokens to keep, after a BOS that the tokenizer adds again.
        for ids, skip in ((prompt, True), (prompt, False), (prompt[1:], False)):
            text = self.tokenizer.decode(
                ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False
            )
            if list(self.tokenizer(text)["input_ids"]) == prompt:
                return str(text)
        raise Inapplicable("the engine takes only text, and no text gives this prompt's tokens")

    def fallbacks(self) -> list[str]:
        return []

    @property
    def computes_in(self) -> str:
        """The float dtype of a quantised cell."""
        stored = stored_dtype(self.files) if self.stack.dtype == "native" else None
        return str(self.stack.wanted.get("compute") or stored or "fp16")

    def native_cache(self, config: Settings) -> str | None:
        """How a quantised checkpoint asks for its keys and values to be stored, if it does."""
        settings = config["quantization_config"]
        settings = {**settings, **settings.get("quantization", {})}  # ModelOpt may nest them
        asked = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
        if not asked:
            return None
        name = str(asked).lower()
        if isinstance(asked, dict):
            name = f"{'int' if asked.get('type') == 'int' else 'fp'}{asked.get('num_bits')}"
        return simulated_cache(name)

    def scheme(self) -> Scheme | None:
        """The checkpoint's scheme for `native`. Otherwise the matrix's, with ggml's defaults."""
        stack, wanted = self.stack, self.stack.wanted
        if stack.dtype in DTYPES:
            return None
        if stack.dtype == "native":
            if not (config := config_of(self.files)).get("quantization_config"):
                return None
            weights, inputs = declared_rounding(config)
            return Scheme(*weights, inputs, self.computes_in, self.native_cache(config), head=False)
        rounds_inputs = wanted.get("activations", "int8") == "int8"
        return Scheme(
            format=stack.dtype,
            group_size=wanted.get("group_size", _GGML_BLOCK),
            symmetric=wanted.get("symmetric", True),
            activations=Rounding("int8", _GGML_BLOCK) if rounds_inputs else None,
            compute=self.computes_in,
            kv_cache=wanted.get("kv_cache"),
            head=True,
        )

    @handles_in_engine(NameServedFile)
    def name_served_file(self) -> NamedFile:
        return NamedFile()

    @handles_in_engine(InspectServedFile)
    def inspect_served_file(self, path: str) -> ServedFile | None:
        return served.inspect(self, path)

    @handles_in_engine(ObservePlacement)
    def observe_placement(self) -> Placement:
        stack = self.stack
        return Placement(
            fallbacks=self.fallbacks(),
            device=stack.device,
            weights=None,
            weights_dtype=stack.dtype,
            outputs=None,
            scheme=self.scheme(),
            is_reported=stack.reports_placement,
        )


def simulated_cache(name: str) -> str:
    """The name by which a control knows that format of a key-value cache."""
    if name not in _CACHE_FORMATS:
        raise Refusal(
            f"The key-value cache is quantised to {name}, which no control can simulate. "
            "Test a checkpoint whose cache is in fp8, int8 or int4, or is not quantised."
        )
    return _CACHE_FORMATS[name]


def choices(path: ForcedPath, tokens: list[int], evidence: Evidence) -> Observed:
    """The reply of an engine that shows no scores."""
    scores, counts = np.zeros(0), np.zeros(0, dtype=int)
    trace = Trace(scores, scores, counts, counts, counts)
    return Observed(path.prompt, tokens, len(tokens), trace, evidence=evidence)


def complaining(
    path: ForcedPath, evidence: Evidence, complaint: str, cause: Cause = Cause.MISMATCH
) -> Observed:
    return replace(choices(path, [], evidence), complaint=complaint, cause=cause)
