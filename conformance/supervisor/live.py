"""The worker of a live model: the process that called `conformance.check`, and that started us."""

import _thread
import contextlib
import os
import platform
import queue
import threading
from typing import Any, ClassVar

from conformance.supervisor.client import Worker
from conformance.supervisor.connection import Event
from conformance.supervisor.errors import WorkerRefused
from conformance.supervisor.logs import LogTail
from conformance.worker.protocol import wire

_POLL_SECONDS = 0.2  # an endless wait would not hear an interrupt


class Caller:
    """This process's standard pipes, moved aside so that nothing else reads or writes them.

    The caller ends the run by closing its end, which also happens if it dies.
    """

    connected: ClassVar["Caller | None"] = None

    def __init__(self) -> None:
        self.log = LogTail()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        reading, self._pipe = os.dup(0), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        threading.Thread(target=self._read, args=(reading,), daemon=True).start()
        Caller.connected = self

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # the caller is gone, and `_read` interrupts us
            wire.send(self._pipe, message)

    def receive(self) -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(timeout=_POLL_SECONDS)

    def _read(self, descriptor: int) -> None:
        frames = wire.Frames()
        with contextlib.suppress(OSError):
            while piece := os.read(descriptor, 1 << 20):
                for message in frames.feed(piece):
                    self._inbox.put(message)
        _thread.interrupt_main()


class LiveWorker(Worker):
    """It is never killed, so a request has no time-out. Raises WorkerRefused if there is none."""

    def _connect(self) -> None:
        if Caller.connected is None:
            raise WorkerRefused("Only conformance.check(model) can judge a live model.")
        self._caller, self.host = Caller.connected, platform.node()

    @property
    def alive(self) -> bool:
        return not self.stopped

    def stop(self) -> None:
        self.stopped = True

    @property
    def _logs(self) -> list[LogTail]:
        return [self._caller.log]

    def _send(self, message: Any) -> None:
        self._caller.send(message)

    def _next_reply(self, timeout: float, answered: dict[int, Any]) -> Event:
        reply = self._caller.receive()
        self._caller.log.add(reply["warnings"].encode(errors="replace"))
        return "reply", 0, reply["answer"]
