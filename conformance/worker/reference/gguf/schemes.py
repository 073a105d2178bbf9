"""What a GGUF file's header says of its quantisation."""

from __future__ import annotations

from collections import Counter

from ...checkpoints.gguf_header import Header
from ...checkpoints.gguf_types import GgmlType
from ...protocol.quantisation import Scheme

_LEAST_SHARE = 0.05  # of the parameters, for a type to give the file its name


def _shares(header: Header) -> Counter[GgmlType]:
    """The parameters that matrices have in each type."""
    counts: Counter[GgmlType] = Counter()
    for tensor in header.tensors.values():
        if len(tensor.shape) > 1:
            counts[tensor.type] += tensor.count
    return counts


def _main_type(header: Header) -> GgmlType:
    """The one with the fewest bits. In Q4_K_M, most matrices may have more than four."""
    counts = _shares(header)
    least = _LEAST_SHARE * sum(counts.values())
    common = (kind for kind, count in counts.items() if count >= least)
    return min(common, key=lambda kind: (kind.weights.bits, -counts[kind]))


def float_dtype_of(header: Header) -> str | None:
    """None if any matrix is quantised."""
    is_float = all(kind.is_float for kind in _shares(header))
    return _main_type(header).weights.format if is_float else None


def scheme_of(header: Header) -> Scheme | None:
    """With ggml's own arithmetic."""
    if float_dtype_of(header):
        return None
    main, names = _main_type(header), [kind.name for kind, _ in _shares(header).most_common()]
    return Scheme(*main.weights, main.inputs, "fp32", "fp16", head=True, stored_as=names)
