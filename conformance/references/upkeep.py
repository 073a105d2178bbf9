"""List the cache's contents with their last use, and prune the old ones."""

import contextlib
import json
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock

from conformance.references.store import OF_REPLIES, cache_folder, label_of, touch
from conformance.references.trusted import TRUSTED
from conformance.supervisor.errors import WorkerRefused
from conformance.supervisor.locks import lock_at, try_to_take
from conformance.worker.protocol.disk import free_bytes

FIRST_LAYERS, FLOAT_COPIES = "first-layers", "float-copies"
# The cache may be a folder that holds the user's models too. Ours are named by their digests.
_OUR_FOLDER = re.compile(r"m[0-9a-f]{24}_[0-9a-f]{8}|[0-9a-f]{24}|draft-[0-9a-f]{24}(-\w+)?")
_CLOCK_SKEW_SECONDS = 60  # between this host and a file server
MOST_BYTES_OF_REPLIES = 500_000_000


@dataclass(frozen=True)
class CacheItem:
    """An entry of the store, or a model's folder."""

    path: Path
    size: int
    last_use: float

    @property
    def label(self) -> str:
        if not self.path.is_dir():
            return label_of(self.path) or "reference"
        kind = {FIRST_LAYERS: "first layers", FLOAT_COPIES: "float copy"}.get(
            self.path.parent.name, "miniature"
        )
        try:
            config = json.loads((self.path / "config.json").read_bytes())
            return f"{kind} of {config['model_type']}"
        except (OSError, ValueError, LookupError, TypeError):
            return kind

    def drop(self) -> None:
        """Raises OSError."""
        if self.path.is_dir():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)
            self.path.with_suffix(".adopted").unlink(missing_ok=True)


class CacheUse:
    """A lock that keeps `--prune` from dropping anything used since this object was made."""

    def __init__(self, cache: Path) -> None:
        lock = lock_at(cache / "locks" / f"using-{int(time.time())}-{uuid.uuid4().hex}")
        with contextlib.suppress(WorkerRefused):  # a read-only store cannot be pruned either
            try_to_take(lock)
        weakref.finalize(self, _remove, lock)

    def note(self, miniature: Path) -> None:
        touch(_stamp(miniature))


def contents(cache: Path) -> list[CacheItem]:
    """Least recently used first. `parents` is left out: it is tiny, and copied stores need it."""
    found = []
    patterns = (
        "references/*/*.entry",
        f"{TRUSTED}/*/*.entry",
        "miniatures/m*_*/",
        f"{FIRST_LAYERS}/*/",
        f"{FLOAT_COPIES}/*/",
    )
    for path in (path for pattern in patterns for path in cache.glob(pattern)):
        if (path.is_dir() or path.suffix != ".entry") and not _OUR_FOLDER.fullmatch(path.name):
            continue
        with contextlib.suppress(FileNotFoundError):  # another process has dropped it
            size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
            found.append(CacheItem(path, size, _stamp(path).stat().st_mtime))
    return sorted(found, key=lambda kept: (kept.last_use, kept.path))


def free_cache_bytes() -> int:
    return free_bytes(cache_folder())


def unused_for(cache: Path, days: float) -> list[CacheItem]:
    found = contents(cache)
    since = min([time.time() - days * 24 * 3600, *_starts_of_users(cache)])
    return [kept for kept in found if kept.last_use < since]


def trim_replies(cache: Path, most_bytes: int = MOST_BYTES_OF_REPLIES) -> None:
    """Keep only the references of the latest replies, as an engine may never repeat a reply."""
    found = []
    for path in (cache / "references" / OF_REPLIES).glob("*.entry"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            found.append(CacheItem(path, status.st_size, status.st_mtime))
    for kept in sorted(found, key=lambda kept: -kept.last_use):
        if (most_bytes := most_bytes - kept.size) < 0:
            with contextlib.suppress(OSError):  # a read-only store does not grow
                kept.drop()


def _stamp(path: Path) -> Path:
    """The file that holds the last use. A miniature's is `.digest`, as copies keep its time."""
    return path / ".digest" if (path / ".digest").is_file() else path


def _starts_of_users(cache: Path) -> Iterator[float]:
    for file in cache.glob("locks/using-*-*"):
        lock = lock_at(file)
        with contextlib.suppress(WorkerRefused):
            if try_to_take(lock):  # its process was killed
                _remove(lock)
                continue
        yield int(file.name.split("-")[1]) - _CLOCK_SKEW_SECONDS


def _remove(lock: BaseFileLock) -> None:
    with contextlib.suppress(OSError):
        lock.release()
        Path(lock.lock_file).unlink()
