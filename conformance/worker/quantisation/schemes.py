"""What a quantised target tells of its weights."""

from __future__ import annotations

import hashlib
import traceback
from collections import Counter

from ..model.loading import LoadedModel
from ..protocol import Blame, Cause, Floats, MatrixValues, Refusal, Scheme
from ..runtime.channel import Countdown

_BLOCK_ELEMENTS = 1 << 23


def scheme_of(loaded: LoadedModel) -> Scheme | None:
    """The scheme of most of its matrices; None for a float model."""
    if not loaded.quantised:
        return None
    kinds = Counter((matrix.rounding, matrix.activations) for matrix in loaded.quantised)
    rounding, activations = kinds.most_common(1)[0][0]
    return Scheme(
        **rounding._asdict(),
        activations=activations,
        compute=loaded.stack.computes_in(loaded.model),
        kv_cache=loaded.stack.kv_cache(loaded.model),
        head=any(matrix.name == loaded.head for matrix in loaded.quantised),
        matrices=len(loaded.quantised),
        readable=all(matrix.read for matrix in loaded.quantised),
    )


def _values(loaded: LoadedModel, index: int) -> Floats:
    matrix = loaded.quantised[index]
    assert matrix.read is not None
    try:
        return matrix.read().contiguous().numpy()
    except Exception as error:
        traceback.print_exc()
        problem = f"its matrix {matrix.name} cannot be read ({type(error).__name__}: {error})"
        raise Refusal(problem, Cause.UNREADABLE_WEIGHTS, Blame.STACK) from None


def read_matrix(loaded: LoadedModel, index: int, first_row: int = 0) -> MatrixValues:
    """Blocks are asked for in order."""
    matrix = loaded.quantised[index]
    values = loaded.matrix_in_transit if first_row else _values(loaded, index)
    block = values[first_row : first_row + max(1, _BLOCK_ELEMENTS // values.shape[1])]
    loaded.matrix_in_transit = values if first_row + len(block) < len(values) else None
    traits = matrix.rounding, matrix.activations, matrix.is_embedding
    return MatrixValues(matrix.name, *traits, block, first_row, len(values))


def digest_matrices(loaded: LoadedModel) -> str:
    hasher, countdown = hashlib.sha256(), Countdown("reading its matrices", len(loaded.quantised))
    for index, matrix in enumerate(loaded.quantised):
        hasher.update(_values(loaded, index).data)
        traits = ("name", "rounding", "activations", "is_embedding")
        hasher.update(repr({name: getattr(matrix, name) for name in traits}).encode())
        countdown.advance()
    return hasher.hexdigest()
