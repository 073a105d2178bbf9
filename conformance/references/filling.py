"""Fill the store for a whole matrix, on a host that need not have its targets."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from conformance.catalogue import CHECKS
from conformance.history.signatures import grouped
from conformance.matrix.cells import CellPlan, Matrix
from conformance.references.acceptance import accept_answers
from conformance.references.division import (
    FILLING_BYTES,
    Division,
    Job,
    divide,
    has_local_references,
    is_real,
    useful_processes,
)
from conformance.references.host_shares import HostShare, on_cores, workers_start_with_one_thread
from conformance.references.prefetcher import Prefetcher, Step
from conformance.references.questions import SOFTWARE
from conformance.references.service import ReferenceService, ServedReference
from conformance.references.store import cache_folder
from conformance.references.tally import Tally
from conformance.results.wording.pace import is_due_a_step
from conformance.results.wording.text import one_line
from conformance.supervisor import environments
from conformance.supervisor.client import Environment, Worker
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.software import Fingerprint


class _Work(NamedTuple):
    cell: CellPlan
    kinds: list[str]  # of reference
    cases: int


def fill(
    matrix: Matrix, show: Callable[[str], None], accept: bool = False, processes: int | None = None
) -> bool:
    """Returns whether every reference is now stored and, with `accept`, also marked trusted.

    `processes` is how many models are worked on at once. By default that suits the host.
    """
    filling = _Filling(matrix, show)
    with contextlib.closing(filling.new_service(filling.step)) as service:
        work = list(filling.work())
        done = filling.add_side_by_side(work, processes)
        for cell, kinds, _ in work:
            if cell.id.model not in done:
                filling.add(service, cell, kinds)
        if accept:
            cells = list(filling.with_software.values())
            filling.is_whole &= accept_answers(service, cells, filling.say)
    show(f"References: {filling.tally}")
    show(f"Cache:      {cache_folder()}")
    return filling.is_whole and all(each.lookup.has_kept_all for each in filling.services)


class _Filling:
    """Its methods may be called from several threads, each with a service of its own."""

    def __init__(self, matrix: Matrix, show: Callable[[str], None]) -> None:
        self.tally = Tally()
        self.is_whole = True
        self.services: dict[ReferenceService, int] = {}  # and how many references each computed
        self.with_software: dict[tuple[str, ...], CellPlan] = {}
        self._matrix = matrix
        self._show = show
        self._said: set[str] = set()
        self._last_said = time.monotonic()
        self._is_here: dict[Environment, bool] = {}
        self._lock = threading.Lock()

    def new_service(self, progress: Step) -> ReferenceService:
        def count(served: ServedReference) -> None:
            with self._lock:
                self.tally.add(served)
                self.services[service] += served.is_new

        service = ReferenceService(cache_folder(), progress, self.say, count)
        self.services[service] = 0
        return service

    def work(self) -> Iterator[_Work]:
        for planned in self._matrix.cells.values():
            asked = filter(planned.has_case, self._matrix.document.checks)
            if checks := [each for each in asked if not planned.why_excluded(each)]:
                named = (CHECKS[check].reference for check in checks if check in CHECKS)
                kinds, cell = list(dict.fromkeys(filter(None, named))), self._on_this_host(planned)
                if SOFTWARE in kinds and cell is planned:  # accept only the target's own Python
                    self.with_software[(cell.id.model, cell.id.target, *kinds)] = cell
                yield _Work(cell, kinds, len(checks))

    def add(self, service: ReferenceService, cell: CellPlan, kinds: list[str]) -> None:
        before = self.services[service]
        errors = service.prepare(cell, kinds, is_for_copying=True).errors
        if (new := self.services[service] - before) and not errors:
            self.say(f"{cell.id.model} {cell.id.dtype}: {new} computed")
        for error in errors:
            self.is_whole = False
            self.say(f"ERROR {cell.id.model}: {error}")

    def add_side_by_side(self, work: list[_Work], chosen: int | None) -> set[str]:
        """Returns the models that it has done: none, if the host or the work is too small."""
        # A model's cells keep their order, as `software` may trust the Python that answers first.
        by_model = grouped(work, lambda each: each.cell.id.model)
        models = [each for each in by_model if all(has_local_references(w.cell) for w in each)]
        jobs = [Job(each[0].cell, sum(w.cases for w in each)) for each in models]
        count = useful_processes(jobs) if chosen is None else min(chosen, len(jobs))
        division = divide(jobs, FILLING_BYTES, chosen and count) if count > 1 else None
        if division is None or division.processes == 1:
            return set()
        self.say(f"Working on {division.processes} models at once, on {division.cores} cores.")
        self._in_threads(sorted(models, key=lambda each: not is_real(each[0].cell)), division)
        return {job.cell.id.model for job in jobs}

    def _in_threads(self, models: list[list[_Work]], division: Division) -> None:
        left = iter(models)

        def next_model() -> list[_Work] | None:
            with self._lock:
                return next(left, None)

        def work(service: ReferenceService, step: Step) -> None:
            share = HostShare(division, Path(folder), service, step, service.close)
            with contextlib.closing(share):
                while cells := next_model():
                    size, (cores, _) = share.take(cells[0].cell, copies=1)
                    for cell, kinds, _ in cells:
                        self.add(service, on_cores(division, cell, size, cores), kinds)

        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            stack.enter_context(workers_start_with_one_thread())
            threads = []
            for _ in range(division.processes):
                threads.append(Prefetcher(self.new_service, work, self.step))
                stack.callback(threads[-1].stop)
            for thread in threads:
                thread.wait()

    def _on_this_host(self, cell: CellPlan) -> CellPlan:
        """Use the running Python in place of a target's that does not start on this host."""
        target, reference = cell.target, cell.reference
        environment = environments.for_files(target)
        if environment not in self._is_here:
            self._is_here[environment] = self._starts(environment, cell.reference_timeout)
        if self._is_here[environment]:
            return cell
        self.say(f"The Python of {cell.id.target} does not start here, so the current one is used.")
        if (reference.launcher or []) == target.launcher:
            python = None if reference.python == target.python else reference.python
            reference = reference.model_copy(update={"python": python, "launcher": []})
        target = target.model_copy(update={"python": None, "launcher": []})
        return replace(cell, target=target, reference=reference)

    def _starts(self, environment: Environment, timeout: float) -> bool:
        try:
            with Worker(environment) as worker:
                worker.ask(Fingerprint(), timeout, self.step)
        except WorkerError:
            return False
        return True

    def step(self, text: str) -> None:
        if text and is_due_a_step(self._last_said):
            self.say(text, indent="  ")

    def say(self, text: str, indent: str = "") -> None:
        with self._lock:
            if text not in self._said:
                self._said.add(text)
                self._last_said = time.monotonic()
                self._show(indent + one_line(self._matrix.scrubber.text(text), 1000))
