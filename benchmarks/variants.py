"""Healthy variants: other right ways to compute the same model, as other devices would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.faults import Change
from benchmarks.patching import Patch

VARIANTS: dict[str, Change] = {"stock": lambda patch: None}


def variant(name: str) -> Callable[[Change], Change]:
    return lambda change: VARIANTS.setdefault(name, change)


@variant("eager attention")
def _(patch: Patch) -> None:
    patch.set(patch.model.config, "_attn_implementation", "eager")


@variant("the math attention kernel")
def _(patch: Patch) -> None:
    patch.enter_context(sdpa_kernel(SDPBackend.MATH))


@variant("keys visited in reverse")
def _(patch: Patch) -> None:
    def kernel(attend: Any, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Any:
        length = query.shape[-2]
        mask = torch.ones(length, length).tril().bool().flip(1) if length > 1 else None
        settings.update(is_causal=False, attn_mask=mask)
        return attend(query, key.flip(-2), value.flip(-2), **settings)

    patch.attention(kernel)


@variant("matmuls split in two, with rounded halves")
def _(patch: Patch) -> None:
    def split(linear: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        half = weight.shape[1] // 2
        first = linear(inputs[..., :half], weight[:, :half], bias)
        return first + linear(inputs[..., half:], weight[:, half:])

    patch.around(functional, "linear", split)


@variant("a fused norm")
def _(patch: Patch) -> None:
    for norm in patch.modules("RMSNorm"):

        def fused(_: Any, hidden: Tensor, norm: Any = norm) -> Any:
            gain, epsilon = norm.weight.float(), norm.variance_epsilon
            return functional.rms_norm(hidden.float(), gain.shape, gain, epsilon).to(hidden.dtype)

        patch.around(norm, "forward", fused)


@variant("SiLU in two rounded steps")
def _(patch: Patch) -> None:
    patch.around(functional, "silu", lambda _, inputs, **settings: inputs * inputs.sigmoid())


@variant("a static cache")
def _(patch: Patch) -> None:
    patch.set(patch.model.generation_config, "cache_implementation", "static")


@variant("prefill in chunks of 16")
def _(patch: Patch) -> None:
    patch.set(patch.model.generation_config, "prefill_chunk_size", 16)


@variant("an fp32 residual stream under autocast")
def _(patch: Patch) -> None:
    dtype = patch.model.dtype
    patch.after(patch.model.model.embed_tokens, Tensor.float)
    patch.enter_context(torch.autocast("cpu", dtype, enabled=dtype != torch.float32))
