"""The dispatch mode under which any model's code can compute with deferred tensors."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from . import deferred
from .deferred import Piece, is_deferred, is_large, pieces_of, read, row_blocks, set_pieces
from .files import Scratch
from .products import Product, multiply

_BLANK = ("empty", "zeros", "empty_like", "zeros_like")
_RANDOM = ("rand", "randn")
_RANDOM_IN_PLACE = ("uniform_", "normal_")
_PLAIN_COPY = {"dtype", "layout", "device", "pin_memory", "non_blocking", "memory_format"}


class Streaming(TorchDispatchMode):
    """Gives each operator the values of the deferred tensors that it takes.

    While a model `is_loading`, large tensors that it makes are deferred too. A method
    `_on_<operator>` does that operator without reading a whole tensor, or returns None.
    """

    def __init__(
        self,
        scratch: Scratch,
        multiplier: Callable[[Product], torch.Tensor] = lambda product: multiply([product])[0],
        is_loading: bool = False,
    ) -> None:
        super().__init__()
        self._scratch = scratch
        self._multiply = multiplier
        self._is_loading = is_loading

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        is_new = self._is_loading and name in _BLANK + _RANDOM
        if is_new and (new := _new(name, args[0], kwargs)) is not None:
            return new
        given = (v for a in (*args, *kwargs.values()) for v in (a if type(a) is list else (a,)))
        is_view = (func.is_view and func is not torch.ops.aten.view.dtype) or name == "_unsafe_view"
        if is_view or not any(map(is_deferred, given)):
            return func(*args, **kwargs)
        if (handler := getattr(self, f"_on_{name.lstrip('_')}", None)) and "out" not in kwargs:
            result = handler(*args, **kwargs)
            if result is not None:
                return result
        if func._schema.is_mutable:
            return self._writing(func, args, kwargs)
        result = func(*tree_map(self._read, args), **tree_map(self._read, kwargs))
        if self._is_loading and torch.is_tensor(result) and result.is_cpu:
            return (
                self._scratch.deferred(result) if is_large(result.shape, result.dtype) else result
            )
        return result

    def _read(self, value: Any) -> Any:
        return read(value, self._is_loading)

    def _on_mm(self, rows: Any, weight: Any, bias: Any = None) -> torch.Tensor | None:
        fits = rows.dtype == weight.dtype and rows.shape[1] == len(weight)  # or torch says why not
        if not (is_deferred(weight) and fits):
            return None
        return self._multiply(Product(self._read(rows), weight, bias))

    def _on_addmm(self, bias: Any, rows: Any, weight: Any, **scales: Any) -> torch.Tensor | None:
        is_plain = not scales and bias.shape == weight.shape[1:]
        return self._on_mm(rows, weight, self._read(bias)) if is_plain else None

    def _on_bmm(self, rows: Any, weights: Any) -> torch.Tensor | None:
        results = [self._on_mm(*pair) for pair in zip(rows, weights)]
        return None if any(each is None for each in results) else torch.stack(results)

    def _on_grouped_mm(self, rows: Any, weights: Any, offs: Any = None, *more: Any) -> Any:
        if offs is None or any(each is not None for each in more) or weights.ndim != 3:
            return None
        if rows.ndim != 2 or rows.dtype != weights.dtype or not is_deferred(weights):
            return None
        result, ends = rows.new_zeros(len(rows), weights.shape[2]), offs.tolist()
        for weight, start, end in zip(weights, [0, *ends], ends):
            if end > start:
                result[start:end] = self._on_mm(rows[start:end], weight)
        return result

    _on_grouped_mm_fallback = _on_grouped_mm  # transformers' own, for an older torch

    def _on_embedding(self, weight: Any, ids: Any, *_: Any) -> torch.Tensor | None:
        used, places = ids.unique(return_inverse=True)
        if not len(used) or used[0] < 0:
            return None
        return torch.stack([self._read(weight[row]) for row in used.tolist()])[places]

    def _on_equal(self, one: Any, other: Any) -> bool | None:
        if one.shape != other.shape or not one.ndim:
            return None
        return all(self._read(one[at]).equal(self._read(other[at])) for at in row_blocks(one))

    def _on_to_copy(self, tensor: Any, **how: Any) -> torch.Tensor | None:
        dtype, device = how.get("dtype") or tensor.dtype, torch.device(how.get("device") or "cpu")
        if device.type == "meta":
            return torch.empty(tensor.shape, dtype=dtype, device=device)
        is_cheap = tensor.is_contiguous() or self._is_loading
        if not (is_cheap and is_large(tensor.shape, dtype) and set(how) <= _PLAIN_COPY):
            return None
        return self._on_copy_(deferred.zeros(tensor.shape, dtype), tensor)

    _on_clone = _on_to_copy

    def _on_cat(self, tensors: list[Any], dim: int = 0) -> torch.Tensor | None:
        sizes, first = [each.shape[dim] for each in tensors if each.ndim > 1], tensors[0]
        if not (self._is_loading and len(sizes) == len(tensors)):
            return None
        shape = list(first.shape)
        shape[dim] = sum(sizes)
        joined = deferred.zeros(shape, first.dtype)
        parts = joined.split(sizes, dim)
        if any((p.shape, p.dtype) != (t.shape, t.dtype) for p, t in zip(parts, tensors)):
            return None
        for part, tensor in zip(parts, tensors):
            self._on_copy_(part, tensor)
        return joined

    def _on_stack(self, tensors: list[Any], dim: int = 0) -> torch.Tensor | None:
        return self._on_cat([each.unsqueeze(dim) for each in tensors], dim)

    def _on_copy_(self, tensor: Any, source: Any, *_: Any) -> torch.Tensor | None:
        if not is_deferred(tensor):
            return None
        source = source.expand(tensor.shape)
        if tensor.is_contiguous() and source.is_contiguous() and is_deferred(source):
            pieces = pieces_of(source)
            set_pieces(tensor, [p._replace(casts=(*p.casts, tensor.dtype)) for p in pieces])
        elif tensor.ndim > 2:
            for part, of_source in zip(tensor, source):
                self._on_copy_(part, of_source)
        elif tensor.is_contiguous() and tensor.ndim:
            for rows in row_blocks(tensor):
                values = self._read(source[rows])
                piece = self._scratch.piece(values)
                set_pieces(tensor[rows], [piece._replace(casts=(*piece.casts, tensor.dtype))])
        else:
            self._rewrite(tensor, partial(torch.Tensor.copy_, other=self._read(source)))
        return tensor

    def _writing(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Any other operator that writes to its first argument, or to `out`."""
        target = kwargs.get("out", args[0])

        def call(values: Any) -> Any:
            def given(value: Any) -> Any:
                return values if value is target else self._read(value)

            return func(*tree_map(given, args), **tree_map(given, kwargs))

        if not is_deferred(target):
            if any(map(is_deferred, tree_flatten(target)[0])):
                raise NotImplementedError(f"{func} cannot write to streamed weights")
            return call(target)
        start, stop = deferred.span(target)
        is_random = any(piece.stored is None for piece in pieces_of(target))
        if self._is_loading and func.overloadpacket.__name__ in _RANDOM_IN_PLACE:
            set_pieces(target, [Piece(0, stop - start, None)])
        elif not is_random:
            self._rewrite(target, call)
        return target

    def _rewrite(self, tensor: torch.Tensor, change: Callable[[torch.Tensor], Any]) -> None:
        flat = deferred.read_span(tensor, self._is_loading)
        change(flat.as_strided(tensor.shape, tensor.stride()))
        set_pieces(tensor, [self._scratch.piece(flat)] if flat.any() else [])


def _new(name: str, like: Any, how: dict[str, Any]) -> torch.Tensor | None:
    shape = getattr(like, "shape", like)
    dtype = how.get("dtype") or getattr(like, "dtype", torch.get_default_dtype())
    device = torch.device(how.get("device") or getattr(like, "device", "cpu"))
    if device.type != "cpu" or "out" in how or not is_large(shape, dtype):
        return None
    tensor = deferred.zeros(shape, dtype)
    if name in _RANDOM:
        set_pieces(tensor, [Piece(0, tensor.numel(), None)])
    return tensor
