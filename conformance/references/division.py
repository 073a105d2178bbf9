"""Plan how this host's cores and memory are divided among cells that can run side by side."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from conformance.matrix.cells import CellPlan
from conformance.references.memory_budget import INTERPRETER_BYTES
from conformance.supervisor.client import Environment, Worker
from conformance.supervisor.cores import FEW_CORES, threads_setting, usable_cores
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.hosts import MemoryFor

FILLING_BYTES = INTERPRETER_BYTES + 100_000_000  # a reference's worker with a miniature
RUNNING_BYTES = 2 * FILLING_BYTES + 100_000_000  # that, a target's worker, and pytest
_MINIATURE_CASES_FOR_A_PROCESS = 16  # fewer take less time than its imports do
_MOST_REAL_MODELS = 16  # at once; they share the memory's bandwidth
_USED_MEMORY = 0.8  # of what is free, since a model's need is an estimate


class Job(NamedTuple):
    """Work that stays in one process: one of its cells, and how many cases it has."""

    cell: CellPlan
    cases: int


@dataclass(frozen=True)
class Division:
    """How many processes work at once, and what the models in them may take."""

    processes: int
    cores: int
    memory: int  # in bytes, for the models alone
    share: int  # the cores of a real model, unless its size asks for more
    users_threads: int | None  # of each worker, if the user has set them
    is_chosen: bool  # with `-n`, so that only memory may keep a process waiting


def is_real(cell: CellPlan) -> bool:
    return not cell.model.is_miniature or cell.model.is_wide


def has_local_references(cell: CellPlan) -> bool:
    return not (cell.target.launcher or cell.reference.launcher)


def can_share(cell: CellPlan) -> bool:
    """Only stock torch on this host's CPU. Other stacks and servers choose their own threads."""
    target = cell.target
    stack = target.declaration
    is_stock = stack.reuses_worker and not (stack.is_live or target.imports)
    return is_stock and target.kind == "cpu" and target.cards == 1 and has_local_references(cell)


def useful_processes(jobs: Sequence[Job]) -> int:
    """How many would repay their start, on this host's cores. It starts no worker."""
    real, miniature = _processes_by_kind(jobs)
    if real + miniature < 2 or (cores := usable_cores()) <= FEW_CORES:
        return 1
    return max(1, min(real + miniature, cores // (threads_setting(os.environ) or 1)))


def divide(jobs: Sequence[Job], process_bytes: int, chosen: int | None = None) -> Division | None:
    """`chosen` fixes the number of processes. None if there is nothing to divide."""
    real, miniature = _processes_by_kind(jobs)
    processes = chosen or useful_processes(jobs)
    if not jobs or (processes == 1 and not (real and usable_cores() > FEW_CORES)):
        return None
    if (free := _free_memory()) is None:
        return None
    cores = usable_cores()
    memory = min(int(_USED_MEMORY * free), jobs[0].cell.memory_limit or free)
    threads = threads_setting(os.environ)
    if chosen:
        busy = min(chosen, len(jobs))
        cores = max(cores, busy * (threads or 1)) if busy > 1 else cores
        share = cores // busy
    else:
        for_processes = memory // 2 if real else memory * 3 // 4  # the rest is for the models
        processes = max(1, min(processes, for_processes // process_bytes))
        for_miniatures = min(miniature, max(1, cores // 4))
        share = (cores - for_miniatures) // min(real or 1, processes) if processes > 1 else cores
    left = max(0, memory - processes * process_bytes)
    return Division(processes, cores, left, max(share, 1), threads, (chosen or 1) > 1)


def _processes_by_kind(jobs: Sequence[Job]) -> tuple[int, int]:
    """Those that real models could use, and those that miniatures could."""
    small = [job.cases for job in jobs if not is_real(job.cell)]
    real = min(len(jobs) - len(small), _MOST_REAL_MODELS)
    return real, min(len(small), sum(small) // _MINIATURE_CASES_FOR_A_PROCESS)


def _free_memory() -> int | None:
    """A worker knows the limits of a container or a Slurm job. It needs no torch for that."""
    try:
        with Worker(Environment.of(None, os.environ)) as worker:
            return worker.ask(MemoryFor(ModelFiles()), 60).free
    except WorkerError:
        return None
