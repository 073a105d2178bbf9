"""The keys of references and controls, and which stored entry may answer each."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from conformance.matrix.cells import CellPlan
from conformance.references.baselines import Baseline, ModelVariant
from conformance.references.checkpoints import Checkpoints, has_other_source
from conformance.references.code import (
    MODELLING_PACKAGES,
    code_digest,
    differing_packages,
)
from conformance.references.digests import digest_of, worker_digest
from conformance.references.earlier_entries import (
    CodeUnderVersions,
    from_version_1,
    place_of_control,
)
from conformance.references.store import OF_REPLIES, Store
from conformance.references.versions import REFERENCE_VERSION, VERSION_1
from conformance.supervisor.errors import WorkerError, WorkerRefused
from conformance.worker.protocol.frames import Request
from conformance.worker.protocol.records import from_plain, to_plain
from conformance.worker.protocol.software import Software
from conformance.worker.protocol.truth import Control, TrueAlong
from conformance.worker.protocol.verdicts import Cause
from conformance.worker.protocol.watching import ReplayActivations

_ON_ANY_CPU = digest_of("sums in fp32")[:16]


@dataclass(frozen=True)
class Key:
    """The store's key for one request to one model."""

    digest: str
    in_version_1: str | None = None  # None for a control, whose key holds its truth's digest


@dataclass(frozen=True)
class Entry:
    """A stored reply."""

    digest: str
    value: Any  # as plain data
    computer: Software
    is_of_version_1: bool = False


class ReferenceLookup:
    """Finds and stores entries. With `only_stored`, it accepts those of another host too."""

    def __init__(
        self,
        cache: Path,
        checkpoints: Checkpoints,
        software: Callable[[CellPlan], Software],
        warn: Callable[[str], None],
        only_stored: bool,
    ) -> None:
        self.has_kept_all = True
        self._cache = cache
        self._checkpoints = checkpoints
        self._software = software
        self._store = Store(cache / "references", warn)
        self._parents = Store(cache / "parents", warn)
        self._versions = CodeUnderVersions(cache)
        self._only_stored = only_stored

    def truth_key(self, cell: CellPlan, variant: ModelVariant, request: Request[Any]) -> Key:
        model, arguments = cell.model, to_plain(request)
        arguments.pop("files", None)  # their contents count, not their paths
        how = [model.load, model.auto_class, model.trust_remote_code, variant.weights]
        subject = [self._model_digest(cell), how, [request.operation, arguments]]
        mark = OF_REPLIES if isinstance(request, TrueAlong) else ""
        return Key(*(mark + digest_of([*subject, each]) for each in (REFERENCE_VERSION, VERSION_1)))

    def control_key(self, truth: str, variant: ModelVariant, request: Control) -> Key:
        # With the tokens: a truth that is computed again on another CPU may take another path.
        tokens = [(path.tokens, path.watched.tolist()) for path in request.paths]
        digest = digest_of([[truth, tokens, request.kv_cache], variant.dtype, variant.weights])
        return Key((OF_REPLIES if any(path.is_given for path in request.paths) else "") + digest)

    def replay_key(self, cell: CellPlan, baseline: Baseline, request: ReplayActivations) -> Key:
        """The key includes the worker's code: the entry only saves time, so it may expire."""
        truth, control = (
            self.truth_key(cell, baseline.truth, replace(request, paths=[])),
            baseline.control,
        )
        tokens = [(path.prompt, path.tokens) for path in request.paths]
        subject = [
            truth.digest,
            tokens,
            self._environment(cell, truth),
            worker_digest(),
            baseline.kv_cache,
        ]
        return Key(digest_of([*subject, control and [control.dtype, control.weights]]))

    def meet(self, cell: CellPlan) -> Software:
        """Probe the software of the cell's reference, and record in the store that it was seen."""
        self._versions.meet(software := self._software(cell), cell)
        return software

    def find(self, cell: CellPlan, key: Key) -> Entry | None:
        return self._find_any(cell, key) if self._only_stored else self.find_own(cell, key)

    def find_own(self, cell: CellPlan, key: Key) -> Entry | None:
        """The entry that the code of the cell's reference computed."""
        if found := self._read(key, key.digest, self._environment(cell, key)):
            return found
        if (old := key.in_version_1) is None:
            return self._read(key, key.digest, place_of_control(self._software(cell)))
        places = self._versions.places(
            self._software(cell), cell, _variables(cell), key.digest, old
        )
        return next(filter(None, (self._read(key, *place) for place in places)), None)

    def keep(self, cell: CellPlan, key: Key, reply: Any, label: str) -> Entry:
        environment = self._environment(cell, key)
        stored = to_plain({"value": reply, "computer": self._software(cell), "label": label})
        self.has_kept_all &= self._store.put(key.digest, stored, environment)
        return _entry(key.digest, environment, stored)

    def missing(self, cell: CellPlan, key: Key, label: str) -> WorkerRefused:
        is_damaged = any(map(self._store.variants, filter(None, (key.digest, key.in_version_1))))
        # A quantised cell's truth comes from the weights that its target makes.
        how = "this cell" if cell.is_quantised else "`conformance references` on this matrix"
        return WorkerRefused(
            f"The store has {'a damaged' if is_damaged else 'no'} {label}, and none may be "
            f"computed: run {how} with this release of llm-conformance, and copy its cache to "
            f"{self._cache}.",
            cause=Cause.NO_REFERENCE,
        )

    def _find_any(self, cell: CellPlan, key: Key) -> Entry | None:
        """Our own entry, or else another host's, unless a fork that we do not have computed it."""
        names = filter(None, (key.digest, key.in_version_1))
        stored = [(name, variant) for name in names for variant in self._store.variants(name)]
        if len(stored) > 1:
            with contextlib.suppress(WorkerError):  # this host need not be able to compute any
                if own := self.find_own(cell, key):
                    return own
        entries = filter(None, (self._read(key, *each) for each in stored))
        is_control = key.in_version_1 is None
        return next((e for e in entries if is_control or not self._is_other_fork(cell, e)), None)

    def _is_other_fork(self, cell: CellPlan, entry: Entry) -> bool:
        if not (forked := set(MODELLING_PACKAGES).intersection(entry.computer.modified)):
            return False
        return not forked.isdisjoint(differing_packages(entry.computer, self._software(cell), cell))

    def _read(self, key: Key, name: str, variant: str) -> Entry | None:
        if (stored := self._store.get(name, variant)) is None:
            return None
        if name == key.digest:
            return _entry(name, variant, stored)
        from_version_1(stored["value"])
        return replace(_entry(name, variant, stored), is_of_version_1=True)

    def _environment(self, cell: CellPlan, key: Key) -> str:
        """A digest of what changes the answer, besides the key."""
        if key.in_version_1 is None:  # a control, whose key holds the code of its truth
            return _ON_ANY_CPU
        return digest_of([code_digest(self._software(cell), cell), _variables(cell)])[:16]

    def _model_digest(self, cell: CellPlan) -> str:
        """The digest of the reference's model, which a lab with a copied store need not have."""
        checkpoints, reference = self._checkpoints, cell.reference
        if not has_other_source(cell):
            from_target = self._only_stored and not cell.model.artifact
            where = checkpoints.of_target if from_target else checkpoints.of_reference
            return where(cell).digest
        name = os.path.basename(reference.source or "")
        child = digest_of([checkpoints.of_target(cell).digest, name, reference.revision])
        remembered = self._parents.get(child)
        try:
            digest = checkpoints.of_reference(cell).digest
        except WorkerError:
            if self._only_stored and remembered:
                return str(remembered)
            raise
        if digest != remembered and not self._only_stored:
            self._parents.put(child, digest)
        return digest


def _variables(cell: CellPlan) -> dict[str, str]:
    return {
        name: value
        for name, value in cell.reference.env.items()
        if name != "PYTHONPATH" and not name.startswith("HF_")  # these only say where files lie
    }


def _entry(key: str, environment: str, stored: Any) -> Entry:
    computer = from_plain(Software, stored["computer"])
    return Entry(digest_of([key, environment]), stored["value"], computer)
