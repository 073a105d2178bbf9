"""Decide, before any work starts, whether a reference's model is loaded whole or streamed."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from conformance.matrix.cells import CellPlan
from conformance.references.cpu_workers import CpuWorkers
from conformance.supervisor import environments
from conformance.supervisor.errors import WorkerRefused
from conformance.supervisor.locks import holding, host_lock
from conformance.worker.protocol.checkpoints import ModelFiles, ModelSize
from conformance.worker.protocol.hosts import MemoryFor
from conformance.worker.protocol.verdicts import Cause

INTERPRETER_BYTES = 400_000_000  # Python, torch and transformers
_TILE_BYTES = 8_000_000
_USUAL_TOKENS = 512  # every shipped prompt but those of `long` is shorter
_LARGE = 1 / 16  # of the host's memory; such models are loaded one at a time


class MemoryNeed(NamedTuple):
    """The bytes that a reference takes, besides the interpreter's."""

    whole: int
    streamed: int  # at the least

    @classmethod
    def of(cls, size: ModelSize, cell: CellPlan) -> "MemoryNeed":
        longest = max(*cell.lengths, _USUAL_TOKENS)
        return cls(
            int(4.4 * size.parameters) + longest * size.token_bytes,
            _TILE_BYTES + _USUAL_TOKENS * size.token_bytes,
        )

    def streamed_in(self, free: int, limit: int | None) -> int | None:
        """The bytes that a streamed model has for activations; None if it fits whole.

        Raises WorkerRefused.
        """
        if self.whole + INTERPRETER_BYTES <= min(free, limit or free):
            return None
        room = free - INTERPRETER_BYTES
        if limit and limit < room:
            if self.streamed <= limit:
                return max(limit - INTERPRETER_BYTES, min(limit, INTERPRETER_BYTES))
            lack = f"CONFORMANCE_MEMORY allows {limit / 1e9:,.3f} GB: raise it"
        elif self.streamed <= room:
            return room
        else:
            lack = (
                f"its host has {max(0, room) / 1e9:,.3f} GB to spare: free some, set "
                "`reference.launcher` to a larger host, or copy the cache of one that ran "
                "`conformance references`"
            )
        raise WorkerRefused(
            f"Even streamed, the reference needs {self.streamed / 1e9:,.3f} GB of memory, and "
            f"{lack}.",
            cause=Cause.OUT_OF_MEMORY,
        )


@contextlib.contextmanager
def reserving_memory(
    cell: CellPlan, files: ModelFiles, cpu_workers: CpuWorkers
) -> Iterator[int | None]:
    """Reserve memory for the reference until the block ends. Yields `MemoryNeed.streamed_in`."""
    environment = environments.for_reference(cell)
    task = f"waiting for memory for the reference of {cell.id.model}"
    measure = partial(cpu_workers.ask, environment, "", MemoryFor(files), cell.reference_timeout)
    memory = measure()
    need = MemoryNeed.of(memory.size, cell)
    with contextlib.ExitStack() as stack:
        # Streamed models take the lock too, or they would evict each other from the page cache.
        # A cell that shares the host has its memory already, as part of its share.
        if need.whole > _LARGE * memory.total and not cell.shares_host:
            host = cpu_workers.worker(environment).host
            stack.enter_context(
                holding(host_lock(f"memory-{host}"), lambda: cpu_workers.progress(task))
            )
            memory = measure()
        yield need.streamed_in(memory.free, cell.memory_limit)
