"""Compute references in the background, so that they are in the store when a card wants them."""

import contextlib
import threading
from collections.abc import Callable, Iterable

from conformance.matrix.cells import CellPlan
from conformance.references.library import Library

MakeLibrary = Callable[[Callable[[str], None]], Library]  # from its `progress`


class _Stopped(Exception):
    pass


class Ahead:
    def __init__(
        self, make_library: MakeLibrary, cells: Iterable[tuple[CellPlan, list[str]]]
    ) -> None:
        self._stopping = False
        self._library = make_library(self._go_on)
        self._thread = threading.Thread(target=self._work, args=(cells,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._library.close()
        self._thread.join(5)

    def _go_on(self, step: str) -> None:
        if self._stopping:
            raise _Stopped

    def _work(self, cells: Iterable[tuple[CellPlan, list[str]]]) -> None:
        # Whatever goes wrong here goes wrong again for the cell itself, which reports it.
        with contextlib.suppress(Exception), contextlib.closing(self._library):
            for cell, kinds in cells:
                self._go_on("")
                self._library.prepare(cell, kinds)
