"""From a model in the matrix to the files that a worker loads, and the digest of their contents."""

import os
import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from conformance.matrix.cells import CellPlan
from conformance.references.baselines import Artifact
from conformance.references.cpu_workers import CpuWorkers
from conformance.references.digests import digest_of
from conformance.references.miniatures import Miniatures
from conformance.references.upkeep import FIRST_LAYERS, FLOAT_COPIES, CacheUse
from conformance.supervisor import environments
from conformance.supervisor.client import Environment
from conformance.supervisor.errors import WorkerError, WorkerRefused
from conformance.supervisor.locks import holding, lock_at
from conformance.worker.protocol.checkpoints import (
    DigestArtifact,
    Fetch,
    FolderReport,
    InspectFolder,
    KeepFirstLayers,
    ModelFiles,
)
from conformance.worker.protocol.quantisation import Dequantise
from conformance.worker.protocol.verdicts import Cause

_FAR_CACHE = "~/.cache/llm-conformance"
_ABOUT_THE_FILES = ("subfolder", "variant", "use_safetensors", "quantization_config")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files and the digest of their contents."""

    files: ModelFiles  # as a worker loads them
    digest: str
    damage: str | None = None  # what is wrong with the weight files, which some targets never read
    quantised_by: str | None = None


class Checkpoints:
    """Finds, downloads or builds each model's files, once for a run."""

    def __init__(self, cache: Path, cpu_workers: CpuWorkers, miniatures: Miniatures) -> None:
        self._cache = cache
        self._cpu_workers = cpu_workers
        self._miniatures = miniatures
        self._usage = CacheUse(cache)
        self._known: dict[tuple[Any, ...], Checkpoint | WorkerError] = {}
        self._digests: dict[tuple[str, Environment], str] = {}  # of artifacts

    def of_target(self, cell: CellPlan) -> Checkpoint:
        environment = environments.for_files(cell.target)
        source, revision = cell.model.source, cell.model.revision
        found = self._once(cell, environment, source, revision, builder=environment)
        if path := cell.model.artifact:
            digest = digest_of([found.digest, self._digest(cell, environment, path)])
            return Checkpoint(replace(found.files, artifact=path), digest)
        if found.damage and not cell.target.declaration.is_remote:
            raise WorkerRefused(found.damage, cause=Cause.MODEL_UNAVAILABLE)
        return found

    def is_its_own_truth(self, cell: CellPlan) -> bool:
        """Whether the reference is a float copy of the cell's quantised checkpoint."""
        if cell.id.dtype != "native" or has_other_source(cell) or cell.model.is_miniature:
            return False
        return self.of_target(cell).quantised_by is not None

    def float_files(self, cell: CellPlan) -> ModelFiles:
        """The files that the reference loads. A quantised checkpoint is first copied as floats."""
        found = self.of_reference(cell)
        if not (found.quantised_by and self.is_its_own_truth(cell)):
            return found.files
        return self._float_copy(cell, found)

    def artifact_at(self, cell: CellPlan, path: str) -> Artifact:
        """On the target's host. Raises WorkerError."""
        return Artifact(path, self._digest(cell, environments.for_files(cell.target), path))

    def with_artifact(self, cell: CellPlan, artifact: Artifact) -> Checkpoint:
        """The reference's checkpoint, and the artifact on the same host. Raises WorkerError."""
        found, environment = self.of_reference(cell), environments.for_reference(cell)
        is_apart = environment.launcher != environments.for_files(cell.target).launcher
        if is_apart and self._digest(cell, environment, artifact.path) != artifact.digest:
            raise WorkerRefused(
                f"{artifact.path} differs between the reference's host and the target's: copy it "
                "again.",
                cause=Cause.MODEL_UNAVAILABLE,
            )
        files = replace(found.files, artifact=artifact.path)
        return Checkpoint(files, digest_of([found.digest, artifact.digest]))

    def float_copy_of(self, cell: CellPlan, artifact: Artifact) -> ModelFiles:
        return self._float_copy(cell, self.with_artifact(cell, artifact))

    def _float_copy(self, cell: CellPlan, found: Checkpoint) -> ModelFiles:
        environment, task = environments.for_reference(cell), f"dequantising {cell.id.model}"
        root = _FAR_CACHE if environment.launcher else self._cache
        request = Dequantise(found.files, f"{root}/{FLOAT_COPIES}/{found.digest[:24]}")
        folder = self._cpu_workers.ask(environment, task, request, cell.reference_timeout)
        load = {k: v for k, v in found.files.load.items() if k not in _ABOUT_THE_FILES}
        return replace(found.files, folder=folder, load=load, artifact=None)

    def of_reference(self, cell: CellPlan) -> Checkpoint:
        reference, environment = cell.reference, environments.for_reference(cell)
        if has_other_source(cell):
            source = reference.source or cell.model.source
            return self._once(cell, environment, source, reference.revision, builder=environment)
        builder = environments.for_files(cell.target)
        targets = self._once(cell, builder, cell.model.source, cell.model.revision, builder)
        if environment.launcher == builder.launcher:
            return targets
        own = self._once(cell, environment, cell.model.source, cell.model.revision, builder)
        if own.digest != targets.digest:
            raise WorkerRefused(
                f"The files of {cell.model.source} differ between the reference's host and the "
                "target's. Pin `revision`, or copy the folder again.",
                cause=Cause.MODEL_UNAVAILABLE,
            )
        return own

    def _once(
        self,
        cell: CellPlan,
        environment: Environment,
        source: str | None,
        revision: str | None,
        builder: Environment,
    ) -> Checkpoint:
        key = (cell.id.model, environment, source, revision, builder)
        if key not in self._known:
            try:
                found = self._locate(cell, environment, source, revision)
                if cell.model.is_miniature:
                    same = environment == builder
                    full = found if same else self._locate(cell, builder, source, revision)
                    found = self._shrunk(cell, found, builder, full)
                self._known[key] = found
            except WorkerError as error:
                self._known[key] = error
            except OSError as error:
                self._known[key] = WorkerRefused(
                    f"{error.filename or self._cache} cannot be used ({error.strerror}): make "
                    "room or correct its permissions, or set CONFORMANCE_CACHE if it is the cache."
                )
        if isinstance(known := self._known[key], WorkerError):
            raise known
        return known

    def _locate(
        self, cell: CellPlan, environment: Environment, source: str | None, revision: str | None
    ) -> Checkpoint:
        """The model's own files, on the machine where `environment` runs."""
        model, timeout = cell.model, cell.reference_timeout

        weights = not model.is_miniature

        def local(name: str, *how: Any) -> str:
            if os.path.isabs(name):
                return name
            request = Fetch(name, *(how or (None, False)))
            return self._cpu_workers.ask(environment, f"fetching {name}", request, timeout)

        def inspect(folder: str, subfolder: str | None = None) -> FolderReport:
            request = InspectFolder(folder, subfolder, weights, model.load)
            task = f"checking the files of {cell.id.model}"
            return self._cpu_workers.ask(environment, task, request, timeout)

        subfolder, parts = str(model.load.get("subfolder", "")), []
        folder = local(source, revision, weights, model.load, model.layers) if source else ""
        if model.layers:
            folder = self._first_layers(cell, environment, folder, model.layers)
        tokenizer = local(model.tokenizer) if model.tokenizer else folder
        if folder:
            parts.append(inspect(folder, subfolder))
            if model.trust_remote_code:
                parts += [inspect(local(name)) for name in parts[0].borrowed]
        if tokenizer:
            apart = tokenizer != folder or subfolder
            its = inspect(tokenizer) if apart else parts[0]
            if subfolder and tokenizer == folder and weights and not its.has_tokenizer:
                beside = inspect(f"{folder}/{subfolder}")
                if beside.has_tokenizer:  # saved with the model, not at the top
                    tokenizer, its = f"{folder}/{subfolder}", beside
            if model.is_miniature and not its.has_tokenizer:
                tokenizer = ""
            elif apart:
                parts.append(its)
        files = ModelFiles(folder, tokenizer, model.trust_remote_code, model.auto_class, model.load)
        digests = [part.digest for part in parts]
        if adapter := model.adapter:
            found = local(adapter.source, adapter.revision, True)
            files = replace(files, adapter=found, merges_adapter=adapter.merged)
            digests += [inspect(found).digest, f"merged: {adapter.merged}"]
        if not folder:
            return Checkpoint(files, digest_of(digests))
        return Checkpoint(files, digest_of(digests), parts[0].damage, parts[0].quantised_by)

    def _first_layers(
        self, cell: CellPlan, environment: Environment, folder: str, layers: int
    ) -> str:
        """Each host writes its own copy. Only bytes are copied, so all copies are equal."""
        root = f"{_FAR_CACHE if environment.launcher else self._cache}/{FIRST_LAYERS}"
        name = digest_of([folder, layers, environment.launcher])[:24]
        request = KeepFirstLayers(folder, cell.model.load, layers, root, f"draft-{name}")
        task = f"keeping the first {layers} layers of {cell.id.model}"
        with holding(lock_at(self._cache / "locks" / name), partial(self._cpu_workers.wait, task)):
            try:
                return self._cpu_workers.ask(environment, task, request, cell.reference_timeout)
            finally:
                shutil.rmtree(self._cache / FIRST_LAYERS / request.draft, ignore_errors=True)

    def _digest(self, cell: CellPlan, environment: Environment, path: str) -> str:
        if (key := (path, environment)) not in self._digests:
            task, timeout = f"checking the artifact of {cell.id.model}", cell.reference_timeout
            request = DigestArtifact(path)
            self._digests[key] = self._cpu_workers.ask(environment, task, request, timeout)
        return self._digests[key]

    def _shrunk(
        self, cell: CellPlan, found: Checkpoint, builder: Environment, full: Checkpoint
    ) -> Checkpoint:
        folder, digest = self._miniatures.get(cell, builder, full.files, full.digest)
        self._usage.note(folder)
        tokenizer = found.files.tokenizer or str(folder / "tokenizer")
        files = replace(found.files, folder=str(folder), tokenizer=tokenizer, is_miniature=True)
        return Checkpoint(files, digest_of([digest, found.digest]))


def has_other_source(cell: CellPlan) -> bool:
    return cell.reference.source is not None or cell.reference.revision is not None
