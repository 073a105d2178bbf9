"""What is kept of workers' logs."""

import threading

from conformance.results.wording.excerpts import with_short_stacks

_KEPT_BYTES = 64 << 10
_TRANSCRIBED_BYTES = 512 << 10  # between two readings
_LINES_OF_ALL_RANKS = 36  # what a case's log has room for


class Transcript:
    """A log that is read as it grows. It is cut only between lines, so that it can be scrubbed."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._lock = threading.Lock()

    def add(self, chunk: bytes) -> None:
        with self._lock:
            self._unread += chunk
            if len(self._unread) > _TRANSCRIBED_BYTES:
                kept = _TRANSCRIBED_BYTES // 4
                first, _, _ = self._unread[:kept].rpartition(b"\n")
                _, _, last = self._unread[-kept:].partition(b"\n")
                self._unread = first + b"\n[lines left out]\n" + last

    def read(self) -> str:
        """The lines that have come since the last reading."""
        with self._lock:
            lines, ending, self._unread = self._unread.rpartition(b"\n")
        return (lines + ending).decode(errors="replace")


class LogTail:
    """The last bytes of a log, and a count of all that was written."""

    def __init__(self) -> None:
        self._bytes = b""
        self.written = 0
        self.transcript: Transcript | None = None  # which gets a copy of all

    def add(self, chunk: bytes) -> None:
        if chunk:
            self._bytes = (self._bytes + chunk)[-_KEPT_BYTES:]
            self.written += len(chunk)
            if transcript := self.transcript:
                transcript.add(chunk)

    def clear(self) -> None:
        self._bytes = b""

    def __str__(self) -> str:
        kept = self._bytes
        if len(kept) == _KEPT_BYTES:  # the cut may have split a secret, which scrubbing would miss
            kept = kept[_KEPT_BYTES // 4 :]
        return kept.decode(errors="replace")


def of_all_ranks(logs: list[str], suspect: int | None) -> str:
    """The last lines of each rank's log, and then the whole log of the rank at fault."""
    if len(logs) == 1:
        return logs[0]
    share = max(1, _LINES_OF_ALL_RANKS // len(logs) - 1)
    frames = 1 if share < 10 else 3  # so few that the innermost is among a rank's last lines
    parts = []
    for rank in sorted(range(len(logs)), key=lambda rank: rank == suspect):
        if rank == suspect:
            lines = logs[rank].splitlines()
        else:
            lines = with_short_stacks(logs[rank], frames).splitlines()[-share:]
        parts += [f"--- rank {rank} ---", *lines]
    return "\n".join(parts) + "\n"
