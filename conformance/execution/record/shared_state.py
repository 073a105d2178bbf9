"""Share findings between the pytest processes of one run."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conformance.references.digests import digest_of
from conformance.results.files import write_atomically
from conformance.supervisor.locks import holding, lock_at


class SharedRunState:
    """Values that a run's pytest processes share through files, such as probes and sick cards."""

    def __init__(self, folder: Path | None = None) -> None:
        """With no folder, this process is the only one."""
        self.folder = folder
        self._values: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        if name not in self._values and self.folder:
            with contextlib.suppress(OSError):
                self._values[name] = json.loads((self.folder / digest_of(name)).read_bytes())
        return self._values.get(name)

    def put(self, name: str, value: Any) -> None:
        self._values[name] = value
        if self.folder:
            with contextlib.suppress(OSError):  # then the others find out for themselves
                write_atomically(self.folder / digest_of(name), json.dumps(value).encode())

    def copy_to(self, other: "SharedRunState") -> None:
        for name, value in self._values.items():
            other.put(name, value)

    def once(self, name: str, find_out: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            if self.folder:
                stack.enter_context(holding(lock_at(self.folder / f"{digest_of(name)}.lock")))
            if self.get(name) is None:
                self.put(name, find_out())
        return self.get(name)
