"""The reference store: files that are written atomically and checked when read.

An entry's key names what was asked of which contents, and its variant names who answered.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from conformance.results.files import write_atomically
from conformance.worker.protocol import wire

_HEADING = b"llm-conformance reference, format 1\n"
# The keys of references along an engine's replies begin so, which gives them a folder of their own.
OF_REPLIES = "re"


def cache_folder() -> Path:
    named = os.environ.get("CONFORMANCE_CACHE")
    folder = Path(named).expanduser() if named else platformdirs.user_cache_path("llm-conformance")
    return folder.absolute()


def _seal(name: str, payload: bytes) -> bytes:
    return _HEADING + hashlib.sha256(name.encode() + payload).hexdigest().encode() + b"\n"


def touch(path: Path) -> None:
    """Record a use in the file's modification time, unless the store is read-only."""
    with contextlib.suppress(OSError):
        os.utime(path)


def label_of(entry: Path) -> str | None:
    """An entry's label, read without its arrays and without updating its last use."""
    try:
        with entry.open("rb") as file:
            file.seek(len(_seal("", b"")))
            return str(json.loads(file.readline())["label"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


class Store:
    """A folder of checksummed entries, addressed by key and variant."""

    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda text: None) -> None:
        self._folder = folder
        self._warn = warn

    def path(self, key: str, variant: str) -> Path:
        return self._folder / key[:2] / f"{key}-{variant}.entry"

    def variants(self, key: str) -> list[str]:
        files = (self._folder / key[:2]).glob(f"{key}-*.entry")
        return sorted(file.stem.partition("-")[2] for file in files)

    def get(self, key: str, variant: str = "") -> Any:
        """None if there is no sound entry."""
        path = self.path(key, variant)
        try:
            content = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            content = b""
        payload = content[len(_seal("", b"")) :]
        if not content.startswith(_seal(path.stem, payload)):
            self._warn(f"The store entry {path} is damaged, so it is not used.")
            return None
        touch(path)
        return wire.decode(payload)

    def put(self, key: str, value: Any, variant: str = "") -> bool:
        """Whether it could be written."""
        path, payload = self.path(key, variant), wire.encode(value)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, _seal(path.stem, payload) + payload)
        except OSError as error:
            self._warn(
                f"References cannot be kept in {self._folder} ({error.strerror}): set "
                "CONFORMANCE_CACHE to a writable folder."
            )
            return False
        return True
