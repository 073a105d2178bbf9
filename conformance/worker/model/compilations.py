"""Count the graphs that each generation has a backend compile."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from ..protocol.placement import Compilations

if TYPE_CHECKING:
    from .loaded import LoadedModel


class CompilationCounter:
    """Counts over one generation, and by token where a logits processor of ours is in the loop."""

    def __init__(self, read: Callable[[], int | None]) -> None:
        self._read = read
        self._readings = [read() or 0]

    def around(self, processor: Any) -> Any:
        # Not a closure: generate() parses the signature of its `__call__` slowly, at every step.
        self._processor = processor
        return self

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        steered = self._processor(input_ids, scores)  # it reads the scores, so their graph has run
        self._readings.append(self._read() or 0)
        return steered

    def result(self, tokens: int) -> Compilations | None:
        if (total := self._read()) is None:
            return None
        steps = [later > earlier for earlier, later in zip(self._readings, self._readings[1:])]
        return Compilations(
            total - self._readings[0], len(steps) or tokens, sum(steps) if steps else None
        )


def take_compilations(loaded: LoadedModel) -> Compilations | None:
    """Of the generations since the last call, the one that compiled the most graphs."""
    most, loaded.most_compilations = loaded.most_compilations, None
    return most
