"""The reference store: a file for each key, written atomically and checked when read."""

import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs

from conformance.worker import wire

_HEADING = b"llm-conformance reference, format 1\n"


def cache_folder() -> Path:
    named = os.environ.get("CONFORMANCE_CACHE")
    folder = Path(named).expanduser() if named else platformdirs.user_cache_path("llm-conformance")
    return folder.absolute()


def _seal(key: str, payload: bytes) -> bytes:
    return _HEADING + hashlib.sha256(key.encode() + payload).hexdigest().encode() + b"\n"


class Store:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key}.entry"

    def get(self, key: str) -> Any:
        """None if there is no sound entry."""
        path = self._path(key)
        try:
            content = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:
            content = b""
        payload = content[len(_seal(key, b"")) :]
        if not content.startswith(_seal(key, payload)):
            self._warn(f"The store entry {path} is damaged, so it is computed again.")
            return None
        return wire.decode(payload)

    def put(self, key: str, value: Any) -> None:
        path, payload = self._path(key), wire.encode(value)
        draft = path.with_suffix(f".{uuid.uuid4().hex}.part")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(_seal(key, payload) + payload)
                os.replace(draft, path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            self._warn(
                f"References cannot be kept in {self._folder} ({error.strerror}): set "
                "CONFORMANCE_CACHE to a writable folder."
            )
