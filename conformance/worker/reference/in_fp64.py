"""Compute a call again on the CPU, in fp64."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.utils._pytree import tree_map

from ..protocol.records import Settings
from .operator_kinds import Kind, kind_of, plain_name

Change = Callable[[Any], Any]  # of each argument, or of each item in a list of them
_READ_MEMORY = ("as_strided", "as_strided_scatter", "_reshape_alias")


def why_no_cpu_version(operator: Any) -> str | None:
    name = plain_name(operator)
    if operator.namespace != "aten":
        return "it has no CPU version"
    if name in _OURS or kind_of(operator) is Kind.ATTENTION:
        return None
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return "its result is random"
    if name in _READ_MEMORY or "int4pack" in name:
        return "its result depends on the device's layout of memory"
    return None


def by_name(operator: Any, args: Any, kwargs: Any) -> Settings:
    declared = operator._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return {**defaults, **{each.name: value for each, value in zip(declared, args)}, **kwargs}


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(_widened(value.dtype), copy=True)  # the operator may write to it
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return torch.device("cpu") if isinstance(value, torch.device) else value


def run_in_fp64(
    operator: Any, args: Any, kwargs: Any, change: Change = lambda value: value
) -> list[Any]:
    """The call's results."""
    name = plain_name(operator)
    if not (name == "view" and isinstance(args[1], torch.dtype)):  # which reads the same bits anew
        args, kwargs = tree_map(lambda value: _widened(change(value)), (args, kwargs))
    if ours := attention if kind_of(operator) is Kind.ATTENTION else _OURS.get(name):
        return [ours(by_name(operator, args, kwargs))]
    result = operator(*args, **kwargs)
    return list(result) if isinstance(result, (tuple, list)) else [result]


def attention(call: Settings) -> torch.Tensor:
    """One CPU version for every backend's fused kernel; their arguments have the same names."""
    query, key, value = heads_of(call)
    scores = _masked(call, query @ key.mT * scale_of(call))
    is_blind = scores.amax(-1, keepdim=True) < -3e4  # kernels differ on a row that sees no key
    return (scores.softmax(-1) @ value).masked_fill(is_blind, torch.nan)


def attention_sensitivity(operator: Any, args: Any, kwargs: Any) -> torch.Tensor:
    """The variance of its result if each element of its inputs has a relative variance of 1."""
    call = by_name(operator, *tree_map(_widened, (args, kwargs)))
    (query, key, value), scale = heads_of(call), scale_of(call)
    weights = _masked(call, query @ key.mT * scale).softmax(-1)
    result = weights @ value
    shifts = weights.square() * 2 * scale**2 * (query.square() @ key.square().mT)
    of_scores = shifts @ value.square() - 2 * result * (shifts @ value)
    of_scores += result.square() * shifts.sum(-1, keepdim=True)
    return of_scores.clamp(min=0) + weights.square() @ value.square()


def heads_of(call: Settings) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    query, key, value = call["query"], call["key"], call["value"]
    if query.ndim > 2 and (groups := query.shape[-3] // key.shape[-3]) > 1:
        key, value = key.repeat_interleave(groups, -3), value.repeat_interleave(groups, -3)
    return query, key, value


def scale_of(call: Settings) -> float:
    return float(call["query"].shape[-1] ** -0.5 if call.get("scale") is None else call["scale"])


def _masked(call: Settings, scores: torch.Tensor) -> torch.Tensor:
    if (mask := call.get("attn_mask", call.get("attn_bias"))) is not None:
        is_bool = mask.dtype == torch.bool
        scores = scores.masked_fill(~mask, -torch.inf) if is_bool else scores + mask
    if call.get("is_causal"):
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    return scores


def _grouped_product(call: Settings) -> torch.Tensor:
    rows, matrices, bias = call["self"], call["mat2"], call["bias"]
    if (rows.ndim, matrices.ndim) != (2, 3):
        raise NotImplementedError("only rows grouped by expert have a CPU version")
    result = rows.new_full((len(rows), matrices.shape[-1]), torch.nan)  # past the last group
    ends = call["offs"].tolist()
    for group, (start, end) in enumerate(zip([0, *ends], ends)):
        result[start:end] = rows[start:end] @ matrices[group] + (0 if bias is None else bias[group])
    return result


# Operators that the CPU does not have in fp64, or not with these arguments.
_OURS: dict[str, Callable[[Settings], torch.Tensor]] = {
    "_grouped_mm": _grouped_product,
    "_weight_int8pack_mm": lambda call: call["self"] @ call["mat2"].double().T * call["scales"],
    "_softmax": lambda call: call["self"].softmax(call["dim"]),
    "_log_softmax": lambda call: call["self"].log_softmax(call["dim"]),
    "histc": lambda call: call["self"].double().histc(call["bins"], call["min"], call["max"]),
}
