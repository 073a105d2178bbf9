"""Load a model with deferred weights through transformers' own code, and run it."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers import modeling_utils

from . import files
from .deferred import is_deferred
from .lockstep import Lockstep
from .mode import Streaming

# A dispatch mode holds in one thread only.
_ONE_THREAD = {"HF_DEACTIVATE_ASYNC_LOAD": "1", "HF_ENABLE_PARALLEL_LOADING": "0"}
_SHARED_BYTES = 1 << 30  # prompts run together only while their activations stay below this


@contextlib.contextmanager
def deferring_weights() -> Iterator[None]:
    """In the block, the large tensors that transformers makes, reads or saves stay on disk."""
    scratch = files.Scratch()
    in_transformers = {
        "safe_open": files.SafetensorsFile,
        "safe_load_file": files.load_safetensors,
        "safe_save_file": files.save_safetensors,
    }
    with contextlib.ExitStack() as patches:
        for name, replacement in in_transformers.items():
            patches.enter_context(mock.patch.object(modeling_utils, name, replacement, create=True))
        load = partial(files.load_pickled, torch.load, scratch)
        patches.enter_context(mock.patch.object(torch, "load", load))
        patches.enter_context(mock.patch.dict(os.environ, _ONE_THREAD))
        patches.enter_context(Streaming(scratch, is_loading=True))
        yield


class Stream:
    """What a streamed model runs under. `room` is the bytes that its activations may take."""

    def __init__(self, model: Any, room: int) -> None:
        named = model.named_parameters(remove_duplicate=False)
        weights = [weight for _, weight in named if is_deferred(weight)]
        self.room = room
        self.lockstep = Lockstep(weights, min(room, _SHARED_BYTES))
        self._scratch = files.Scratch()

    def running(self) -> Streaming:
        return Streaming(self._scratch, self.lockstep.multiply)


def with_own_state(model: Any) -> Any:
    """A copy with the same weights: models keep caches and RoPE tables in their modules."""
    shared = list(model.parameters())
    for module in model.modules():
        shared += filter(is_deferred, [*vars(module).values(), *module.buffers(recurse=False)])
    return copy.deepcopy(model, {id(tensor): tensor for tensor in shared})
