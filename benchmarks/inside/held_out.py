"""Faults and healthy variants that were written after the thresholds were chosen."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.inside.kernels import (
    ATTENTION,
    Cases,
    Fault,
    before_rounding,
    in_blocks,
    kernels,
    scaled,
    truncated,
    with_norm_epsilon,
    wrong,
    wrong_module,
)
from benchmarks.patching import Patch
from conformance.worker.reference.in_fp64 import by_name


def _truncating_each_tile(_: Any, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == torch.float32:
        return left @ right
    halves = in_blocks(left, right, left.shape[-1] // 2)
    return sum(truncated(half, left.dtype).float() for half in halves).to(left.dtype)


def _accumulating_tiles_of_8(_: Any, left: Tensor, right: Tensor) -> Tensor:
    total = left.new_zeros(())
    for rows, columns in zip(left.split(8, -1), right.split(8, -2), strict=True):
        total = total + (rows.float() @ columns.float()).to(left.dtype)
    return total


def _interpolated(operator: Any, inputs: Tensor, **settings: Any) -> Tensor:
    low = (inputs.float() * 2).floor() / 2
    ends = operator(low, **settings), operator(low + 0.5, **settings)
    return torch.lerp(*ends, (inputs.float() - low) * 2).to(inputs.dtype)


def _one_newton_step(_: Any, inputs: Tensor) -> Tensor:
    guess = (0x5F3759DF - (inputs.float().view(torch.int32) >> 1)).view(torch.float32)
    return (guess * (1.5 - inputs * guess * guess / 2)).to(inputs.dtype)


def _coarse_exp(scores: Tensor) -> Tensor:
    """Powers of two, with straight lines between them."""
    power = (scores * 1.442695).clamp(min=-120)
    return power.floor().exp2() * (1 + power - power.floor())


def _softmax_with(exp: Any) -> Any:
    def kernel(_: Any, scores: Tensor, axis: int, widen: bool) -> Tensor:
        weights = exp(scores.float() - scores.amax(axis, keepdim=True).float())
        return (weights * weights.sum(axis, keepdim=True).reciprocal()).to(scores.dtype)

    return kernel


def _attention_with(exp: Any, rounds_weights: bool) -> Any:
    def kernel(
        operator: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **how: Any
    ) -> Any:
        output, *statistics = operator(query, key, value, *args, **how)
        call = by_name(operator, (query, key, value, *args), how)
        groups = query.shape[1] // key.shape[1]
        key, value = (each.float().repeat_interleave(groups, 1) for each in (key, value))
        scores = query.float() @ key.mT * how["scale"]
        mask = call.get("attn_mask", call.get("attn_bias"))
        scores = scores if mask is None else scores + mask
        if call["is_causal"]:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        weights = exp(scores - scores.amax(-1, keepdim=True))
        total = weights.sum(-1, keepdim=True)
        weights = weights.to(query.dtype).float() if rounds_weights else weights
        return output.copy_(weights @ value / total), *statistics

    return kernel


def _last_rows_stale(result: Tensor) -> Tensor:
    return torch.cat([result[:-1], result[-2:-1]])


def _rope_base(patch: Patch) -> None:
    rotary = patch.model.model.rotary_emb
    count = len(rotary.inv_freq)
    factors = 1.05 ** (torch.arange(count) / count)
    patch.set(rotary, "inv_freq", rotary.inv_freq * factors.to(patch.device))


def _tile_of_the_projection_dropped(patch: Patch) -> None:
    projection = patch.layer.self_attn.v_proj
    patch.around(projection, "forward", lambda run, x: run(functional.pad(x[..., 8:], (8, 0))))


def _oldest_keys_dropped(patch: Patch) -> None:
    def kernel(attend: Any, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Any:
        kept = slice(-64, None) if query.shape[-2] == 1 else slice(None)
        return attend(query, key[..., kept, :], value[..., kept, :], **settings)

    patch.attention(kernel, one_layer=True)


def _pairwise(_: Any, left: Tensor, right: Tensor) -> Tensor:
    parts = in_blocks(left, right, 64)[::-1]
    while len(parts) > 1:
        parts = [sum(parts[at : at + 2]) for at in range(0, len(parts), 2)]
    return parts[0].to(left.dtype)


def _three_strided_sums(_: Any, left: Tensor, right: Tensor) -> Tensor:
    parts = ((left[:, at::3].float() @ right[at::3].float()).to(left.dtype) for at in range(3))
    return sum(part.float() for part in parts).to(left.dtype)


def _mean_in_sequence(_: Any, inputs: Tensor, axes: list[int], keep: bool = False) -> Tensor:
    total = inputs.cpu().numpy().cumsum(axes[0], dtype="float32").take([-1], axes[0])
    mean = torch.from_numpy(total).to(inputs) * (1 / inputs.shape[axes[0]])
    return mean if keep else mean.squeeze(axes[0])


def _rope_with_fma(patch: Patch) -> None:
    model_code = sys.modules[type(patch.model).__module__]

    def fused(_: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        cos, sin = cos[:, None].float(), sin[:, None].float()
        turned = (
            torch.addcmul(x * cos, model_code.rotate_half(x).float(), sin) for x in (query, key)
        )
        return tuple(x.to(query.dtype) for x in turned)

    patch.around(model_code, "apply_rotary_pos_emb", fused)


def _mlp_in_fp32(patch: Patch) -> None:
    patch.around(functional, "silu", lambda silu, x, **_: silu(x.float()).to(x.dtype))
    for linear in patch.modules("Linear"):

        def wide(_: Any, inputs: Tensor, weight: Tensor = linear.weight) -> Tensor:
            return (inputs.float() @ weight.float().T).to(inputs.dtype)

        patch.around(linear, "forward", wide)


_NORM = "post_attention_layernorm"
CASES = Cases(
    faults={
        "mm 0.2% low": wrong("mm", scaled(0.998)),
        "add 0.2% high": wrong("add", scaled(1.002)),
        "mul 0.2% low": wrong("mul", scaled(0.998)),
        "mean 0.2% high": wrong("mean", scaled(1.002)),
        "bmm and grouped products 0.2% high": wrong("bmm _grouped_mm", scaled(1.002)),
        "mm truncates its two halves": wrong("mm", _truncating_each_tile),
        "mm accumulates in the low dtype, 8 terms at a time": wrong("mm", _accumulating_tiles_of_8),
        "the activation interpolated between steps of 1/2": wrong("silu gelu", _interpolated),
        "rsqrt by one Newton step": wrong("rsqrt", _one_newton_step),
        "softmax with a piecewise linear exp": wrong("_softmax", _softmax_with(_coarse_exp)),
        "attention with a piecewise linear exp": wrong(
            ATTENTION, _attention_with(_coarse_exp, False)
        ),
        "the activation 0.4% high on a single row": wrong(
            "silu gelu", scaled(1.004, lambda x: x.shape[-2] == 1), r"(^|×)1×\d+$"
        ),
        "mm repeats a row where the length is no multiple of 8": wrong(
            "mm", before_rounding(_last_rows_stale, lambda left, _: len(left) % 8 > 1), "^61×"
        ),
        "a key projection 1% low": wrong_module(lambda p: p.layer.self_attn.k_proj, "k_proj", 0.99),
        "a norm 1% high": wrong_module(lambda p: getattr(p.layer, _NORM), _NORM, 1.01),
        "an attention block 1% high": wrong_module(lambda p: p.layer.self_attn, "self_attn", 1.01),
        "RoPE base 5% off": Fault(_rope_base, "layers", ("rotary_emb",)),
        "norm epsilon 5e-4": Fault(
            lambda patch: with_norm_epsilon(patch.modules("RMSNorm"), patch, 5e-4),
            "layers",
            ("norm",),
        ),
        "a projection drops its first 8 inputs": Fault(
            _tile_of_the_projection_dropped, "layers", ("v_proj",)
        ),
        "one layer sees only the last 64 keys": Fault(
            _oldest_keys_dropped, "layers", ("self_attn",)
        ),
    },
    healthy={
        "mm as a tree of tiles, last first": kernels(mm=_pairwise),
        "mm as three strided sums, each rounded": kernels(mm=_three_strided_sums),
        "attention that rounds its weights, and softmax by exp2": kernels(
            **dict.fromkeys(ATTENTION.split(), _attention_with(torch.exp, True)),
            _softmax=_softmax_with(lambda scores: (scores * 1.4426950409).exp2()),
        ),
        "mean one term after another, and rsqrt as 1 ÷ sqrt": kernels(
            mean=_mean_in_sequence, rsqrt=lambda _, inputs: 1 / inputs.sqrt()
        ),
        "RoPE with FMA in fp32": _rope_with_fma,
        "products and SiLU in fp32, rounded at the end": _mlp_in_fp32,
    },
)
