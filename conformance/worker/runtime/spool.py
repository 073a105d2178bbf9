"""The files in which a worker keeps tensors until they are fetched."""

from __future__ import annotations

from pathlib import Path

from ..protocol.hosts import SPOOL_FILE

# A worker runs in a scratch folder. The process of a live model does not, and names one here.
borrowed_folder: Path | None = None


def in_scratch(name: str) -> Path:
    return Path(borrowed_folder or "", name)


def spool_file() -> Path:
    return in_scratch(SPOOL_FILE)
