"""One worker process. Nothing that it does can block or bring down this one."""

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import psutil

from conformance import shipped
from conformance.supervisor.trouble import Died, Raised, Refused
from conformance.worker import wire
from conformance.worker.channel import lacking
from conformance.worker.start import NO_NUMPY

FLOOD_BYTES = 256 << 20  # of output in one request
_LOG_BYTES = 64 << 10
_POLL_SECONDS = 0.2
_STACK_DUMP_SECONDS = 0.5  # after the time-out, for the worker to log where it hangs
_EXIT_SECONDS = 5
_WORKER = shipped.PACKAGE / "worker"


@dataclass(frozen=True)
class Environment:
    python: str
    variables: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, python: str | None, variables: Mapping[str, str]) -> "Environment":
        return cls(python or sys.executable, tuple(sorted(variables.items())))


class Worker:
    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self._replies: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._log = b""
        self._logged = 0
        self._has_replied = False
        self._guard = _start(environment)
        self._readers = [
            threading.Thread(target=self._read_replies, args=(self._guard.stdout,), daemon=True),
            threading.Thread(target=self._read_log, args=(self._guard.stderr,), daemon=True),
        ]
        for reader in self._readers:
            reader.start()

    @property
    def alive(self) -> bool:
        return self._guard.poll() is None

    def log(self) -> str:
        log = self._log
        if len(log) == _LOG_BYTES:  # the cut may have split a secret past recognising
            log = log[_LOG_BYTES // 4 :]
        return log.decode(errors="replace")

    def forget_log(self) -> None:
        self._log = b""

    def resident_bytes(self) -> int:
        """Host memory held by the worker and its children."""
        total = 0
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def ask(
        self,
        operation: str,
        timeout: float,
        on_progress: Callable[[str], None] = lambda text: None,
        **arguments: Any,
    ) -> Any:
        """The operation's result. Raises Trouble."""
        assert self._guard.stdin is not None
        self._logged = 0
        request = {"operation": operation, "arguments": arguments, "timeout": timeout}
        with contextlib.suppress(OSError, ValueError):  # if it is dead, waiting tells how
            wire.send(self._guard.stdin, request)
        while "progress" in (reply := self._next_reply(timeout)):
            on_progress(reply["progress"])
        if "refusal" in reply:
            raise Refused(**reply["refusal"])
        if error := reply.get("exception"):
            raise Raised(f"{error['type']}: {error['text']}", self.log() + error["traceback"])
        return reply["result"]

    def stop(self) -> None:
        family = self._family()  # those that left the process group are beyond the guard
        assert self._guard.stdin is not None
        with contextlib.suppress(OSError):
            self._guard.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._guard.wait(_EXIT_SECONDS)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._guard.kill()
        self._guard.wait()
        for reader in self._readers:
            reader.join(1)

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.alive:
                return psutil.Process(self._guard.pid).children(recursive=True)
        return []

    def _next_reply(self, timeout: float) -> dict[str, Any]:
        deadline = time.monotonic() + timeout + _STACK_DUMP_SECONDS
        while True:
            try:
                reply = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if self._logged > FLOOD_BYTES:
                    message = f"The worker wrote over {FLOOD_BYTES >> 20} MiB of output"
                    raise self._died(message + " and was stopped", "flood") from None
                if time.monotonic() > deadline:
                    message = f"The worker gave no answer in {timeout:g} s and was stopped"
                    raise self._died(message, "hang") from None
                if self.alive:
                    continue
                reply = None  # a stray child may hold the pipe open
            if reply is not None:
                self._has_replied = True
                return reply
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._guard.wait(_EXIT_SECONDS)
            if self._guard.returncode == NO_NUMPY and not self._has_replied:
                self.stop()
                raise Refused(lacking(self.environment.python, ["numpy"]), cause="missing-library")
            raise self._died(f"The worker {_ending(self._guard.returncode)}", "crash")

    def _died(self, message: str, cause: str) -> Died:
        self.stop()
        return Died(message, self.log(), cause)

    def _read_replies(self, pipe: IO[bytes]) -> None:
        with pipe, contextlib.suppress(EOFError, ValueError, OSError):
            while True:
                self._replies.put(wire.receive(pipe))
        self._replies.put(None)

    def _read_log(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := os.read(pipe.fileno(), _LOG_BYTES):
                self._log = (self._log + chunk)[-_LOG_BYTES:]
                self._logged += len(chunk)


def _start(environment: Environment) -> subprocess.Popen[bytes]:
    variables = dict(environment.variables)
    python = shutil.which(environment.python, path=variables.get("PATH"))
    advice = "set `python` in the matrix to an interpreter on this machine."
    if python is None:
        raise Refused(f"There is no Python at {environment.python}: {advice}")
    python = os.path.abspath(python)
    # -I -S: the guard must not run the start-up hooks that the target's environment installs.
    guard = [python, "-I", "-S", str(_WORKER / "guard.py")]
    try:
        return subprocess.Popen(
            [*guard, python, "-u", str(_WORKER / "start.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=variables,
            # Ctrl-C is ours to handle: it would kill the guard before the guard kills the worker.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    except OSError as error:
        raise Refused(f"{python} cannot be started ({error.strerror}): {advice}") from None


def _ending(status: int | None) -> str:
    if status is None:
        return "closed its pipe"
    if status >= 0:
        return f"exited with code {status}"
    known = {int(number): number.name for number in signal.Signals}
    return f"was killed by {known.get(-status, f'signal {-status}')}"
