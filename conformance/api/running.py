"""The child process that holds the run, as the caller sees it."""

import contextlib
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import IO, Any

import psutil

from conformance import shipped
from conformance.api.arguments import Arguments
from conformance.worker.protocol import wire
from conformance.worker.protocol.frames import Call
from conformance.worker.protocol.live import LiveFacts
from conformance.worker.protocol.records import Record, to_plain

# The caller may have found this package by its own `sys.path`. Its folder must shadow no module.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "sys.argv[1] in sys.path or sys.path.insert(0, sys.argv[1]); "
    "from conformance.api.child import main; sys.exit(main())"
)
_OF_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE")  # a reference would wait for other ranks
_POLL_SECONDS = 0.2  # on Windows, an endless wait would not hear Ctrl-C
_EXIT_SECONDS = 10.0  # for an interrupted run to end its workers and finish its folder


class ChildRun:
    """It speaks over its own standard pipes. No part of it outlives the `with` block."""

    def __init__(self) -> None:
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PYTEST_") and name not in _OF_TORCHRUN
        }
        ours = {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONIOENCODING": "utf-8",
            "PY_COLORS": "0",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, str(shipped.PACKAGE.parent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**variables, **ours},
            start_new_session=True,  # Ctrl-C is for the caller, which then ends the run
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        # A frame, a line of the run's output, or None at the end of either pipe.
        self._events: queue.SimpleQueue[dict[str, Any] | str | None] = queue.SimpleQueue()
        self._has_begun = False
        self._readers = [
            threading.Thread(target=self._read_frames, args=(self._process.stdout,), daemon=True),
            threading.Thread(target=self._read_output, args=(self._process.stderr,), daemon=True),
        ]
        for reader in self._readers:
            reader.start()

    def __enter__(self) -> "ChildRun":
        return self

    def __exit__(self, *_: object) -> None:
        process, family = self._process, []
        try:
            with contextlib.suppress(psutil.Error):
                if process.poll() is None:
                    family = psutil.Process(process.pid).children(recursive=True)
            assert process.stdin is not None
            with contextlib.suppress(OSError):
                process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS if self._has_begun else 0)
        finally:  # also at a second Ctrl-C
            process.kill()
            for member in family:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            process.wait()
            for reader in self._readers:
                reader.join(1)

    def begin(self, given: Arguments, facts: LiveFacts) -> None:
        self._has_begun = True
        self.send(given)
        self.send(facts)

    def send(self, record: Record) -> None:
        frame = wire.frame(to_plain(record))
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # the child is gone, which `calls` reports
            self._process.stdin.write(frame)
            self._process.stdin.flush()

    def calls(self) -> Iterator[Call]:
        """The run's requests, until it ends. Its progress goes to stderr meanwhile."""
        said: deque[str] = deque(maxlen=20)
        open_pipes = len(self._readers)
        while open_pipes:
            try:
                event = self._events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if event is None:
                open_pipes -= 1
            elif isinstance(event, str):
                said.append(event)
                with contextlib.suppress(OSError, ValueError):  # closed, or of a narrow encoding
                    print(event, file=sys.stderr, flush=True)
            elif "problem" in event:
                raise ValueError(event["problem"])
            else:
                yield Call(**event)
        if status := self._process.wait():
            lines = "\n".join(said)
            raise RuntimeError(f"The run's process ended with code {status}. It said:\n{lines}")

    def _read_frames(self, pipe: IO[bytes]) -> None:
        with pipe, contextlib.suppress(EOFError, OSError):
            while True:
                self._events.put(wire.receive(pipe))
        self._events.put(None)

    def _read_output(self, pipe: IO[bytes]) -> None:
        with pipe, contextlib.suppress(OSError):
            for line in pipe:
                if text := line.decode(errors="replace").rstrip():
                    self._events.put(text)
        self._events.put(None)
