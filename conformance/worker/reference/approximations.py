"""Make a control compute as inexactly as its target declares."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from ..model.loaded import LoadedModel
from ..protocol.arithmetic import UseOtherKernels
from ..protocol.dtypes import REDUCTION_BLOCK, Approximation
from ..protocol.handlers import handles_with_model
from ..protocol.truth import Approximate
from .half_precision import SummingInFp32
from .operator_kinds import Kind, kind_of, plain_name
from .other_kernels import OtherKernels

_TF32_BITS = -(1 << 13)  # all but the last 13 of the mantissa
_MOST_BLOCKS = 64


@handles_with_model(Approximate)
def approximate(loaded: LoadedModel, approximations: list[Approximation]) -> None:
    loaded.approximations = approximations


@handles_with_model(UseOtherKernels)
def use_other_kernels(loaded: LoadedModel) -> None:
    loaded.has_other_kernels = True


@contextlib.contextmanager
def approximating(loaded: LoadedModel) -> Iterator[None]:
    """The arithmetic of a control. It holds in the calling thread alone."""
    with contextlib.ExitStack() as modes:
        if loaded.has_other_kernels:
            modes.enter_context(OtherKernels())
        else:
            modes.enter_context(SummingInFp32())
            if loaded.approximations:
                modes.enter_context(Approximating(loaded.approximations))
        yield


def in_tf32(value: Any) -> Any:
    """Cut, not rounded: the less exact of the two ways in which cards do it."""
    if not (isinstance(value, torch.Tensor) and value.dtype == torch.float32):
        return value
    return (value.view(torch.int32) & _TF32_BITS).view(torch.float32)


def _flushed(value: Any) -> Any:
    if not (isinstance(value, torch.Tensor) and value.dtype == torch.float16):
        return value
    return value.masked_fill(value.abs() < torch.finfo(torch.float16).tiny, 0)


def _in_blocks(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    block = max(REDUCTION_BLOCK, left.shape[-1] // _MOST_BLOCKS)
    total = left.new_zeros(())
    for rows, columns in zip(left.split(block, -1), right.split(block, -2)):
        total = (total + rows.float() @ columns.float()).to(left.dtype)
    return total


class Approximating(TorchDispatchMode):
    """While it is entered, operators on the CPU round as such a device's do."""

    def __init__(self, approximations: list[Approximation]) -> None:
        super().__init__()
        self._approximations = approximations

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = kind_of(func), kwargs or {}
        if kind in (Kind.NO_VALUES, Kind.COPY) or func._schema.is_mutable:
            return func(*args, **kwargs)
        if Approximation.TF32 in self._approximations and kind in (Kind.PRODUCT, Kind.ATTENTION):
            args = tree_map(in_tf32, args)
        flushes = Approximation.DENORMALS in self._approximations
        args = tree_map(_flushed, args) if flushes else args
        is_half = kind is Kind.PRODUCT and args[0].dtype in (torch.float16, torch.bfloat16)
        is_reduced = is_half and Approximation.REDUCTIONS in self._approximations and not kwargs
        if is_reduced and plain_name(func) in ("mm", "bmm", "addmm"):
            result = _in_blocks(*args[-2:]) + (args[0] if len(args) == 3 else 0)
        else:
            result = func(*args, **kwargs)
        return tree_map(_flushed, result) if flushes else result
