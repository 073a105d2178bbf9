"""Planted faults, each of a kind that kernels and ports really have."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.patching import Patch

Change = Callable[[Patch], None]
FAULTS: dict[str, Change] = {}
EXPERT_FAULTS: dict[str, Change] = {}


def fault(name: str, kinds: dict[str, Change] = FAULTS) -> Callable[[Change], Change]:
    return lambda change: kinds.setdefault(name, change)


def _decoding_over(patch: Patch, keys: Callable[[int], Any]) -> None:
    """Each decoding step attends only to `keys(length)`."""

    def kernel(attend: Any, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Any:
        if query.shape[-2] == 1:
            kept = keys(key.shape[-2])
            key, value = key[..., kept, :], value[..., kept, :]
        return attend(query, key, value, **settings)

    patch.attention(kernel)


def _every_32nd_step(patch: Patch, change: Callable[[Tensor], Tensor]) -> None:
    steps = itertools.count()
    patch.after(patch.model.lm_head, lambda x: change(x) if next(steps) % 32 == 20 else x)


def _in_8_bits(tensor: Tensor) -> Tensor:
    return tensor.clamp(-448, 448).to(torch.float8_e4m3fn).to(tensor.dtype)


@fault("RoPE angles in bf16")
def _(patch: Patch) -> None:
    rotary = patch.model.model.rotary_emb

    def rough(_: Any, hidden: Tensor, position_ids: Tensor) -> Any:
        angles = position_ids[..., None].bfloat16() * rotary.inv_freq.bfloat16()
        angles = torch.cat([angles, angles], -1).float()
        return angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)

    patch.around(rotary, "forward", rough)


@fault("decode position off by one")
def _(patch: Patch) -> None:
    def late(forward: Any, hidden: Tensor, position_ids: Tensor) -> Any:
        return forward(hidden, position_ids + (position_ids.shape[-1] == 1))

    patch.around(patch.model.model.rotary_emb, "forward", late)


@fault("RoPE base 10% off")
def _(patch: Patch) -> None:
    rotary = patch.model.model.rotary_emb
    count = len(rotary.inv_freq)
    patch.set(
        rotary, "inv_freq", rotary.inv_freq / 1.1 ** (torch.arange(count) / count).to(patch.device)
    )


@fault("RoPE turned the wrong way")
def _(patch: Patch) -> None:
    patch.after(patch.model.model.rotary_emb, lambda angles: (angles[0], -angles[1]))


@fault("attention scale 5% off")
def _(patch: Patch) -> None:
    patch.attention(lambda attend, *qkv, scale, **rest: attend(*qkv, scale=scale * 1.05, **rest))


@fault("one head zeroed")
def _(patch: Patch) -> None:
    def kernel(attend: Any, *qkv: Tensor, **settings: Any) -> Any:
        return attend(*qkv, **settings).index_fill(1, torch.tensor([0]).to(patch.device), 0)

    patch.attention(kernel, one_layer=True)


@fault("grouped heads in the wrong order in one layer")
def _(patch: Patch) -> None:
    def kernel(attend: Any, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Any:
        return attend(query, key.flip(1), value.flip(1), **settings)

    patch.attention(kernel, one_layer=True)


@fault("causal mask leaks one token")
def _(patch: Patch) -> None:
    def kernel(attend: Any, query: Tensor, key: Tensor, value: Tensor, **settings: Any) -> Any:
        if (length := query.shape[-2]) > 1:
            settings.update(
                is_causal=False,
                attn_mask=torch.ones(length, length, device=patch.device).tril(1).bool(),
            )
        return attend(query, key, value, **settings)

    patch.attention(kernel)


@fault("8-bit KV cache")
def _(patch: Patch) -> None:
    patch.attention(lambda attend, q, k, v, **rest: attend(q, _in_8_bits(k), _in_8_bits(v), **rest))


@fault("newest key not attended")
def _(patch: Patch) -> None:
    _decoding_over(patch, lambda length: slice(0, -1))


@fault("first key dropped from the cache")
def _(patch: Patch) -> None:
    _decoding_over(patch, lambda length: slice(1, None))


@fault("cache cut to the last 128 keys")
def _(patch: Patch) -> None:
    _decoding_over(patch, lambda length: slice(-128, None))


@fault("last tile skipped when the length is a multiple of 32")
def _(patch: Patch) -> None:
    _decoding_over(patch, lambda n: slice(0, -32 if n % 32 == 0 and n > 32 else None))


@fault("norm epsilon 1e-3")
def _(patch: Patch) -> None:
    for norm in patch.modules("RMSNorm"):
        patch.set(norm, "variance_epsilon", 1e-3)


@fault("one norm's gain ignored")
def _(patch: Patch) -> None:
    gain = patch.layer.post_attention_layernorm.weight
    patch.set(gain, "data", torch.ones_like(gain))


@fault("GELU for SiLU in one layer")
def _(patch: Patch) -> None:
    mlp = patch.layer.mlp
    activation = getattr(mlp, "experts", mlp).act_fn
    patch.around(activation, "forward", lambda _, inputs: functional.gelu(inputs))


@fault("one layer skipped")
def _(patch: Patch) -> None:
    patch.after(patch.layer.self_attn.o_proj, torch.zeros_like)
    patch.after(patch.layer.mlp, torch.zeros_like)


@fault("a matmul drops its last 16 columns in every layer")
def _(patch: Patch) -> None:
    for layer in patch.layers:
        patch.before(layer.self_attn.o_proj, lambda x: functional.pad(x[..., :-16], (0, 16)))


@fault("activations in 8 bits")
def _(patch: Patch) -> None:
    for linear in patch.modules("Linear"):
        patch.before(linear, _in_8_bits)


@fault("logits 10% too large")
def _(patch: Patch) -> None:
    patch.after(patch.model.lm_head, lambda logits: logits * 1.1)


@fault("NaN in one logit at one step")
def _(patch: Patch) -> None:
    _every_32nd_step(patch, lambda x: x.index_fill(-1, torch.tensor([900]).to(x.device), torch.nan))


@fault("an unlikely token jumps to the top at one step")
def _(patch: Patch) -> None:
    def spike(logits: Tensor) -> Tensor:
        return logits.scatter(-1, logits.argmin(-1, keepdim=True), float(logits.max()) + 1)

    _every_32nd_step(patch, spike)


@fault("experts' weights not renormalised", EXPERT_FAULTS)
def _(patch: Patch) -> None:
    def raw(routed: Any) -> Any:
        scores, _, chosen = routed
        return scores, scores.float().softmax(-1).gather(-1, chosen), chosen

    for layer in patch.layers:
        patch.after(layer.mlp.gate, raw)


@fault("two experts swapped in one layer", EXPERT_FAULTS)
def _(patch: Patch) -> None:
    def swapped(routed: Any) -> Any:
        return *routed[:2], torch.where(routed[2] < 2, 1 - routed[2], routed[2])

    patch.after(patch.layer.mlp.gate, swapped)


def scaled_module(error: float) -> Change:
    """The middle layer's attention output, too large by this share."""
    return lambda patch: patch.after(patch.layer.self_attn.o_proj, lambda x: x * (1 + error))
