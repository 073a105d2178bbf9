"""The stack of a live model: it loads and moves nothing, and says what the model is like."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ...devices.backends import Backend
from ...model.loaded import LoadedModel
from ...protocol.placement import Placement, TensorInfo
from ...runtime.torch_dtypes import DTYPES, name_of
from ...stacks import base, stock
from .state import TorchModes
from .wrappers import Wrapped


class _OnlyTheCpu(Backend):
    """torch's own seed would go to the caller's cards too, even to those not yet in use."""

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)


class Stack(base.Stack):
    """Raises ValueError if the model has no device or dtype that can be judged."""

    has_the_process_alone = False

    def __init__(self, wrapped: Wrapped) -> None:
        """Made in the caller's own modes, such as autocast, which then apply to the model alone."""
        model = wrapped.model
        super().__init__(_device_of(model), {})
        self._wrapped, self._modes = wrapped, TorchModes.current(self.kind)
        if self.kind == "cpu":
            self._backend = _OnlyTheCpu("cpu", 0)
        self._stored = _dtype_of(model)
        self.shows_layers = not wrapped.is_compiled  # hooks would become part of the graph

    @property
    def compute(self) -> str:
        return name_of(self._modes.autocast) if self._modes.autocast else self._stored

    @property
    def weights_dtype(self) -> str:
        return self._stored

    def generate(self, model: Any, input_ids: torch.Tensor, **arguments: Any) -> Any:
        with self.computing():
            return self._wrapped.generate(input_ids, **arguments)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with self._modes.applied(), self._wrapped.through_wrappers():
            yield

    def answering(self) -> contextlib.AbstractContextManager[Any]:
        if self.shows_layers:
            return super().answering()
        return torch._dynamo.config.patch(cache_size_limit=stock.MOST_GRAPHS)

    def input_device(self, model: Any) -> Any:
        return self.torch_device if model.device.type == "meta" else model.device

    def fallbacks(self, model: Any) -> list[str]:
        return [] if self.shows_layers else stock.uncompiled()

    def compilations(self) -> int | None:
        """Without those of the caller's other models."""
        return self._backend.compilations() if self.shows_layers else super().compilations()


def _device_of(model: Any) -> str:
    """A kind alone, if the model is spread over several cards."""
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())  # accelerate's
    named = (getattr(hook, "execution_device", None) for hook in hooks)
    devices = {torch.device(each) for each in named if each is not None}
    devices |= {weight.device for weight in model.parameters()}
    devices = {each for each in devices if each.type != "meta"}
    if not devices:
        raise ValueError("The model has no weights: they are all on the meta device. Load them.")
    cards = sorted((each for each in devices if each.type != "cpu"), key=str)
    return "cpu" if not cards else str(cards[0]) if len(cards) == 1 else cards[0].type


def _dtype_of(model: Any) -> str:
    """That of most of its blocks' weights. In a small model the embeddings would outvote them."""
    embeddings = (each for each in model.modules() if isinstance(each, torch.nn.Embedding))
    vocabularies = {each.num_embeddings for each in embeddings}
    sizes: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if weight.is_floating_point() and weight.element_size() > 1:
            is_of_a_block = not (weight.ndim and len(weight) in vocabularies)
            sizes[weight.dtype] += weight.numel() if is_of_a_block else 1
    dtype = sizes.most_common(1)[0][0] if sizes else model.dtype
    if dtype not in DTYPES.values():
        raise ValueError(f"The model is in {dtype}. Only {', '.join(DTYPES)} can be judged.")
    return name_of(dtype)


def as_handed_in(seen: Placement, loaded: LoadedModel) -> Placement:
    """Nothing was declared, so what the user put elsewhere, or left in float, is no fallback."""
    matrices = {name for name, weight in loaded.model.named_parameters() if weight.ndim > 1}

    def is_apart(weight: TensorInfo) -> bool:
        is_by_design = weight.kept_in_fp32 or weight.name not in matrices
        has_its_dtype = weight.dtype == seen.weights_dtype or (
            weight.dtype == "fp32" and is_by_design
        )
        return not has_its_dtype or weight.device.partition(":")[0] != loaded.stack.kind

    weights = [replace(weight, quantisable=False) for weight in seen.weights or ()]
    if not (apart := list(filter(is_apart, weights))):
        return replace(seen, weights=weights)
    owners, first = {weight.name.rpartition(".")[0] for weight in apart}, apart[0]
    where = "offloaded" if first.device == "meta" else f"in {first.dtype} on {first.device}"
    outputs = [each for each in seen.outputs or () if each.name not in owners]
    return replace(
        seen,
        weights=[weight for weight in weights if not is_apart(weight)] or None,
        outputs=outputs or None,
        set_apart=(
            f"{len(apart)} of {len(weights)} weights were handed in on another device or in "
            f"another dtype, and were taken as they are. The first is {first.name}, {where}."
        ),
    )
