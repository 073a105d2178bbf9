"""Compute a control's half-precision products as accelerators do: sum in fp32, and round once.

A CPU's own half-precision kernels are up to ten times slower, and vary with its instruction set.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..streaming.deferred import is_deferred, row_blocks
from .in_fp64 import by_name, heads_of, scale_of
from .operator_kinds import Kind, kind_of, plain_name

_HALVES = (torch.float16, torch.bfloat16)
_QUERIES_AT_ONCE = 128


class SummingInFp32(TorchDispatchMode):
    """Leaves products with streamed weights to streaming, which casts a tile at a time."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = kind_of(func), kwargs or {}
        if kind not in (Kind.PRODUCT, Kind.ATTENTION) or args[0].dtype not in _HALVES:
            return func(*args, **kwargs)
        name = plain_name(func)
        if name == "_scaled_dot_product_flash_attention_for_cpu":
            return _attention(by_name(func, args, kwargs))
        tensors = [each for each in args if torch.is_tensor(each)]
        is_plain = all(each.dtype == args[0].dtype and not is_deferred(each) for each in tensors)
        if kind is Kind.ATTENTION or func._schema.is_mutable or not is_plain:
            return func(*args, **kwargs)
        if name == "mm":
            return _in_tiles(*args)
        widened = [each.float() if torch.is_tensor(each) else each for each in args]
        return func(*widened, **kwargs).to(args[0].dtype)


def _in_tiles(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """So that a large head is never held in fp32."""
    result, widened = rows.new_empty(len(rows), weight.shape[1]), rows.float()
    for columns in row_blocks(weight.T):
        result[:, columns] = widened @ weight[:, columns].float()
    return result


def _attention(call: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """Like a fused kernel, it keeps the scores in fp32 and rounds the weights of the values."""
    dtype, mask = call["query"].dtype, call["attn_mask"]
    query, key, value = (each.float() for each in heads_of(call))
    query, later = query * scale_of(call), torch.full([_QUERIES_AT_ONCE] * 2, -torch.inf).triu(1)
    results, log_sums = [], []
    for start in range(0, query.shape[-2], _QUERIES_AT_ONCE):
        rows = slice(start, start + _QUERIES_AT_ONCE)
        seen = slice(rows.stop if call["is_causal"] else None)
        scores = query[..., rows, :] @ key[..., seen, :].mT
        if mask is not None:
            scores += mask.expand(*query.shape[:-1], key.shape[-2])[..., rows, seen]
        if call["is_causal"]:
            diagonal = scores[..., start:]
            diagonal += later[: diagonal.shape[-2], : diagonal.shape[-1]]
        top = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
        weights = scores.sub_(top).exp_()
        total = weights.sum(-1, keepdim=True).clamp(min=1)  # below 1 only if a row sees no key
        weights.copy_(weights.to(dtype))
        results.append((weights @ value[..., seen, :] / total).to(dtype))
        log_sums.append((top + total.log())[..., 0])
    return torch.cat(results, -2), torch.cat(log_sums, -1)
