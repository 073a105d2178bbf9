"""Compute references in the background, so that they are stored before a check needs them."""

import contextlib
import threading
from collections.abc import Callable, Iterable

from conformance.matrix.cells import CellPlan
from conformance.references.questions import first_kinds
from conformance.references.service import ReferenceService

Step = Callable[[str], None]
MakeService = Callable[[Step], ReferenceService]  # from its `progress`


class _Stopped(Exception):
    pass


class Prefetcher:
    """A background thread with a reference service of its own."""

    def __init__(
        self,
        make_service: MakeService,
        work: Callable[[ReferenceService, Step], None],
        progress: Step = lambda text: None,
    ) -> None:
        """`work` is given a function to call now and then, which ends the thread after `stop`."""
        self._stopping = False
        self._error: Exception | None = None
        self._progress = progress
        self._service = make_service(self._step)
        self._thread = threading.Thread(target=self._work, args=(work,), daemon=True)
        self._thread.start()

    @classmethod
    def of_cells(
        cls,
        make_service: MakeService,
        cells: Iterable[tuple[CellPlan, list[str]]],
        is_awaited: bool,
    ) -> "Prefetcher":
        """If a first verdict `is_awaited`, its references come first, for one more load.

        An error is left to the cell, which meets the same one when it runs.
        """

        def prepare(service: ReferenceService, step: Step) -> None:
            for cell, kinds in cells:
                step("")
                if is_awaited:
                    service.prepare(cell, kinds, first_kinds(kinds))
                service.prepare(cell, kinds)

        return cls(make_service, prepare)

    def wait(self) -> None:
        """Raises what the work raised."""
        while self._thread.is_alive():
            self._thread.join(0.2)  # Windows would not hear Ctrl-C in one long wait
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._stopping = True
        self._service.close()
        self._thread.join(5)

    def _step(self, text: str) -> None:
        if self._stopping:
            raise _Stopped
        self._progress(text)

    def _work(self, work: Callable[[ReferenceService, Step], None]) -> None:
        try:
            with contextlib.closing(self._service):
                work(self._service, self._step)
        except Exception as error:
            self._error = error
