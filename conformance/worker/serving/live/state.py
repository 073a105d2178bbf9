"""Leave the caller's model and process as they were found."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..loading import neutralise_generation_settings

_SAMPLED_VALUES = 64
# A module's tables of weights, buffers, children and hooks.
_TABLES = [
    name for name, value in vars(torch.nn.Module()).items() if isinstance(value, (dict, set))
]


class TorchModes(NamedTuple):
    """Switches of torch that would change our own arithmetic too, and not only the model's."""

    kind: str  # of device
    autocast: torch.dtype | None = None
    dtype: torch.dtype = torch.float32  # of a new tensor
    device: torch.device = torch.device("cpu")  # likewise

    @classmethod
    def current(cls, kind: str) -> TorchModes:
        return cls(kind, _autocast(kind), torch.get_default_dtype(), torch.empty(0).device)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        now = TorchModes.current(self.kind)
        with contextlib.ExitStack() as undo:
            if now.autocast != self.autocast:
                undo.enter_context(torch.autocast(self.kind, self.autocast, bool(self.autocast)))
            if now.device != self.device:
                undo.enter_context(self.device)
            undo.callback(torch.set_default_dtype, now.dtype)
            torch.set_default_dtype(self.dtype)
            yield


def _autocast(kind: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if is_on else None
    if kind == "cpu":  # before torch 2.4
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    is_on = kind == "cuda" and torch.is_autocast_enabled()
    return torch.get_autocast_gpu_dtype() if is_on else None


@contextlib.contextmanager
def as_in_a_worker(kind: str) -> Iterator[None]:
    """In inference mode, `operators` would see whole functions in place of kernels."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        for each in dict.fromkeys(("cpu", kind)):
            undo.enter_context(TorchModes(each).applied())
        undo.callback(torch.set_warn_always, torch.is_warn_always_enabled())
        yield


@contextlib.contextmanager
def keeping_random_state(kind: str) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        device: Any = getattr(torch, kind, None) if kind != "cpu" else None
        if hasattr(device, "get_rng_state_all"):  # a seed goes to every card
            undo.callback(device.set_rng_state_all, device.get_rng_state_all())
        elif hasattr(device, "get_rng_state"):
            undo.callback(device.set_rng_state, device.get_rng_state())
        elif kind == "xla" and (xla := sys.modules.get("torch_xla.core.xla_model")):
            undo.callback(xla.set_rng_state, xla.get_rng_state())
        yield


@contextlib.contextmanager
def keeping_the_model(handed: Any, model: Any) -> Iterator[None]:
    """Within it, the model is in evaluation mode, and has neutral generation settings."""
    modules = [_Attributes(module, _TABLES) for module in handed.modules()]
    configs = [_Attributes(model.config, [])]
    weights = list(_weights(handed))
    stamps = list(map(_stamp, weights))
    try:
        for module in handed.modules():
            module.training = False  # `eval()` may be overridden to do more, such as merging
        if getattr(model, "generation_config", None) is not None:
            model.generation_config = copy.deepcopy(model.generation_config)
            neutralise_generation_settings(model)
            for module in handed.modules():  # PEFT's generate() hands its own down to the model
                if "generation_config" in vars(module) and model in module.modules():
                    module.generation_config = model.generation_config
        yield
    finally:
        # A model that repacks its weights at its first call must keep its note of that.
        has_repacked = list(map(_stamp, weights)) != stamps
        ours = ("training", "generation_config", "get_compiled_call") if has_repacked else None
        for each in (*modules, *configs):
            each.restore(ours)


def _weights(handed: Any) -> Iterator[Any]:
    """Quantised ones may be buffers. A buffer that is not saved, such as RoPE's, is no weight."""
    yield from handed.parameters()
    for module in handed.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield buffer


def _stamp(weight: Any) -> tuple[int, int, str] | None:
    """It changes when the weight is written to. Some kinds of tensor have none."""
    with contextlib.suppress(RuntimeError):
        # A write through `.data` leaves the address and the version as they were.
        is_readable = type(weight.data) is torch.Tensor and not weight.is_meta
        flat = weight.detach().reshape(-1) if is_readable else torch.zeros(0)
        sample = repr(flat[:: len(flat) // _SAMPLED_VALUES + 1].tolist())
        return weight.data_ptr(), 0 if weight.is_inference() else weight._version, sample
    return None


class _Attributes:
    """An object's attributes, and the contents of those that are named in `tables`."""

    def __init__(self, owner: Any, tables: list[str]) -> None:
        self._own = vars(owner)
        self._before = dict(self._own)
        found = (self._own[name] for name in tables if name in self._own)
        self._tables = [(table, table.copy()) for table in found]

    def restore(self, only: tuple[str, ...] | None) -> None:
        for name in only or {*self._own, *self._before}:
            if name in self._before:
                self._own[name] = self._before[name]
            else:
                self._own.pop(name, None)
        for table, contents in () if only else self._tables:
            table.clear()
            table.update(contents)
