"""Take a cell's share of this host, and wait while other cells have it.

The host has a lock for each core, which also stands for an equal part of the memory. A process
waits for locks only while it holds no other, so none can wait for ever.
"""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock

from conformance.matrix.cells import CellPlan
from conformance.references.division import FILLING_BYTES, Division, is_real
from conformance.references.memory_budget import MemoryNeed
from conformance.references.service import ReferenceService
from conformance.supervisor.cores import THREADS, threads_setting
from conformance.supervisor.errors import WorkerError
from conformance.supervisor.locks import POLL_SECONDS, holding, lock_at, try_to_take
from conformance.worker.protocol.checkpoints import ModelSize

_PARAMETERS_FOR_A_THREAD = 100_000_000
_GAINS_FROM_THREADS = 20_000_000  # parameters
_SHARING_SLOWS = 2  # at the most, through the memory's bandwidth and the clock rate


class Share(NamedTuple):
    """The cores that a cell holds, and those of them that it could spare for its references."""

    cores: int
    spare: int = 0


def share_for(division: Division, cell: CellPlan, size: ModelSize, copies: int) -> Share:
    """For a cell that has so many `copies` of its model in memory at once."""
    users = threads_of_user(division, cell)
    useful = users or max(1, size.parameters // _PARAMETERS_FOR_A_THREAD)
    need = MemoryNeed.of(size, cell).whole
    if not size.parameters or copies * need > division.memory:
        return Share(division.cores)
    cores = max(_least_cores(division, cell), 1 if division.is_chosen else useful)
    cores = max(cores, math.ceil(division.cores * copies * need / division.memory))
    if 2 * cores > division.cores:  # too little is left for another like it
        cores = division.cores if cores > division.share else cores
    spare = users or cores // 3
    has_room = (copies + 1) * need + FILLING_BYTES <= division.memory * cores / division.cores
    can_spare = is_real(cell) and has_room and useful <= spare <= cores // 2
    return Share(cores, spare if can_spare else 0)


def threads_of_user(division: Division, cell: CellPlan) -> int | None:
    own = (threads_setting(cell.target.env), threads_setting(cell.reference.env))
    return max(filter(None, own), default=division.users_threads)


def on_cores(division: Division, cell: CellPlan, size: ModelSize, cores: int) -> CellPlan:
    """The cell with its threads, and with time-outs that allow for the cores that it lacks."""
    threads = None if division.users_threads else cores  # an `env` overrides it for its own worker
    if cores == division.cores:
        return replace(cell, threads=threads)
    is_slower = threads and size.parameters >= _GAINS_FROM_THREADS
    longer = _SHARING_SLOWS * (math.ceil(division.cores / cores) if is_slower else 1)
    return replace(
        cell,
        threads=threads,
        shares_host=True,
        timeout=cell.timeout * longer,
        reference_timeout=cell.reference_timeout * longer,
    )


@contextlib.contextmanager
def workers_start_with_one_thread() -> Iterator[None]:
    """For a time in which every cell gets its threads from `on_cores`."""
    if threads_setting(os.environ):
        yield
        return
    os.environ[THREADS] = "1"
    try:
        yield
    finally:
        del os.environ[THREADS]


class HostShare:
    """The part of the host that one process, or one thread, holds for its current cell."""

    def __init__(
        self,
        division: Division,
        folder: Path | None,
        service: ReferenceService,
        progress: Callable[[str], None],
        end_workers: Callable[[], None],
    ) -> None:
        """With no `folder` for the locks, nothing else wants the host."""
        self._division, self._folder, self._service = division, folder, service
        self._progress, self._end_workers = progress, end_workers
        self._held: list[BaseFileLock] = []

    def take(self, cell: CellPlan, copies: int) -> tuple[ModelSize, Share]:
        """Give up the last cell's share, and wait for this cell's."""
        self._take(cell, _least_cores(self._division, cell))
        size = self._size(cell)  # which may download the model, or build it
        share = share_for(self._division, cell, size, copies)
        is_tight = copies * MemoryNeed.of(size, cell).whole > self._division.memory
        if self._folder and is_tight:
            with contextlib.suppress(OSError):
                (self._folder / "memory-is-tight").touch()
        if share.cores > len(self._held):
            self._take(cell, share.cores)
        return size, share

    def close(self) -> None:
        while self._held:
            self._held.pop().release()

    def _take(self, cell: CellPlan, count: int) -> None:
        self.close()
        if (folder := self._folder) is None:
            return

        def waiting() -> None:
            self._progress(f"{cell.id}: waiting for cores or memory that other cells have")
            if (folder / "memory-is-tight").exists():  # a model needs what our idle workers hold
                self._end_workers()

        free = [lock_at(folder / f"core-{at}") for at in range(self._division.cores)]
        # Only one process gathers at a time, or small shares could keep a large one waiting.
        with holding(lock_at(folder / "turn"), waiting), contextlib.suppress(WorkerError):
            while True:
                for lock in free:
                    if len(self._held) < count and not lock.is_locked and try_to_take(lock):
                        self._held.append(lock)
                if len(self._held) == count:
                    return
                waiting()
                time.sleep(POLL_SECONDS)

    def _size(self, cell: CellPlan) -> ModelSize:
        try:
            return self._service.computer.memory_for(cell).size
        except WorkerError:
            # The cell will report that error, unless the store alone serves it. Its size is then
            # unknown, so it takes the whole host.
            return ModelSize(parameters=0 if self._service.only_stored else 1)


def _least_cores(division: Division, cell: CellPlan) -> int:
    usual = division.share if is_real(cell) or division.processes == 1 else 1
    return min(division.cores, max(usual, threads_of_user(division, cell) or 1))
