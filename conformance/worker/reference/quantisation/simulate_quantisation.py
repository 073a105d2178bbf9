"""Make the reference's model round as a quantised cell does, for a control."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers

from ...checkpoints.gguf_types import TYPES
from ...model.loaded import LoadedModel
from ...protocol.handlers import handles_with_model
from ...protocol.quantisation import (
    FixInputScales,
    InputScale,
    Rounding,
    RoundInputs,
    RoundWeights,
    Scheme,
)
from ...streaming.deferred import row_blocks
from .import_weights import rows_of, unshare
from .rounding import rounded, rounded_by

_GGML_CACHES = {kind.name.lower(): kind.weights for kind in TYPES.values()}  # such as q8_0


def _linear_layers(loaded: LoadedModel, scheme: Scheme) -> dict[str, Any]:
    return {
        name: module
        for name, module in loaded.model.named_modules()
        if rows_of(module) is not None and not isinstance(module, torch.nn.Embedding)
        if scheme.head or name != loaded.head
    }


@handles_with_model(RoundWeights)
def round_weights(loaded: LoadedModel, scheme: Scheme) -> None:
    rounding = Rounding(scheme.format, scheme.group_size, scheme.symmetric)
    for module in _linear_layers(loaded, scheme).values():
        rows = unshare(module)
        for block in row_blocks(rows):
            rows[block] = rounded(rows[block], rounding)
    round_inputs(loaded, scheme)


@handles_with_model(RoundInputs)
def round_inputs(loaded: LoadedModel, scheme: Scheme) -> None:
    if scheme.activations:
        loaded.rounded_inputs.update(
            dict.fromkeys(_linear_layers(loaded, scheme), scheme.activations)
        )


@handles_with_model(FixInputScales)
def fix_input_scales(loaded: LoadedModel, scales: dict[str, InputScale]) -> None:
    """transformers may rename a checkpoint's prefixes, so names are also matched without them."""

    def parts(name: str) -> tuple[str, ...]:
        return tuple(part for part in name.split(".") if part != "model")

    stored = {parts(name): scale for name, scale in scales.items()}
    loaded.input_scales = {n: stored[parts(n)] for n in loaded.rounded_inputs if parts(n) in stored}


@contextlib.contextmanager
def rounding_activations(loaded: LoadedModel, kv_cache: str | None) -> Iterator[None]:
    modules = dict(loaded.model.named_modules())
    with contextlib.ExitStack() as undo:
        for name, rounding in loaded.rounded_inputs.items():
            round_input = partial(_round_input, rounding, loaded.input_scales.get(name))
            hook = modules[name].register_forward_pre_hook(round_input)
            undo.callback(hook.remove)
            if hasattr(experts := modules[name], "_apply_gate"):  # it holds all three matrices
                experts._apply_gate = partial(_gated, experts._apply_gate, rounding)
                undo.callback(delattr, experts, "_apply_gate")
        if kv_cache:
            undo.enter_context(_rounding_cache(loaded.model, kv_cache))
        yield


def _round_input(rounding: Rounding, scale: InputScale | None, module: Any, inputs: Any) -> Any:
    values = rounded_by(inputs[0], rounding, scale) if scale else rounded(inputs[0], rounding)
    return (values, *inputs[1:])


def _gated(apply_gate: Any, rounding: Rounding, values: torch.Tensor) -> torch.Tensor:
    return rounded(apply_gate(values), rounding)


@contextlib.contextmanager
def _rounding_cache(model: Any, dtype: str) -> Iterator[None]:
    """Keys and values pass through a cache, which is new for each pass."""
    update = transformers.DynamicCache.update

    def stored(states: torch.Tensor) -> torch.Tensor:
        return rounded(states, _GGML_CACHES.get(dtype) or Rounding(dtype, symmetric=False))

    def rounding_update(cache: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        return update(cache, stored(keys), stored(values), *args, **kwargs)

    def with_a_cache(module: Any, args: Any, kwargs: Any) -> Any:
        return args, {**kwargs, "use_cache": True}

    hook = model.register_forward_pre_hook(with_a_cache, with_kwargs=True)
    with hook, mock.patch.object(transformers.DynamicCache, "update", rounding_update):
        yield
