"""Keep the C library from holding on to the memory of tensors that are gone."""

from __future__ import annotations

import ctypes
import sys
import time

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_SECONDS_BETWEEN = 0.5
_due = 0.0


def return_free_memory() -> None:
    """Blocks of a few megabytes fragment glibc's heap, which then grows with the model."""
    global _due
    if _trim and time.monotonic() > _due:
        _trim(0)
        _due = time.monotonic() + _SECONDS_BETWEEN
