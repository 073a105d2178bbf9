"""The worker's end of a file transfer: miniatures, recorded tensors and matrices all use it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import numpy as np

from ..protocol.disk import file_sizes, require_disk
from ..protocol.handlers import handles
from ..protocol.hosts import CHUNK_BYTES, BeginFolder, ListFolder, ReadFile, WriteFile
from ..protocol.records import Integers
from . import spool


def _is_first_rank() -> bool:
    """All ranks share one folder, so only the first reads and writes its files."""
    return spool.borrowed_folder is not None or os.environ.get("RANK", "0") == "0"


@handles(BeginFolder)
def begin_folder(name: str, size: int) -> str:
    received = Path(os.environ["CONFORMANCE_SCRATCH"], "received")
    if _is_first_rank():
        shutil.rmtree(received, ignore_errors=True)
        require_disk(received, size, "The miniature, on the launcher's host,", "TMPDIR there")
    return str(received / name)


@handles(ListFolder)
def list_folder(folder: str) -> dict[str, int]:
    return file_sizes(folder)


@handles(ReadFile)
def read_file(path: str, offset: int) -> Integers:
    if not _is_first_rank():
        return np.empty(0, np.uint8)
    chunk = np.fromfile(file := spool.in_scratch(path), np.uint8, CHUNK_BYTES, offset=offset)
    if len(chunk) < CHUNK_BYTES:
        file.unlink()
    return chunk


@handles(WriteFile)
def write_file(path: str, offset: int, chunk: Integers) -> None:
    if _is_first_rank():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab" if offset else "wb") as file:
            file.write(chunk.tobytes())
