"""Answers a cell's questions from the store, and has a worker compute what is not there."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from conformance.matrix.cells import CellPlan
from conformance.oracle.trace import Expected
from conformance.references.checkpoints import Checkpoints, has_other_source
from conformance.references.digests import digest_of, worker_digest
from conformance.references.helpers import Helpers
from conformance.references.miniatures import Miniatures
from conformance.references.questions import Question, question
from conformance.references.room import room_for
from conformance.references.store import Store
from conformance.supervisor import environments
from conformance.supervisor.locks import holding, lock_at
from conformance.supervisor.trouble import Died, Refused, Trouble


@dataclass(frozen=True)
class Reference:
    digest: str
    paths: list[Expected]
    facts: dict[str, Any]  # the worker's whole answer


class Served(NamedTuple):
    """A reference or a control that was handed out."""

    digest: str
    is_new: bool
    computer: str  # the software and the processor that computed it


class Library:
    def __init__(
        self,
        cache: Path,
        progress: Callable[[str], None],
        warn: Callable[[str], None],
        on_served: Callable[[Served], None] = lambda served: None,
        only_stored: bool = False,
    ) -> None:
        """With `only_stored` it computes nothing, and takes an entry from any environment."""
        self.has_kept_all = True
        self._cache = cache
        self._helpers = Helpers(progress, Store(cache / "environments"))
        self._store = Store(cache / "references", warn)
        self._parents = Store(cache / "parents", warn)
        self._on_served = on_served
        self._only_stored = only_stored
        self._failed: dict[tuple[str, str, str], Trouble] = {}
        self._last: tuple[Any, dict[str, Reference | Trouble]] = (None, {})
        # While a cell's references are computed: its locks, and the dtype of the loaded model.
        self._claims = contextlib.ExitStack()
        self._has_turn = self._has_room = False
        self._held: str | None = None
        miniatures = Miniatures(cache, self._helpers, warn, any_builder=only_stored)
        self.checkpoints = Checkpoints(cache, self._helpers, miniatures)

    def prepare(self, cell: CellPlan, kinds: Iterable[str]) -> list[Trouble]:
        """Do all for the cell that needs no device. Returns what went wrong."""
        try:
            self.checkpoints.of_target(cell)
        except Trouble as trouble:
            self._helpers.leave_the_queue()
            return [trouble]
        answers = self.references(cell, kinds).values()
        return [answer for answer in answers if isinstance(answer, Trouble)]

    def references(self, cell: CellPlan, kinds: Iterable[str]) -> dict[str, Reference | Trouble]:
        asked = (cell.id, list(kinds))
        if self._last[0] != asked:
            with self._claims:
                self._has_turn = self._has_room = False
                self._held = None
                answers = self._answers(cell, asked[1])
                if self._has_turn:
                    self._release(cell)
            self._helpers.leave_the_queue()
            self._last = asked, answers
        return self._last[1]

    def close(self) -> None:
        self._helpers.close()

    def _answers(self, cell: CellPlan, kinds: list[str]) -> dict[str, Reference | Trouble]:
        """All truths first, then all controls, so that the model is loaded at most twice."""
        truths: dict[str, tuple[str, Any]] = {}
        answers: dict[str, Reference | Trouble] = {}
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
        return answers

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
        """Its digest and its value. `basis` identifies a control's truth."""
        if basis is None:
            model = cell.model
            how = [model.load, model.auto_class, model.trust_remote_code]
            inputs = [asked.operation, asked.arguments]
            key = digest_of([self._contents(cell), how, inputs, worker_digest()])
        else:
            key = digest_of([basis, dtype])
        is_new = False
        if self._only_stored:
            variant, entry = self._from_anywhere(cell, key, basis, what)
        else:
            variant = self._own_variant(cell, basis)
            entry = self._store.get(key, variant)
            if entry is None and self._take_turn(cell):  # another process may have computed it
                entry = self._store.get(key, variant)
            if is_new := entry is None:
                with self._failing_once(cell, key):
                    value = self._compute(cell, dtype, asked, what)
                entry = {"value": value, "computer": self._computer(cell)}
                self.has_kept_all &= self._store.put(key, entry, variant)
        digest = digest_of([key, variant])
        computer = "torch {torch}, transformers {transformers}, {instructions}"
        self._on_served(Served(digest, is_new, computer.format(**entry["computer"])))
        return digest, entry["value"]

    def _contents(self, cell: CellPlan) -> str:
        """The digest of the reference's model, which a lab with a carried store need not have."""
        checkpoints, reference = self.checkpoints, cell.reference
        if not has_other_source(cell):
            where = checkpoints.of_target if self._only_stored else checkpoints.of_reference
            return where(cell).digest
        name = os.path.basename(reference.source or "")
        child = digest_of([checkpoints.of_target(cell).digest, name, reference.revision])
        remembered = self._parents.get(child)
        try:
            digest = checkpoints.of_reference(cell).digest
        except Trouble:
            if self._only_stored and remembered:
                return str(remembered)
            raise
        if digest != remembered and not self._only_stored:
            self._parents.put(child, digest)
        return digest

    def _computer(self, cell: CellPlan) -> dict[str, str]:
        with self._failing_once(cell, "start"):
            return self._helpers.describe(environments.for_reference(cell), cell.reference_timeout)

    def _own_variant(self, cell: CellPlan, basis: Any) -> str:
        computer = self._computer(cell)
        if basis is None:
            return digest_of([computer["torch"], computer["transformers"], cell.reference.env])[:16]
        return digest_of(computer["instructions"])[:16]

    def _from_anywhere(self, cell: CellPlan, key: str, basis: Any, what: str) -> tuple[str, Any]:
        variants = self._store.variants(key)
        if len(variants) > 1:
            with contextlib.suppress(Trouble):
                variants.insert(0, self._own_variant(cell, basis))
        for variant in variants:
            if (entry := self._store.get(key, variant)) is not None:
                return variant, entry
        raise Refused(
            f"The store has {'a damaged' if variants else 'no'} {what} of {cell.id.model}, and "
            "none may be computed: run `conformance references` on this matrix with this release "
            f"of llm-conformance, and copy its cache to {self._cache}.",
            cause="no-reference",
        )

    def _take_turn(self, cell: CellPlan) -> bool:
        """Become the one process that computes for this model. False if it is so already."""
        if self._has_turn:
            return False
        lock = lock_at(self._cache / "locks" / self.checkpoints.of_reference(cell).digest)
        task = f"waiting for the references of {cell.id.model}"
        self._helpers.leave_the_queue()
        self._claims.enter_context(holding(lock, partial(self._helpers.progress, task)))
        self._has_turn = True
        return True

    def _compute(self, cell: CellPlan, dtype: str, asked: Question, what: str) -> Any:
        def ask(operation: str, **arguments: Any) -> Any:
            environment = environments.for_reference(cell)
            task = f"computing the {what} of {cell.id.model}"
            return self._helpers.ask(
                environment, task, operation, cell.reference_timeout, **arguments
            )

        files = self.checkpoints.of_reference(cell).files
        try:
            if not asked.needs_weights:
                return ask(asked.operation, files=files, **asked.arguments)
            if not self._has_room:
                with self._failing_once(cell, "room"):
                    self._claims.enter_context(room_for(cell, files, self._helpers))
                self._has_room = True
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
