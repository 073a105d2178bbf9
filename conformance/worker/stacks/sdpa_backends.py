"""Choose among torch's kernels for `scaled_dot_product_attention`, and see which one runs."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch

_IN_TORCH = {
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "math": "MATH",
}


def preferring(name: str) -> contextlib.AbstractContextManager[Any]:
    """A call that this kernel cannot take, as flash takes no mask, goes to the math kernel."""
    from torch.nn.attention import SDPBackend, sdpa_kernel  # late: it is new in torch 2.3

    kernels = [getattr(SDPBackend, _IN_TORCH[each]) for each in dict.fromkeys((name, "math"))]
    # torch may rank cuDNN below math. The others rank above it, also before `set_priority` came.
    return sdpa_kernel(kernels, set_priority=True) if name == "cudnn" else sdpa_kernel(kernels)


def kernels_used(work: Callable[[], Any]) -> list[str]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
        work()
    operators = {each.name for each in recording.events() if "_scaled_dot_product_" in each.name}
    return [name for name in _IN_TORCH if any(f"_{name}" in each for each in operators)]
