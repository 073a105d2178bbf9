"""Report a quantised target's scheme, and hash or save its dequantised matrices."""

from __future__ import annotations

import hashlib
import traceback
from collections import Counter

from ..protocol import wire
from ..protocol.channel import Countdown
from ..protocol.frames import Refusal
from ..protocol.handlers import handles_with_model
from ..protocol.hosts import MATRIX_FILE
from ..protocol.quantisation import DigestMatrices, MatrixHeader, SaveMatrix, Scheme
from ..protocol.records import Floats, to_plain
from ..protocol.verdicts import Blame, Cause
from ..runtime.spool import in_scratch
from ..stacks.quantised_matrices import Matrix
from .loaded import LoadedModel


def scheme_of(loaded: LoadedModel) -> Scheme | None:
    if not loaded.quantised:
        return None
    stack, model = loaded.stack, loaded.model
    compute = stack.computes_in(model)
    return scheme_among(loaded.quantised, compute, stack.kv_cache(model), loaded.head)


def scheme_among(
    matrices: list[Matrix], compute: str, kv_cache: str | None, head: str
) -> Scheme | None:
    """The scheme that most of the matrices have, or None for a float model."""
    if not matrices:
        return None
    kinds = Counter((matrix.rounding, matrix.activations) for matrix in matrices)
    rounding, activations = kinds.most_common(1)[0][0]
    return Scheme(
        **rounding._asdict(),
        activations=activations,
        compute=compute,
        kv_cache=kv_cache,
        head=any(matrix.name == head for matrix in matrices),
        matrices=len(matrices),
        readable=all(matrix.read for matrix in matrices),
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


@handles_with_model(SaveMatrix)
def save_matrix(loaded: LoadedModel, index: int) -> None:
    matrix, values = loaded.quantised[index], _values(loaded, index)
    traits = matrix.name, matrix.rounding, matrix.activations, matrix.is_embedding
    with in_scratch(MATRIX_FILE).open("wb") as file:
        wire.send(file, to_plain(MatrixHeader(*traits, *values.shape)))
        file.write(values.astype("<f4", copy=False).data)


@handles_with_model(DigestMatrices)
def digest_matrices(loaded: LoadedModel) -> str:
    hasher, countdown = hashlib.sha256(), Countdown("reading its matrices", len(loaded.quantised))
    for index, matrix in enumerate(loaded.quantised):
        hasher.update(_values(loaded, index).data)
        traits = ("name", "rounding", "activations", "is_embedding")
        hasher.update(repr({name: getattr(matrix, name) for name in traits}).encode())
        countdown.advance()
    return hasher.hexdigest()
