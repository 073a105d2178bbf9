"""Have a CPU worker compute references. Only one process at a time does so for each model."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from conformance.matrix.cells import CellPlan
from conformance.references.baselines import ModelVariant
from conformance.references.checkpoints import Checkpoints
from conformance.references.cpu_workers import CpuWorkers
from conformance.references.memory_budget import INTERPRETER_BYTES, MemoryNeed, reserving_memory
from conformance.supervisor import environments
from conformance.supervisor.client import Environment
from conformance.supervisor.cores import threads_setting
from conformance.supervisor.errors import WorkerDied, WorkerError
from conformance.supervisor.file_transfer import send_file
from conformance.supervisor.locks import holding, lock_at
from conformance.worker.protocol.artifacts import MeasureArtifact
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.frames import Part, Reply, Request
from conformance.worker.protocol.hosts import MATRIX_FILE, Memory, MemoryFor, UseThreads
from conformance.worker.protocol.loading import LoadForReference, Unload
from conformance.worker.protocol.quantisation import ImportMatrix
from conformance.worker.protocol.software import Software
from conformance.worker.protocol.templates import RenderAfresh
from conformance.worker.protocol.tokenizer import Tokenize, UseTokenizer

_Entry = TypeVar("_Entry")


class _StoredMeanwhile(Exception):
    """Ends the wait for a lock."""


class ReferenceComputer:
    """Computes references, loading a model on first use and freeing it when `working_on` ends."""

    def __init__(self, cache: Path, workers: CpuWorkers, checkpoints: Checkpoints) -> None:
        self._cache = cache
        self._workers = workers
        self._checkpoints = checkpoints
        self._failed: dict[tuple[str, str, Environment, str], WorkerError] = {}
        self._locks = contextlib.ExitStack()
        self._has_lock = self._has_memory = self._has_worked = False
        self._files = ModelFiles()
        self._streamed_in: int | None = None
        self._loaded: tuple[ModelVariant, Environment] | None = None  # what, and in which worker

    @contextlib.contextmanager
    def working_on(self, cell: CellPlan) -> Iterator[None]:
        with self._locks:
            self._has_lock = self._has_memory = self._has_worked = False
            self._loaded = None
            yield
            if self._has_worked:
                self._unload(cell)
        self._workers.end_slurm_jobs()

    def lock_model(self, cell: CellPlan, waiting: Callable[[], None] = lambda: None) -> None:
        """Wait until no other process computes for this model, unless the host has room for all."""
        self._workers.begin_long_work()
        if not (self._has_lock or cell.shares_host):
            name = self._checkpoints.of_reference(cell).digest
            self._locks.enter_context(self._holding(cell, name, waiting))
            self._has_lock = True

    @contextlib.contextmanager
    def turn_for(
        self, cell: CellPlan, name: str, find: Callable[[], _Entry | None]
    ) -> Iterator[_Entry | None]:
        """Wait for the turn to compute an entry. Yields the entry if it was stored meanwhile."""

        def look() -> None:
            if find() is not None:
                raise _StoredMeanwhile

        with contextlib.ExitStack() as locks:
            with contextlib.suppress(_StoredMeanwhile):
                self.lock_model(cell, look)
                if cell.shares_host:
                    locks.enter_context(self._holding(cell, name, look))
            yield find()

    def memory_for(self, cell: CellPlan) -> Memory:
        """The size of the reference's model, and its host's memory. Raises WorkerError."""
        found = self._checkpoints.of_reference(cell)
        memory = self.ask(cell, "", MemoryFor(found.files))
        if found.quantised_by:  # a byte of its files may hold two weights
            return replace(memory, size=replace(memory.size, parameters=2 * memory.size.file_bytes))
        return memory

    def fits_whole(self, cell: CellPlan, copies: int = 1) -> bool:
        """Whether that many copies of the model fit in memory now. It reserves none."""
        try:
            memory = self.memory_for(cell)
            need = MemoryNeed.of(memory.size, cell)
            others = (copies - 1) * (need.whole + INTERPRETER_BYTES)
            return need.streamed_in(memory.free - others, cell.memory_limit) is None
        except WorkerError:  # computing a reference reports it
            return False

    def software(self, cell: CellPlan) -> Software:
        with self.failing_once(cell, "start"):
            return self._workers.software(environments.for_reference(cell), cell.reference_timeout)

    def streams(self, cell: CellPlan) -> bool:
        """Whether the model is streamed. The first call reserves memory. Raises WorkerError."""
        if not self._has_memory:
            with self.failing_once(cell, "memory"):
                self._files = self._checkpoints.float_files(cell)
                reserved = reserving_memory(cell, self._files, self._workers)
                self._streamed_in = self._locks.enter_context(reserved)
            self._has_memory = True
        return self._streamed_in is not None

    def compute(
        self,
        cell: CellPlan,
        what: str,
        variant: ModelVariant,
        request: Request[Reply],
        on_part: Callable[[Part], None] = lambda part: None,
    ) -> Reply:
        def ask(request: Request[Any]) -> Any:
            how = ", streamed from disk" if self._has_memory and self._streamed_in else ""
            return self.ask(cell, f"{cell.id.model}: computing {what}{how}", request, on_part)

        files, self._has_worked = self._checkpoints.of_reference(cell).files, True
        try:
            if isinstance(request, Tokenize | UseTokenizer | RenderAfresh):  # which need no weights
                request = cast(Request[Reply], replace(request, files=files))
            elif isinstance(request, MeasureArtifact) and variant.artifact:
                files = self._checkpoints.with_artifact(cell, variant.artifact).files
                request = cast(Request[Reply], MeasureArtifact(files))
            elif self._loaded != (wanted := (variant, environments.for_reference(cell))):
                self.streams(cell)
                self._loaded = None
                with self.failing_once(cell, f"load in {variant.dtype} with {variant.weights}"):
                    files = self._files
                    if variant.artifact:
                        files = self._checkpoints.float_copy_of(cell, variant.artifact)
                    if cell.threads and not threads_setting(cell.reference.env):
                        ask(UseThreads(cell.threads))
                    ask(LoadForReference(files, variant.dtype, self._streamed_in))
                    for file in variant.matrices:
                        send_file(file, MATRIX_FILE, ask)
                        ask(ImportMatrix())
                    for change in variant.changes:
                        ask(change)
                self._loaded = wanted
            reply: Reply = ask(request)
        except WorkerDied:
            self._loaded = None
            raise
        return reply

    def ask(
        self,
        cell: CellPlan,
        task: str,
        request: Request[Reply],
        on_part: Callable[[Part], None] = lambda part: None,
    ) -> Reply:
        environment = environments.for_reference(cell)
        return self._workers.ask(environment, task, request, cell.reference_timeout, on_part)

    @contextlib.contextmanager
    def failing_once(self, cell: CellPlan, step: str) -> Iterator[None]:
        """A step that failed, perhaps after a long hang, is not tried again for every check.

        Other models and targets get their own try: the fault may lie in this one's settings.
        """
        attempt = (cell.id.model, cell.id.target, environments.for_reference(cell), step)
        if attempt in self._failed:
            raise self._failed[attempt]
        try:
            yield
        except WorkerError as error:
            self._failed[attempt] = error
            raise

    def _holding(
        self, cell: CellPlan, name: str, waiting: Callable[[], None]
    ) -> contextlib.AbstractContextManager[None]:
        def wait() -> None:
            self._workers.wait(f"waiting for the references of {cell.id.model}")
            waiting()

        return holding(lock_at(self._cache / "locks" / name), wait)

    def _unload(self, cell: CellPlan) -> None:
        """Give the memory back before the target needs it."""
        if cell.model.trust_remote_code:  # its code stays imported, and may have patched torch
            self._workers.renew()
        elif self._loaded:
            try:
                self.ask(cell, "", Unload())
            except WorkerError:
                self._workers.renew()
