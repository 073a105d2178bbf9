"""Observe where, and in which dtype, a model keeps its weights and computes."""

from __future__ import annotations

import gc
from functools import partial
from typing import Any

import torch

from .generation import call_generate, ignoring_eos
from .loading import DTYPES, Loaded

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_FP32_LISTS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def observe_placement(loaded: Loaded) -> dict[str, list[dict[str, Any]]]:
    """Each float weight, and the output of each layer that owns a matrix during a generation."""
    model = loaded.model
    kept = [
        name
        for module in model.modules()
        for attribute in _FP32_LISTS
        for name in getattr(module, attribute, None) or ()
    ]
    outputs: dict[tuple[str, str, str], dict[str, Any]] = {}

    def describe(name: str, tensor: torch.Tensor) -> dict[str, Any]:
        return {
            "name": name,
            "device": str(tensor.device),
            "dtype": _DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype)),
            "size": tensor.numel(),
            "kept_in_fp32": any(part in name for part in kept),
            "loaded_in_fp32": name in loaded.loaded_in_fp32,
        }

    def record(name: str, module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            seen = describe(name, output)
            outputs[name, seen["device"], seen["dtype"]] = seen

    hooks = []
    for name, module in model.named_modules():
        owns_a_matrix = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
        if owns_a_matrix and not isinstance(module, torch.jit.ScriptModule):
            hooks.append(module.register_forward_hook(partial(record, name)))
    try:
        with ignoring_eos(loaded):
            call_generate(loaded, [[5, 6, 7, 8]], max_new_tokens=1)
    finally:
        for hook in hooks:
            hook.remove()
    weights = [
        describe(name, weight)
        for name, weight in model.named_parameters()
        if weight.is_floating_point()
    ]
    return {"weights": weights, "outputs": list(outputs.values())}


def device_memory(loaded: Loaded) -> int | None:
    gc.collect()
    return loaded.stack.memory_in_use()
