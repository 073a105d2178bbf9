"""Give each CPU cell of this process its share of the host, and use what it can spare."""

from collections.abc import Callable

from conformance.execution.record.events import RunEvents
from conformance.execution.record.shared_state import SharedRunState
from conformance.matrix.cells import CellPlan
from conformance.references.division import Division
from conformance.references.host_shares import HostShare, on_cores
from conformance.references.prefetcher import MakeService, Prefetcher
from conformance.references.questions import first_kinds
from conformance.references.service import ReferenceService
from conformance.supervisor.errors import TakesLong

_COPIES = 2  # of a model in memory: the target's and the reference's


class CellShares:
    """Holds the share of the running cell, and the worker that computes ahead for that cell."""

    def __init__(
        self,
        division: Division,
        shared: SharedRunState,
        service: ReferenceService,
        make_service: MakeService,
        events: RunEvents,
        end_workers: Callable[[], None],
    ) -> None:
        self.division, self._service, self._make_service = division, service, make_service
        self._share = HostShare(division, shared.folder, service, events.step, end_workers)
        self._prefetcher: Prefetcher | None = None

    def enter(self, cell: CellPlan, kinds: list[str]) -> CellPlan:
        """Wait for the cell's share. Returns the plan with which the cell runs in it."""
        size, (cores, spare) = self._share.take(cell, _COPIES)
        whole = on_cores(self.division, cell, size, cores)
        if not (spare and self._lacks_references(whole, kinds)):
            return whole
        ahead = on_cores(self.division, cell, size, spare)
        self._prefetcher = Prefetcher.of_cells(self._make_service, [(ahead, kinds)], True)
        return on_cores(self.division, cell, size, cores - spare)

    def leave(self) -> None:
        if prefetcher := self._prefetcher:
            self._prefetcher = None
            prefetcher.stop()
        self._share.close()

    def _lacks_references(self, cell: CellPlan, kinds: list[str]) -> bool:
        """The first kinds are needed at once, so a second worker could not get ahead with those."""
        if first_kinds(kinds) == kinds or self._service.only_stored:
            return False
        try:
            with self._service.only_quick_work(float("inf")):
                self._service.prepare(cell, kinds)
        except TakesLong:
            return True
        return False
