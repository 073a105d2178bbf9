"""Tell an engine that is warming up from one that hangs."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ...protocol import channel
from ...protocol.frames import in_words

_MOST_TIMEOUTS = 10  # an engine can also repeat for ever that it is waiting
_LONGEST_PAUSE = 5.0
_LEAST_BYTES = 32  # an idle thread writes a few to wake another


def bytes_written() -> int:
    """By the worker's session, which holds all that it has started. Only Linux keeps the count."""
    total = 0
    if sys.platform == "linux":
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):  # the process has ended
                if os.getsid(int(pid)) == os.getsid(0):
                    counts = Path("/proc", pid, "io").read_text()
                    total += sum(map(int, re.findall(r"wchar: (\d+)", counts)))
    return total


@contextlib.contextmanager
def progress_while_writing(
    what: str, count: Callable[[], int] = bytes_written
) -> Iterator[Callable[[], float]]:
    """Report progress for as long as this process or its children write logs or compiled code.

    Processor time would be no sign, as ranks that wait for each other spin. Yields a function
    that gives the seconds since the last report.
    """
    started = reported = time.monotonic()
    written: int | None = None  # not read before the first pause, which a short call never reaches

    def look() -> None:
        nonlocal reported, written
        if (now := time.monotonic()) - started > _MOST_TIMEOUTS * channel.timeout:
            return
        if written is not None and count() - written >= _LEAST_BYTES:
            channel.progress(f"{what}, for {in_words(now - started)} so far")
            reported = now
        written = count()  # which now includes that report

    with channel.repeating(look, min(_LONGEST_PAUSE, channel.timeout / 5)):
        yield lambda: time.monotonic() - reported
