"""What a model's folder holds, read on the machine where it lies."""

from __future__ import annotations

import json
from pathlib import Path

from ..protocol.checkpoints import DigestArtifact, FolderReport, InspectFolder
from ..protocol.digests import digest_of, file_digest, files_digest, notes_folder
from ..protocol.frames import Refusal
from ..protocol.handlers import handles
from ..protocol.records import Settings
from ..protocol.verdicts import Cause
from . import damage
from .gguf_header import is_gguf, parts_of, read_header

_NOT_PART_OF_A_MODEL = (".md", ".toml", ".log", ".pyc")
_TOKENIZER_CONFIGS = ("tokenizer_config.json", "tokenizer.json")


@handles(InspectFolder)
def inspect_folder(
    folder: str, subfolder: str | None, weights: bool, load: Settings
) -> FolderReport:
    if not Path(folder).is_dir():
        raise Refusal(
            f"There is no folder {folder}: correct the path. A relative path starts at the matrix "
            "file's folder. With a `launcher`, the other host must have the folder at that path.",
            cause=Cause.MODEL_UNAVAILABLE,
        )
    if weights and subfolder is None and (fault := damage.damaged_adapter(Path(folder))):
        raise Refusal(fault, cause=Cause.MODEL_UNAVAILABLE)
    inner = Path(folder, subfolder or "")
    borrowed = [] if subfolder is None else _borrowed_code(inner / "config.json")
    files = [f for f in model_files(inner) if weights or f.suffix not in (".safetensors", ".bin")]
    has_weights = weights and subfolder is not None
    return FolderReport(
        digest=files_digest(inner, files, notes_folder()),
        borrowed=borrowed,
        has_tokenizer=any(Path(folder, name).is_file() for name in _TOKENIZER_CONFIGS),
        damage=damage.damaged_weights(inner, load) if has_weights else None,
        quantised_by=_quantiser(inner / "config.json"),
    )


def _quantiser(config: Path) -> str | None:
    settings = damage.setting(config, "quantization_config")
    return str(settings.get("quant_method", "bitsandbytes")) if isinstance(settings, dict) else None


@handles(DigestArtifact)
def digest_artifact(path: str) -> str:
    artifact, memory = Path(path), notes_folder()
    if not artifact.exists():
        raise Refusal(
            f"There is no {path}: correct `artifact`. A relative path starts at the matrix "
            "file's folder.",
            cause=Cause.MODEL_UNAVAILABLE,
        )
    if fault := damage.damaged_artifact(artifact):
        raise Refusal(fault, cause=Cause.MODEL_UNAVAILABLE)
    if is_gguf(artifact):
        try:
            read_header(artifact)
        except Refusal as refusal:
            if refusal.cause != Cause.UNREADABLE_WEIGHTS:  # a server may still read it
                raise
        if len(parts := parts_of(artifact)) > 1:
            return digest_of([file_digest(part, memory) for part in parts])
    if artifact.is_file():
        return file_digest(artifact, memory)
    return files_digest(artifact, model_files(artifact), memory)


def model_files(folder: Path) -> list[Path]:
    """Weights, configs, tokenizer, templates and code. Subfolders may hold other checkpoints."""
    found = {*folder.iterdir(), *folder.glob("*/*.py"), *folder.glob("*/*.jinja")}
    return [
        file
        for file in found
        if file.is_file() and not file.name.startswith(".")
        if file.suffix not in _NOT_PART_OF_A_MODEL
    ]


def _borrowed_code(config: Path) -> list[str]:
    """The other repositories whose code the config names, as `owner/name--module.Class`."""
    try:
        classes = json.loads(config.read_text(encoding="utf-8")).get("auto_map") or {}
    except (FileNotFoundError, ValueError, AttributeError):
        raise Refusal(
            damage.only_an_adapter(config.parent)
            or f"{config} is missing or damaged: set `source` to a model that transformers saved.",
            cause=Cause.MODEL_UNAVAILABLE,
        ) from None
    named = (name for name in classes.values() if isinstance(name, str) and "--" in name)
    return sorted({name.partition("--")[0] for name in named})
