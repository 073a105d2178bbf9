"""Multiply by a deferred matrix, casting a tile at a time so that it stays in the CPU's cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from .deferred import read, sole_piece

_TILE_ELEMENTS = 1 << 21
_WIDEST_TILE = 1024
_FEW_ROWS = 64


@dataclass(eq=False)
class Product:
    """`rows @ weight + bias`, and its result once it has one."""

    rows: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    result: torch.Tensor | Exception | None = None


def multiply(products: list[Product]) -> list[torch.Tensor]:
    """All by the same weight, which is read once."""
    weight = products[0].weight
    # In half precision a row's rounding may depend on its neighbours, so those stay apart.
    if len(products) == 1 or weight.dtype != torch.float32:
        return _tile_by_tile(products)
    (joined,) = _tile_by_tile([Product(torch.cat([each.rows for each in products]), weight)])
    parts = joined.split([len(each.rows) for each in products])
    return [part if p.bias is None else part.add_(p.bias) for p, part in zip(products, parts)]


def _tile_by_tile(products: list[Product]) -> list[torch.Tensor]:
    weight = products[0].weight
    results = [each.rows.new_empty(len(each.rows), weight.shape[1]) for each in products]
    # Half precision sums in fp32 and is rounded once, as it is stored in the result.
    wide = torch.promote_types(weight.dtype, torch.float32)
    inputs = [each.rows.to(wide) for each in products]
    for columns, stored in _tiles(weight, max(map(len, inputs))):
        tile = stored.to(wide)
        for each, rows, result in zip(products, inputs, results):
            if each.bias is None and len(rows) <= _FEW_ROWS:
                result[:, columns] = torch.mm(tile.T, rows.T).T  # a quarter faster
            elif each.bias is None:
                result[:, columns] = torch.mm(rows, tile)
            else:
                result[:, columns] = torch.addmm(each.bias[columns].to(wide), rows, tile)
    return results


def _tiles(weight: torch.Tensor, rows: int) -> Iterator[tuple[slice, torch.Tensor]]:
    found = sole_piece(weight)
    dtypes = {found[1].dtype, *found[0].casts} if found else set()
    is_one_cast = len(dtypes) == 2 and found is not None and found[1].dtype != weight.dtype
    # With nothing to cast there is no gain, and across pieces each tile would span them all.
    is_whole = dtypes == {torch.float32} if found else weight.stride(0) != 1
    # Each tile reads all rows again, so many rows want wide tiles.
    width = max(_TILE_ELEMENTS // len(weight), min(2 * rows, _WIDEST_TILE), 16) // 16 * 16
    width = weight.shape[1] if is_whole else width
    buffer = None  # one for all tiles, as new memory is slow to touch
    for start in range(0, weight.shape[1], width):
        columns = slice(start, start + width)
        if found is None:
            yield columns, read(weight[:, columns])
        elif is_one_cast and buffer is not None and start + width <= weight.shape[1]:
            yield columns, buffer.copy_(found[1][:, columns])
        else:
            yield columns, (buffer := found[0].cast(found[1][:, columns]))
