"""Healthy variants: other right ways to compute the same model, as other devices would."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.faults import Change
from benchmarks.patching import Patch

VARIANTS: dict[str, Change] = {"stock": lambda patch: None}
_SLICES, _TILE = 8, 64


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
        length, mask = query.shape[-2], settings.get("attn_mask")
        if mask is None and length > 1:
            mask = query.new_ones(length, length).tril().bool()
        settings.update(is_causal=False, attn_mask=None if mask is None else mask.flip(-1))
        return attend(query, key.flip(-2), value.flip(-2), **settings)

    patch.attention(kernel)


@variant("matmuls split in two, with rounded halves")
def _(patch: Patch) -> None:
    def split(linear: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        half = weight.shape[1] // 2
        first = linear(inputs[..., :half], weight[:, :half], bias)
        return first + linear(inputs[..., half:], weight[:, half:])

    patch.around(functional, "linear", split)


def _split_matmuls(patch: Patch, order: Callable[[], list[int]], rounds_sums: bool) -> None:
    """Every matmul, the experts' too, adds up slices of K as an accelerator's tiles do."""

    def split(_: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        slices = [each.float().chunk(_SLICES, -1) for each in (inputs, weight)]
        total = torch.zeros(()) if bias is None else bias.float()
        for index in order():
            total = total + slices[0][index] @ slices[1][index].T
            total = total.to(inputs.dtype).float() if rounds_sums else total
        return total.to(inputs.dtype)

    patch.around(functional, "linear", split)
    patch.set(patch.model.config, "_experts_implementation", "eager")  # which calls `linear`


def _shuffled() -> Callable[[], list[int]]:
    seeded = random.Random(0)
    return lambda: seeded.sample(range(_SLICES), _SLICES)


@variant("matmuls in 8 slices, added in fp32")
def _(patch: Patch) -> None:
    _split_matmuls(patch, lambda: list(range(_SLICES)), rounds_sums=False)


@variant("matmuls in 8 slices, added in fp32 in random order")
def _(patch: Patch) -> None:
    _split_matmuls(patch, _shuffled(), rounds_sums=False)


@variant("matmuls in 8 slices, added in the model's dtype in random order")
def _(patch: Patch) -> None:
    _split_matmuls(patch, _shuffled(), rounds_sums=True)


@variant("attention in tiles of 64 keys, with a running softmax")
def _(patch: Patch) -> None:
    def kernel(_: Any, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Any:
        groups, dtype = query.shape[1] // key.shape[1], query.dtype
        key, value = (each.repeat_interleave(groups, 1).float() for each in (key, value))
        allowed = settings.get("attn_mask")
        if allowed is None:
            allowed = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool)
            allowed = allowed.tril() if settings.get("is_causal") else allowed
        peak = torch.full((*query.shape[:-1], 1), -1e30, device=query.device)
        total, output = torch.zeros_like(peak), peak.new_zeros(query.shape)
        for start in range(0, key.shape[-2], _TILE):
            tile = slice(start, start + _TILE)
            scores = query.float() @ key[..., tile, :].mT * settings["scale"]
            scores = scores.masked_fill(~allowed[..., tile], -torch.inf)
            higher = torch.maximum(peak, scores.amax(-1, keepdim=True))
            weights, fade, peak = (scores - higher).exp(), (peak - higher).exp(), higher
            total = total * fade + weights.sum(-1, keepdim=True)
            output = output * fade + weights.to(dtype).float() @ value[..., tile, :]
        return (output / total.clamp(min=1e-30)).to(dtype)

    patch.attention(kernel)


@variant("a fused norm")
def _(patch: Patch) -> None:
    for norm in patch.modules("RMSNorm"):

        def fused(_: Any, hidden: Tensor, norm: Any = norm) -> Any:
            is_gemma = hasattr(norm, "eps")  # whose weight is the gain less 1
            gain, epsilon = (
                norm.weight.float() + is_gemma,
                norm.eps if is_gemma else norm.variance_epsilon,
            )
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
    patch.enter_context(torch.autocast(patch.device.type, dtype, enabled=dtype != torch.float32))
