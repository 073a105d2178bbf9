"""Put a quantised cell's own weights into the reference's model, and measure how far they moved.

Stacks rename, fuse and split matrices, so each block of rows is matched by what it holds.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cosine_similarity

from ...model.loaded import LoadedModel
from ...protocol import wire
from ...protocol.dtypes import ROUNDING_OF_EPSILON
from ...protocol.frames import Refusal
from ...protocol.handlers import handles_with_model
from ...protocol.hosts import MATRIX_FILE
from ...protocol.quantisation import AdoptedDistances, ImportMatrix, MatrixHeader, Rounding
from ...protocol.records import from_plain
from ...protocol.verdicts import Blame, Cause
from ...runtime.torch_dtypes import DTYPES
from ...streaming.deferred import row_blocks
from .rounding import rounded

_ALIKE = 0.5  # a cosine; unrelated rows of a matrix lie near 0, and int4 leaves above 0.8
_ROWS_COMPARED = 8
_BLOCK_ELEMENTS = 1 << 23  # read at a time, since a streamed reference has little memory


def rows_of(module: Any) -> torch.Tensor | None:
    """A view of its matrix with a row for each output, or for each token of an embedding."""
    if type(module).__name__ == "Conv1D":  # GPT-2's linear layer
        return module.weight.data.T
    is_matrix = isinstance(module, (torch.nn.Linear, torch.nn.Embedding))
    return module.weight.data if is_matrix else None


def unshare(module: Any) -> torch.Tensor:
    """Its matrix, safe to write: a head is often tied to an embedding that is not quantised."""
    module.weight = torch.nn.Parameter(module.weight.data.clone())
    return rows_of(module)


@handles_with_model(ImportMatrix)
def import_matrix(loaded: LoadedModel) -> None:
    with open(MATRIX_FILE, "rb") as file:
        matrix: MatrixHeader = from_plain(MatrixHeader, wire.receive(file))
        block_bytes = 4 * matrix.columns * max(1, _BLOCK_ELEMENTS // matrix.columns)
        blocks = (
            torch.tensor(np.frombuffer(data, "<f4").reshape(-1, matrix.columns))
            for data in iter(lambda: file.read(block_bytes), b"")
        )
        _import_rows(loaded, matrix, blocks)


def _import_rows(loaded: LoadedModel, matrix: MatrixHeader, blocks: Iterator[torch.Tensor]) -> None:
    name, ratios = matrix.name, loaded.distances
    modules = dict(loaded.model.named_modules())
    originals = {
        original: rows
        for original, module in modules.items()
        if (rows := rows_of(module)) is not None and rows.shape[1] == matrix.columns
        if isinstance(module, torch.nn.Embedding) == matrix.is_embedding
    }
    if name in originals and len(originals[name]) == matrix.rows:
        originals = {name: originals[name]}
    found = None
    for rest in blocks:
        while len(rest):
            found = found or _source(rest, matrix.rows, originals)
            if found is None:
                problem = f"its matrix {name} matches none of the checkpoint's"
                raise Refusal(problem, Cause.UNREADABLE_WEIGHTS, Blame.STACK)
            original, start = found
            whole: Any = (rows_of if original in ratios else unshare)(modules[original])
            originals[original] = whole  # frees the weights that `unshare` replaced
            block = rest[: len(whole) - start]
            rows = whole[start : (end := start + len(block))]
            ratio = worst_row(block, rows.float(), matrix.rounding)
            ratios[original] = float(np.maximum(ratio, ratios.get(original, 0.0)))  # NaN stays
            rows.copy_(block)
            if matrix.activations:
                loaded.rounded_inputs[original] = matrix.activations
            rest = rest[len(block) :]
            # Searching reads every matrix, so the next block continues where this one ended.
            found = (original, end) if end < len(whole) else None


@handles_with_model(AdoptedDistances)
def adopted_distances(loaded: LoadedModel) -> dict[str, float]:
    return loaded.distances


def _source(
    rest: torch.Tensor, rows_in_all: int, originals: dict[str, torch.Tensor]
) -> tuple[str, int] | None:
    """The name of the checkpoint's matrix, and the row of it, at which `rest` begins."""
    if [len(rows) for rows in originals.values()] == [rows_in_all]:
        return next(iter(originals)), 0  # the only candidate, even if its values differ much

    def likeness(place: tuple[str, int], rows: int = _ROWS_COMPARED) -> float:
        theirs = originals[place[0]][place[1] :][: min(rows, len(rest))]
        return float(cosine_similarity(theirs.flatten().float(), rest[: len(theirs)].flatten(), 0))

    best = max(((name, 0) for name in originals), key=likeness, default=None)
    if best is not None and not likeness(best) > _ALIKE:  # a piece from a matrix's middle
        places = ((name, _most_similar_row(rows, rest[:1])) for name, rows in originals.items())
        best = max(places, key=likeness)
    return best if best is not None and likeness(best, len(rest)) > _ALIKE else None


def _most_similar_row(rows: torch.Tensor, row: torch.Tensor) -> int:
    cosines = [cosine_similarity(rows[block].float(), row) for block in row_blocks(rows)]
    return int(torch.cat(cosines).argmax())


def worst_row(
    found: torch.Tensor, original: torch.Tensor, rounding: Rounding, by_median: bool = False
) -> float:
    def size(errors: torch.Tensor) -> torch.Tensor:
        return errors.abs().median(1).values if by_median else errors.norm(dim=1)

    due = size(rounded(original, rounding) - original)
    if rounding.format in DTYPES:  # the checkpoint may hold that very dtype
        epsilon = torch.finfo(DTYPES[rounding.format]).eps
        due = due.maximum(ROUNDING_OF_EPSILON * epsilon * size(original))
    # A row that happens to round well is held to the usual distance.
    due = due.clamp(min=max(float(due.square().mean().sqrt()), 1e-12))
    ratio = float((size(found - original) / due).max())
    return ratio if not by_median or found.isfinite().all() else np.nan
