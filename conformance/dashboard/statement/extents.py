"""Name many cells and cases briefly, and without leaving one out."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from conformance.history.nights import Key

Cell = tuple[str, str]  # model and dtype


class Extent(NamedTuple):
    """Each of these checks, in each of these cells."""

    checks: list[str]
    where: str


def listed(names: Iterable[str]) -> str:
    *first, last = list(dict.fromkeys(names))
    return f"{', '.join(first)} and {last}" if first else last


def where(cells: Collection[Cell], among: Collection[Cell]) -> str:
    """Such as `llama and qwen in bf16; glm in bf16 and fp16`."""
    if len(among) > 1 and set(cells) == set(among):
        return "every model and dtype"
    dtypes: dict[str, list[str]] = {}
    for model, dtype in cells:
        dtypes.setdefault(model, []).append(dtype)
    models: dict[tuple[str, ...], list[str]] = {}
    for model, its in dtypes.items():
        models.setdefault(tuple(its), []).append(model)
    everyone = {model for model, _ in among}
    return "; ".join(
        f"{'every model' if len(names) > 1 and set(names) == everyone else listed(names)} in "
        + listed(its)
        for its, names in models.items()
    )


def extents(keys: Iterable[Key], among: Collection[Cell]) -> list[Extent]:
    checks: dict[Cell, list[str]] = {}
    for model, dtype, check in keys:
        checks.setdefault((model, dtype), []).append(check)
    cells: dict[tuple[str, ...], list[Cell]] = {}
    for cell, its in checks.items():
        cells.setdefault(tuple(its), []).append(cell)
    return [Extent(list(its), where(alike, among)) for its, alike in cells.items()]
