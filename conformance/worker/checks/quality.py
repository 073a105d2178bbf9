"""Score the passages of a text: with the float parent, with the truth, and on a device."""

from __future__ import annotations

import contextlib
import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..model.generation import force, observed
from ..model.limits import max_positions, rope_switch
from ..model.loaded import LoadedModel
from ..model.traces import summarise
from ..protocol.channel import progress
from ..protocol.decoding import ForcedPath, Observed
from ..protocol.disk import require_disk
from ..protocol.handlers import handles_with_model
from ..protocol.loading import ModelKind
from ..protocol.quality import KeepParentScores, ParentScores, Passages, ScorePassage, TruePassages
from ..protocol.truth import TruePath
from ..reference.along import path_along
from ..reference.shared_passes import for_each, room_for
from ..reference.truth import Prompt, encode, in_one_pass
from ..stacks.base import Stack

_MOST_LEADING_TOKENS = 4  # that a tokenizer puts before a text, such as a BOS
_READS_AHEAD = 1e-3  # a KL, far above what fp32's rounding gives


class _Passage(NamedTuple):
    """A piece of the text."""

    number: int
    prompt: Prompt
    tokens: list[int]

    @property
    def name(self) -> str:
        return f"passage {self.number}"

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.tokens)

    @property
    def parents_file(self) -> Path:
        return Path(f"parent-{self.number}.npy")


def _passages(loaded: LoadedModel, text: str, length: int, positions: int) -> list[_Passage]:
    """Cut as llama-perplexity cuts its chunks, so that the two KLs can be compared."""
    length = min(length, rope_switch(loaded) or max_positions(loaded) or length)
    start = encode(loaded, text, 0)[:_MOST_LEADING_TOKENS]
    plain = loaded.tokenizer.encode(text, add_special_tokens=False)
    lead = list(itertools.takewhile(lambda token: token != plain[0], start))
    ids, first = itertools.chain(lead, itertools.cycle(plain)), length // 2 + 1
    found = []
    for number in range(1, math.ceil(positions / (length - first)) + 1):
        chunk = lead + list(itertools.islice(ids, length))[len(lead) :]
        prompt = chunk[:first]
        if loaded.inputs.kind is ModelKind.SPEECH:
            prompt = loaded.inputs.prompt(prompt, None)
        found.append(_Passage(number, Prompt(prompt), chunk[first:]))
    return found


def _kl(scores: torch.Tensor, others: torch.Tensor) -> np.ndarray:
    """At each position. Rounding can take a sum below 0."""
    due, found = (each.log_softmax(-1) for each in (scores, others))
    terms = (due.exp() * (due - found)).masked_fill(due.isneginf(), 0)
    return terms.sum(-1).clamp(min=0).numpy()


@handles_with_model(KeepParentScores)
def keep_parent_scores(loaded: LoadedModel, text: str, length: int, positions: int) -> None:
    def keep(own: LoadedModel, passage: _Passage) -> None:
        with room_for(own, passage.length):
            progress(passage.name)
            scores = in_one_pass(own, passage.prompt, passage.tokens).numpy()
            require_disk(".", scores.nbytes, "A copy of the float parent's scores", "TMPDIR")
            np.save(passage.parents_file, scores)

    for_each(loaded, keep, _passages(loaded, text, length, positions))


@handles_with_model(TruePassages)
def true_passages(
    loaded: LoadedModel, text: str, length: int, positions: int, has_parent: bool = False
) -> Passages:
    def score(own: LoadedModel, passage: _Passage) -> tuple[TruePath, ParentScores | None]:
        with room_for(own, passage.length):
            progress(passage.name)
            path, scores = path_along(own, passage.name, passage.prompt, passage.tokens)
            if not has_parent:
                return path, None
            parent = torch.from_numpy(np.load(passage.parents_file))
            passage.parents_file.unlink()
            return path, ParentScores(summarise(parent, path.watched), _kl(parent, scores))

    passages = _passages(loaded, text, length, positions)
    if _reads_ahead(loaded, passages[0]):
        return Passages([], "the model's scores at a position depend on the tokens after it")
    paths, parents = zip(*for_each(loaded, score, passages))
    return Passages(list(paths), parents=list(parents) if has_parent else None)


def _reads_ahead(loaded: LoadedModel, passage: _Passage) -> bool:
    """If it does, one pass over a text does not give the scores that decoding sees."""
    prompt = Prompt(passage.prompt.ids[:8])
    with room_for(loaded, 16):
        alone, followed = (in_one_pass(loaded, prompt, passage.tokens[:n])[:1] for n in (1, 8))
    return bool(_kl(alone, followed)[0] > _READS_AHEAD)


@handles_with_model(ScorePassage)
def score_passage(loaded: Any, path: ForcedPath) -> Observed:
    """Decoding gives the same evidence as one pass, and only takes longer."""
    if loaded.is_engine:
        (found,) = loaded.force([path])
        return found
    stack = loaded.stack
    # A pass of our own would miss what a stack's own generate() does, and a cache's rounding.
    is_plain = getattr(stack.generate, "__func__", None) is Stack.generate
    if is_plain and not stack.kv_cache(loaded.model):
        with contextlib.suppress(Exception):  # a model that was exported may only generate
            with stack.computing():
                scores = in_one_pass(loaded, Prompt(path.prompt, path.medium), path.tokens)
            if len(scores) == len(path.tokens):  # some stacks score only the last position
                return observed(path, scores, path.prompt + path.tokens, len(path.prompt))
    return force(loaded, [path])[0]
