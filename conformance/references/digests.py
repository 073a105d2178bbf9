"""Digests of contents: never of a path, a time or a branch."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from conformance import shipped

_WORTH_REMEMBERING_BYTES = 64 << 20
_NOT_PART_OF_A_MODEL = (".md", ".toml", ".log", ".pyc")


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@cache
def worker_digest() -> str:
    folder = shipped.PACKAGE / "worker"
    # Read as text, so that a checkout's line endings do not matter.
    return digest_of([file.read_text(encoding="utf-8") for file in sorted(folder.rglob("*.py"))])


def model_files(folder: Path) -> list[Path]:
    """Weights, configs, tokenizer, templates and code. Subfolders may hold other checkpoints."""
    found = {*folder.iterdir(), *folder.glob("*/*.py"), *folder.glob("*/*.jinja")}
    return [
        file
        for file in found
        if file.is_file() and not file.name.startswith(".")
        if file.suffix not in _NOT_PART_OF_A_MODEL
    ]


def files_digest(folder: Path, files: Iterable[Path], memory: Path) -> str:
    return digest_of({f.relative_to(folder).as_posix(): _file_digest(f, memory) for f in files})


def _file_digest(file: Path, memory: Path) -> str:
    """A large file is read again only when the file system says that it has changed."""
    status = file.stat()
    if status.st_size < _WORTH_REMEMBERING_BYTES:
        return _hash(file)
    stamp = [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = memory / digest_of(stamp)
    with contextlib.suppress(OSError, ValueError):
        digest, check = note.read_text().split()
        if check == digest_of(digest):
            return digest
    digest = _hash(file)
    with contextlib.suppress(OSError):
        memory.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{digest} {digest_of(digest)}")
    return digest


def _hash(file: Path) -> str:
    hasher = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()
