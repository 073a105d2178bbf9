"""A server that the suite starts for one cell. The guard ends it together with the worker."""

from __future__ import annotations

import contextlib
import http.client
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator

from ...protocol import channel, guard
from ...protocol.checkpoints import ModelFiles
from ...protocol.frames import Inapplicable, Refusal, ServerGone, in_words
from ...protocol.server_command import LOOPBACK, filled_in, on_loopback, paths_of, why_unusable
from ...protocol.verdicts import Cause
from ..vllm.warm_up import bytes_written, progress_while_writing
from . import ports

_STARTS = 3  # a stranger may take the port while the server loads
_PAUSE = 0.05
_SECONDS_TO_END = 10  # vLLM answers with errors for a while after its engine has died
_DEFAULTS = {"LLAMA_LOG_VERBOSITY": "4"}  # below that, the log shows neither device nor dtype
_VARIABLES = {"PYTHONUNBUFFERED": "1", "LLAMA_ARG_HOST": LOOPBACK}


def found_program(program: str) -> str:
    if found := shutil.which(program):
        return found
    raise Refusal(
        f"The server cannot be started: there is no program {program}. Install it, add its folder "
        "to PATH in the target's `env`, or write its full path in `command`."
    )


class ServerProcess:
    """Starts a server, waits until it answers, and copies its log into the worker's."""

    def __init__(self, command: list[str], files: ModelFiles) -> None:
        if problem := why_unusable(command, files.artifact):
            raise Refusal(problem)
        self._values = paths_of(files)
        self._command = on_loopback(command)
        descriptor, self._log = tempfile.mkstemp(".log", "server-", os.getcwd())
        os.close(descriptor)
        self._copied, self._copying = 0, threading.Lock()
        self._watching = contextlib.ExitStack()
        self._process: subprocess.Popen[bytes]
        self._well_until = 0  # errors in the log before this byte did not end the server
        self.port = 0

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}/v1"

    def start(self) -> None:
        # No proxy of the site can reach this host's loopback.
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = f"{exempt},{LOOPBACK}" if exempt else LOOPBACK
        for _ in range(_STARTS):
            self.port = self._watching.enter_context(ports.reserve()).getsockname()[1]
            self._spawn()
            self._watching.enter_context(channel.repeating(self._copy_log, 4 * _PAUSE))
            if self._comes_to_answer():
                return
            self.stop()
        raise Refusal(
            f"In {_STARTS} starts, the server's port was held by a process that `command` did not "
            "start. The command must run the server itself, in the foreground. For a server in a "
            "container or on another host, use `launcher`."
        )

    def log(self, start: int = 0) -> str:
        with open(self._log, "rb") as log:
            log.seek(start)
            return log.read().decode(errors="replace")

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Raises ServerGone if the server ends, whatever the block makes of that."""
        self._require_running()
        try:
            yield
        except Exception as error:
            if not isinstance(error, (Inapplicable, TimeoutError)):
                self._await_its_end()
            self._require_running()
            raise
        self._require_running()
        self._well_until = self._copied

    def _await_its_end(self) -> None:
        """A server that has failed a request may be about to end."""
        channel.progress("")
        patience = min(_SECONDS_TO_END, channel.timeout / 3)
        if self._status("/health", patience) in (None, 500, 503):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)

    def _require_running(self) -> None:
        status = self._process.poll()
        self._copy_log()
        if status is not None:
            ending = f"The server {guard.describe(status)}"
            raise ServerGone(ending, self.log(self._well_until), Cause.CRASH)

    def stop(self) -> None:
        family = ports.family_of(self._process.pid) if self._process.poll() is None else []
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(min(_SECONDS_TO_END, channel.timeout / 3))
        for pid in family:
            with contextlib.suppress(OSError):
                os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        self._watching.close()

    def _spawn(self) -> None:
        program, *arguments = filled_in(self._command, {**self._values, "port": str(self.port)})
        found = found_program(program)
        guard.start_understudy()
        try:
            with open(self._log, "ab") as log:
                self._process = subprocess.Popen(
                    [found, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**_DEFAULTS, **os.environ, **_VARIABLES},
                )
        except OSError as error:
            raise Refusal(
                f"The server cannot be started ({error.strerror}): check that {program} is a "
                "program for this machine."
            ) from None

    def _comes_to_answer(self) -> bool:
        """False if a stranger holds the port. The stranger is sent no request."""

        def written() -> int:
            return os.path.getsize(self._log) + bytes_written()

        with progress_while_writing("the server has been starting", written) as silence:
            while True:
                has_ended = self._process.poll() is not None
                if ports.is_open(self.port):
                    if ports.is_held_by(ports.family_of(self._process.pid), self.port):
                        if self._status("/v1/models", channel.timeout / 10) not in (None, 503):
                            return True
                    elif ports.is_open(self.port):  # or it was ours, and has just ended
                        return False
                if has_ended:
                    self._require_running()
                if silence() > 0.8 * channel.timeout:  # before the supervisor blames the worker
                    message = f"The server got no further for {in_words(silence())}"
                    raise ServerGone(message, self.log(), Cause.HANG)
                time.sleep(_PAUSE)

    def _status(self, route: str, seconds: float) -> int | None:
        connection = http.client.HTTPConnection(LOOPBACK, self.port, timeout=seconds)
        try:
            connection.request("GET", route)
            return connection.getresponse().status
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()

    def _copy_log(self) -> None:
        with self._copying, open(self._log, "rb") as log:
            log.seek(self._copied)
            while chunk := log.read(guard.CHUNK):
                self._copied += os.write(2, chunk)
                log.seek(self._copied)
