"""Find the transformers model within what a user hands in, and call it through its wrappers."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedModel

_COMPILED = "_torchdynamo_orig_callable"  # an attribute of what torch.compile returns


class Wrapped:
    """A model, and the modules around it. Raises TypeError if there is no model that generates."""

    def __init__(self, handed: Any) -> None:
        if not isinstance(handed, torch.nn.Module):
            hint = (
                "To judge a checkpoint by its name, run `conformance check MODEL`."
                if isinstance(handed, str)
                else "Of a pipeline or a trainer, pass its `.model`."
            )
            raise TypeError(
                f"The model must be a torch module, and is a {type(handed).__name__}. {hint}"
            )
        self.handed = handed
        *around, self.model = _way_to_the_model(handed)
        around = [each for each in around if not _splits_batches(each)]
        # `generate()` of a compiled model is the inner model's, and would pass the wrapper by.
        self._generator = next(filter(_has_own_generate, around), self.model)
        calls = [each for each in around if _has_own_forward(each)]
        is_outermost = calls and self._generator in calls[0].modules()
        self._entrance = calls[0] if is_outermost and calls[0] is not self._generator else None

    @property
    def is_compiled(self) -> bool:
        """Whether generating runs a part that torch.compile has compiled."""
        called = self.model if self._entrance is None else self._entrance
        return any(map(_is_compiled, called.modules()))

    def generate(self, input_ids: torch.Tensor, **arguments: Any) -> Any:
        generate = self._generator.generate
        try:
            inspect.signature(generate).bind(input_ids=input_ids)
        except TypeError:  # a wrapper has its own name for them
            return generate(input_ids, **arguments)
        return generate(input_ids=input_ids, **arguments)

    def through_wrappers(self) -> contextlib.AbstractContextManager[Any]:
        """Within it, each call of the model enters by the wrapper that has no `generate()`."""
        model, entrance = self.model, self._entrance
        if entrance is None:
            return contextlib.nullcontext()
        own = model._compiled_call_impl  # if this is set, a module's call goes there

        def enter(*args: Any, **kwargs: Any) -> Any:
            with mock.patch.object(model, "_compiled_call_impl", own):
                return entrance(*args, **kwargs)

        return mock.patch.object(model, "_compiled_call_impl", enter)


def _way_to_the_model(handed: Any) -> list[Any]:
    """The modules from the outermost down to the transformers model."""
    ways = _ways(handed)
    what = type(handed).__name__
    if not ways:
        raise TypeError(
            f"The {what} holds no transformers model that has generate(). Load it with a class "
            "such as AutoModelForCausalLM."
        )
    if len({id(way[-1]) for way in ways}) > 1:
        raise TypeError(f"The {what} holds several transformers models. Pass the one to judge.")
    return ways[0]


def _ways(module: Any) -> list[list[Any]]:
    if isinstance(module, PreTrainedModel) and hasattr(module, "generate"):
        return [[module]]
    return [[module, *way] for child in module.children() for way in _ways(child)]


def _has_own_generate(module: Any) -> bool:
    """Not one that is borrowed from the module within, by `__getattr__` or by assignment."""
    found = inspect.getattr_static(module, "generate", None)
    return found is not None and getattr(found, "__self__", module) is module


def _has_own_forward(module: Any) -> bool:
    return inspect.getattr_static(module, "forward") is not torch.nn.Module.forward


def _splits_batches(module: Any) -> bool:
    """Such a wrapper cannot split a KV cache, so everyone generates with the module within."""
    if isinstance(module, torch.nn.DataParallel):
        return len(module.device_ids) > 1
    return isinstance(module, torch.nn.parallel.DistributedDataParallel)


def _is_compiled(module: Any) -> bool:
    calls = (module.forward, module._compiled_call_impl)
    return any(
        hasattr(call, _COMPILED) and not getattr(call, "_torchdynamo_disable", False)
        for call in calls
    )
