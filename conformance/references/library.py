"""Answers a cell's questions from the store, and has a worker compute what is not there."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.matrix.cells import CellPlan
from conformance.oracle.trace import Expected
from conformance.references.checkpoints import Checkpoints
from conformance.references.digests import digest_of, worker_digest
from conformance.references.helpers import Helpers
from conformance.references.questions import Question, question
from conformance.references.store import Store
from conformance.supervisor import environments
from conformance.supervisor.trouble import Died, Trouble


@dataclass(frozen=True)
class Reference:
    digest: str
    paths: list[Expected]
    facts: dict[str, Any]  # the worker's whole answer


class Library:
    def __init__(
        self, cache: Path, progress: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        self._helpers = Helpers(progress)
        self._store = Store(cache / "references", warn)
        self._failed: dict[tuple[str, str, str], Trouble] = {}
        self._held: str | None = None  # the dtype in which the current cell's model is loaded
        self.checkpoints = Checkpoints(cache, self._helpers, warn)
        self.computed = 0
        self.found: set[str] = set()
        self._seen: set[str] = set()

    def references(self, cell: CellPlan, kinds: Iterable[str]) -> dict[str, Reference | Trouble]:
        """All truths first, then all controls, so that the model is loaded at most twice."""
        truths: dict[str, tuple[str, Any]] = {}
        answers: dict[str, Reference | Trouble] = {}
        self._held = None
        asked = self.computed + len(self._failed)
        for kind in kinds:
            try:
                truths[kind] = self._entry(cell, "fp32", question(kind, cell), f"{kind} reference")
            except Trouble as trouble:
                answers[kind] = trouble
        for kind, (key, truth) in truths.items():
            try:
                answers[kind] = self._with_control(cell, kind, key, truth)
            except Trouble as trouble:
                answers[kind] = trouble
        if self.computed + len(self._failed) > asked:
            self._release(cell)
        return answers

    def close(self) -> None:
        self._helpers.close()

    def _with_control(self, cell: CellPlan, kind: str, key: str, truth: Any) -> Reference:
        dtype, paths = cell.id.dtype, truth.get("paths", [])
        controls = [None] * len(paths)
        if paths and dtype != "fp32":
            control = Question("control", {"paths": paths})
            # Keyed by the tokens too: a truth computed again on another CPU may take another path.
            basis = [key, [(path["tokens"], path["watched"].tolist()) for path in paths]]
            _, controls = self._entry(cell, dtype, control, f"{dtype} control for {kind}", basis)
        expected = [Expected.of(path, dtype, c) for path, c in zip(paths, controls, strict=True)]
        return Reference(key, expected, truth)

    def _entry(
        self, cell: CellPlan, dtype: str, asked: Question, what: str, basis: Any = None
    ) -> tuple[str, Any]:
        environment, timeout = environments.for_reference(cell), cell.reference_timeout
        checkpoint = self.checkpoints.of_reference(cell)
        with self._failing_once(cell, "start"):
            computer = self._helpers.describe(environment, timeout)
        if basis is None:
            how = [checkpoint.files[name] for name in ("load", "auto_class", "trust_remote_code")]
            software = [worker_digest(), computer["torch"], computer["transformers"]]
            inputs = [asked.operation, asked.arguments, cell.reference.env]
            key = digest_of([checkpoint.digest, how, inputs, software])
        else:
            key = digest_of([basis, dtype, computer["instructions"]])
        if (value := self._store.get(key)) is None:
            with self._failing_once(cell, key):
                value = self._compute(cell, checkpoint.files, dtype, asked, what)
            self._store.put(key, value)
            self.computed += 1
        elif key not in self._seen:
            self.found.add(key)
        self._seen.add(key)
        return key, value

    def _compute(
        self, cell: CellPlan, files: dict[str, Any], dtype: str, asked: Question, what: str
    ) -> Any:
        def ask(operation: str, **arguments: Any) -> Any:
            environment = environments.for_reference(cell)
            task = f"computing the {what} of {cell.id.model}"
            return self._helpers.ask(
                environment, task, operation, cell.reference_timeout, **arguments
            )

        try:
            if not asked.needs_weights:
                return ask(asked.operation, files=files, **asked.arguments)
            if self._held != dtype:
                self._held = None
                with self._failing_once(cell, f"load in {dtype}"):
                    ask("load_for_reference", files=files, dtype=dtype)
                self._held = dtype
            return ask(asked.operation, **asked.arguments)
        except Died:
            self._held = None
            raise

    @contextlib.contextmanager
    def _failing_once(self, cell: CellPlan, step: str) -> Iterator[None]:
        """A step that failed, perhaps after a long hang, is not tried again for every check.

        Other models and targets get their own try: the fault may lie in this one's settings.
        """
        attempt = (cell.id.model, cell.id.target, step)
        if attempt in self._failed:
            raise self._failed[attempt]
        try:
            yield
        except Trouble as trouble:
            self._failed[attempt] = trouble
            raise

    def _release(self, cell: CellPlan) -> None:
        """Give the memory back before the target loads the model."""
        if cell.model.trust_remote_code:  # its code stays imported, and may have patched torch
            self.close()
        elif self._held:
            try:
                environment = environments.for_reference(cell)
                self._helpers.ask(environment, "", "unload", cell.reference_timeout)
            except Trouble:
                self.close()
