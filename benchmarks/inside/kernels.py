"""Replace kernels below the dispatcher, where a device has its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from benchmarks.faults import Change
from benchmarks.patching import Patch

# The fused kernels of a CPU, of CUDA cards and of other devices, as `wrong` takes several names.
ATTENTION = " ".join(
    f"_scaled_dot_product_{name}"
    for name in (
        "flash_attention_for_cpu",
        *("flash_attention", "efficient_attention", "cudnn_attention"),
        "fused_attention_overrideable",
    )
)
Kernel = Callable[..., Any]  # it gets the operator, then its arguments


@dataclass(frozen=True)
class Fault:
    """A planted fault, and what a check must name."""

    change: Change
    check: str
    names: tuple[str, ...]  # the operator or the module ends with one of these
    shape: str = ""  # a pattern that the shape must match


@dataclass
class Cases:
    """One set of faults and of healthy variants."""

    faults: dict[str, Fault] = field(default_factory=dict)
    healthy: dict[str, Change] = field(default_factory=dict)


class Kernels(TorchDispatchMode):
    def __init__(self, kernels: dict[str, Kernel]) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kernel = self._kernels.get(func.overloadpacket.__name__)
        if kernel and isinstance(args[0], Tensor) and args[0].is_floating_point():
            return kernel(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def kernels(**replaced: Kernel) -> Change:
    return lambda patch: patch.enter_context(Kernels(replaced))


def wrong(names: str, kernel: Kernel, shape: str = "") -> Fault:
    """The same fault in each of the named operators; a model may call only one of them."""
    change = kernels(**dict.fromkeys(names.split(), kernel))
    return Fault(change, "operators", tuple(f"aten.{name}" for name in names.split()), shape)


def in_fp32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def before_rounding(
    spoil: Callable[[Tensor], Tensor], when: Callable[..., bool] | None = None
) -> Kernel:
    """Spoil the result in fp32: after rounding, a small change would be rounded away again."""

    def kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
        right = operator(*args, **kwargs)
        if when and not when(*args):
            return right
        if isinstance(right, tuple) and args[0].is_cuda:  # its fused attention takes no fp32
            return (spoil(right[0].float()).to(right[0].dtype), *right[1:])
        wide = operator(*tree_map(in_fp32, args), **tree_map(in_fp32, kwargs))
        if isinstance(right, tuple):
            return (spoil(wide[0]).to(right[0].dtype), *right[1:])
        return spoil(wide).to(right.dtype)

    return kernel


def scaled(factor: float, when: Callable[..., bool] | None = None) -> Kernel:
    return before_rounding(lambda result: result * factor, when)


def truncated(value: Tensor, dtype: torch.dtype) -> Tensor:
    nearest = value.to(dtype)
    is_above = nearest.float().abs() > value.abs()
    return torch.where(is_above, nearest.view(torch.int16) - 1, nearest.view(torch.int16)).view(
        dtype
    )


def in_blocks(left: Tensor, right: Tensor, block: int) -> list[Tensor]:
    """A product's partial sums, in fp32."""
    pairs = zip(left.float().split(block, -1), right.float().split(block, -2), strict=True)
    return [rows @ columns for rows, columns in pairs]


def wrong_module(pick: Callable[[Patch], Any], name: str, factor: float) -> Fault:
    def scale(output: Any) -> Any:
        if isinstance(output, tuple):
            return (scale(output[0]), *output[1:])
        return (output.float() * factor).to(output.dtype)

    return Fault(lambda patch: patch.after(pick(patch), scale), "layers", (name,))


def with_norm_epsilon(norms: list[Any], patch: Patch, epsilon: float) -> None:
    for norm in norms:
        patch.set(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", epsilon)
