"""From a model in the matrix to files on this machine, and the digest of their contents."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance import shipped
from conformance.matrix.cells import CellPlan
from conformance.references.digests import digest_of, files_digest, model_files, worker_digest
from conformance.references.helpers import Helpers
from conformance.supervisor import environments
from conformance.supervisor.process import Environment
from conformance.supervisor.trouble import Refused, Trouble

_TOKENIZER_CONFIGS = ("tokenizer_config.json", "tokenizer.json")


@dataclass(frozen=True)
class Checkpoint:
    files: dict[str, Any]  # as a worker loads them
    digest: str


class Checkpoints:
    def __init__(self, cache: Path, helpers: Helpers, warn: Callable[[str], None]) -> None:
        self._cache = cache
        self._helpers = helpers
        self._warn = warn
        self._known: dict[tuple[Any, ...], Checkpoint | Trouble] = {}

    def of_target(self, cell: CellPlan) -> Checkpoint:
        environment = environments.for_files(cell.target)
        return self._get(cell, environment, cell.model.source, cell.model.revision)

    def of_reference(self, cell: CellPlan) -> Checkpoint:
        reference = cell.reference
        if reference.source is None and reference.revision is None:
            return self.of_target(cell)
        source = reference.source or cell.model.source
        return self._get(cell, environments.for_reference(cell), source, reference.revision)

    def _get(
        self, cell: CellPlan, environment: Environment, source: str | None, revision: str | None
    ) -> Checkpoint:
        key = (cell.id.model, environment, source, revision)
        if key not in self._known:
            try:
                self._known[key] = self._prepare(cell, environment, source, revision)
            except Trouble as trouble:
                self._known[key] = trouble
            except OSError as error:
                self._known[key] = Refused(
                    f"{error.filename} cannot be used ({error.strerror}): correct its permissions, "
                    "or set CONFORMANCE_CACHE if it is in the cache."
                )
        if isinstance(known := self._known[key], Trouble):
            raise known
        return known

    def _prepare(
        self, cell: CellPlan, environment: Environment, source: str | None, revision: str | None
    ) -> Checkpoint:
        model = cell.model

        def local(name: str, revision: str | None = None, weights: bool = False) -> Path:
            if os.path.isabs(name):
                return _existing(Path(name))
            request = {"repository": name, "revision": revision, "weights": weights}
            task, timeout = f"fetching {name}", cell.reference_timeout
            return Path(self._helpers.ask(environment, task, "fetch", timeout, **request))

        folder = local(source, revision, not model.is_miniature) if source else None
        tokenizer = local(model.tokenizer) if model.tokenizer else folder
        folders = []
        if folder:
            inner = folder / str(model.load.get("subfolder", ""))
            borrowed = _borrowed_code(inner / "config.json")
            folders = [inner, *(map(local, borrowed) if model.trust_remote_code else ())]
        if model.is_miniature and not _holds_a_tokenizer(tokenizer):
            tokenizer = None
        files = {
            "folder": folder and str(folder),
            "tokenizer": tokenizer and str(tokenizer),
            "trust_remote_code": model.trust_remote_code,
            "auto_class": model.auto_class,
            "load": model.load,
        }
        if tokenizer and tokenizer not in folders:
            folders.append(tokenizer)
        digest = digest_of([self._digest(each, model.is_miniature) for each in folders])
        if model.is_miniature:
            return self._miniature(cell, environment, Checkpoint(files, digest))
        return Checkpoint(files, digest)

    def _digest(self, folder: Path, without_weights: bool = False) -> str:
        files = model_files(folder)
        if without_weights:
            files = [file for file in files if file.suffix not in (".safetensors", ".bin")]
        return files_digest(folder, files, self._cache / "digests")

    def _miniature(self, cell: CellPlan, environment: Environment, full: Checkpoint) -> Checkpoint:
        """Built once and then hashed, because one seed gives other bytes on another CPU."""
        model, timeout = cell.model, cell.reference_timeout
        data = shipped.fixture("miniatures")
        request = {
            "architecture": model.architecture,
            "overrides": model.config,
            "rule": data["rule"],
            "recipes": data["recipes"],
        }
        version = self._helpers.describe(environment, timeout)["transformers"]
        key = digest_of([request, full.digest, model.auto_class, version, worker_digest()])
        folder = self._cache / "miniatures" / f"m{key[:32]}"

        digest = self._sound_digest(folder)
        if digest is None:
            if folder.exists():
                self._warn(f"The miniature in {folder} is damaged, so it is built again.")
                shutil.rmtree(folder)
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch, "draft")
                request.update(destination=str(draft), files=full.files)
                task = f"building the miniature {cell.id.model}"
                try:
                    self._helpers.ask(environment, task, "build_miniature", timeout, **request)
                finally:
                    if model.trust_remote_code:  # its code stays imported
                        self._helpers.close()
                (draft / ".digest").write_text(self._tree_digest(draft))
                if not folder.exists():  # another run may have been quicker
                    draft.rename(folder)
            digest = self._tree_digest(folder)
        tokenizer = full.files["tokenizer"] or str(folder / "tokenizer")
        files = {**full.files, "folder": str(folder), "tokenizer": tokenizer}
        return Checkpoint(files, digest_of([digest, full.digest]))

    def _tree_digest(self, folder: Path) -> str:
        files = [file for file in folder.rglob("[!.]*") if file.is_file()]
        return files_digest(folder, files, self._cache / "digests")

    def _sound_digest(self, folder: Path) -> str | None:
        if not (folder / ".digest").is_file():
            return None
        digest = self._tree_digest(folder)
        return digest if (folder / ".digest").read_bytes() == digest.encode() else None


def _existing(folder: Path) -> Path:
    if not folder.is_dir():
        raise Refused(
            f"There is no folder {folder}: correct the path, which starts at the matrix file's "
            "folder.",
            cause="model-unavailable",
        )
    return folder


def _holds_a_tokenizer(folder: Path | None) -> bool:
    return folder is not None and any((folder / name).is_file() for name in _TOKENIZER_CONFIGS)


def _borrowed_code(config: Path) -> list[str]:
    """The other repositories whose code the config names, as `owner/name--module.Class`."""
    try:
        classes = json.loads(config.read_text(encoding="utf-8")).get("auto_map") or {}
    except (FileNotFoundError, ValueError, AttributeError):
        raise Refused(
            f"{config} is missing or damaged: set `source` to a model that transformers saved.",
            cause="model-unavailable",
        ) from None
    named = (name for name in classes.values() if isinstance(name, str) and "--" in name)
    return sorted({name.partition("--")[0] for name in named})
