"""Cached decoding, which proposes the reference's tokens. The truth stands without it."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..model.generation import Recorder, call_generate, ignoring_eos
from ..model.limits import named_boundaries
from ..model.loaded import LoadedModel
from ..protocol.channel import Countdown, progress
from ..protocol.media import Medium

# What several paths may take at once: every reference has memory for this much.
MOST_TOKENS, MOST_STEPS = 512, 128
_FEW_TOKENS = 8
_PADS_FOR_A_STEP = 30  # about as many tokens of a prompt take as long as one decoding step


class Decoded(NamedTuple):
    """Greedy tokens, and the scores that each was chosen from. Empty if decoding failed."""

    tokens: list[int]
    scores: list[torch.Tensor]


class _Proposer(Recorder):
    """Records the steps of cached decoding, and tells how far it has come."""

    def __init__(self, name: str, steps: int) -> None:
        super().__init__()
        self._name, self._total = name, steps

    def steer(self, step: int, scores: torch.Tensor) -> torch.Tensor:
        if not step:  # the prefill says little of the time that a step takes
            self._countdown = Countdown(self._name, self._total)
        else:
            self._countdown.advance()
        return scores


def propose(
    loaded: LoadedModel,
    name: str,
    prompts: list[list[int]],
    steps: int,
    medium: Medium | None = None,
) -> list[Decoded]:
    """For each row of one batch."""
    progress(name)
    recorder = _Proposer(name, steps)
    try:
        with ignoring_eos(loaded):
            output = call_generate(loaded, prompts, recorder, [medium], max_new_tokens=steps)
        replies = output[:, max(map(len, prompts)) :]
        if replies.shape == (len(prompts), steps) and len(recorder.steps) == steps:
            return [Decoded(reply, recorder.row(row)) for row, reply in enumerate(replies.tolist())]
    except Exception:
        traceback.print_exc()
    return [Decoded([], [])] * len(prompts)


def at_an_edge(loaded: LoadedModel, prompts: dict[str, list[int]], steps: int) -> list[str]:
    """The prompts at which a cache may go wrong, though it is right after a longer one.

    Their steps cross a boundary of the config, or they may be shorter than a convolution.
    """
    boundaries = named_boundaries(loaded.text_config.to_dict())
    return [
        name
        for name, ids in prompts.items()
        if len(ids) < _FEW_TOKENS or any(0 <= at - len(ids) <= steps for at in boundaries)
    ]


def propose_in_batches(
    loaded: LoadedModel, prompts: dict[str, list[int]], steps: int
) -> Iterator[tuple[str, Decoded]]:
    """A step reads all the weights, however few rows it has."""
    lengths = {name: len(ids) for name, ids in prompts.items()}
    for names in _batches(lengths, steps, at_an_edge(loaded, prompts, steps)):
        label = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
        yield from zip(names, propose(loaded, label, [prompts[name] for name in names], steps))


def _batches(lengths: dict[str, int], steps: int, unpadded: list[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    for name in sorted(lengths, key=lengths.__getitem__):
        rows, width = len(batch) + 1, lengths[name]
        pads = len(batch) * (width - lengths[batch[-1]]) if batch else 0
        if batch and (
            rows * width > MOST_TOKENS
            or rows * steps > MOST_STEPS
            or pads > (0 if batch[-1] in unpadded else steps * _PADS_FOR_A_STEP)
        ):
            yield batch
            batch = []
        batch.append(name)
    if batch:
        yield batch
