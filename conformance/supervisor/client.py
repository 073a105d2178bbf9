"""The typed client of a worker. Nothing that a worker does can block or bring down this process."""

import contextlib
import math
import os
import queue
import subprocess
import time
from collections.abc import Callable
from typing import Any

import psutil

from conformance.supervisor import file_transfer, launching, ranks
from conformance.supervisor.connection import Event, GuardConnection
from conformance.supervisor.errors import (
    ServerDied,
    TakesLong,
    WorkerDied,
    WorkerError,
    WorkerRaised,
    WorkerRefused,
)
from conformance.supervisor.launching import Environment as Environment
from conformance.supervisor.logs import LogTail, Transcript, of_all_ranks
from conformance.worker.protocol.frames import (
    NO_NUMPY,
    Answer,
    Call,
    Failure,
    Part,
    Reply,
    Request,
    lacking,
)
from conformance.worker.protocol.placement import Compilations
from conformance.worker.protocol.records import from_plain, to_plain
from conformance.worker.protocol.verdicts import Cause

FLOOD_BYTES = 256 << 20  # of output in one request
_POLL_SECONDS = 0.2
_STACK_DUMP_SECONDS = 0.5  # after the time-out, for the worker to log where it hangs
_SECONDS_FOR_OTHER_RANKS = 2.0
_SECONDS_BETWEEN_REMINDERS = 30


class Worker:
    """A child process of one rank or several, which answers the requests of the protocol."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.stopped = False
        self.cells: list[str] = []  # the cells that it has run
        self.compilations: Compilations | None = None  # that the last reply reported
        self.deadline = math.inf  # past it, waiting stops the worker and raises TakesLong
        self.host = ""  # once it has started
        self.slurm: dict[str, str] = {}  # the variables that Slurm has set for it
        self._sender = file_transfer.FolderSender()
        self._has_replied = self._is_busy = False
        self._connect()

    def _connect(self) -> None:
        self._quotings = launching.python_quotings(self.environment)
        self._connection = GuardConnection(self.environment, self._quotings.pop(0))

    @property
    def _logs(self) -> list[LogTail]:
        return self._connection.logs

    def _send(self, message: Any) -> None:
        self._connection.send(message)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def alive(self) -> bool:
        return not self.stopped and self._connection.process.poll() is None

    @property
    def is_scheduled(self) -> bool:
        """Whether its launcher is Slurm, which hands out the cards itself."""
        slurm, step = self.slurm, ("SLURM_JOB_ID", "SLURM_STEP_ID")
        is_new = any(slurm.get(name) != os.environ.get(name) for name in step)
        return bool(self.environment.launcher) and "SLURM_STEP_ID" in slurm and is_new

    def rank_logs(self) -> list[str]:
        return [str(tail) for tail in self._logs]

    def log(self, suspect: int | None = None) -> str:
        return of_all_ranks(self.rank_logs(), suspect)

    def transcribe(self, transcript: Transcript | None) -> None:
        """From now on, copy the first rank's log into this."""
        self._logs[0].transcript = transcript

    def forget_log(self) -> None:
        for tail in self._logs:
            tail.clear()

    def resident_bytes(self) -> int:
        """Host memory held by a worker on this machine, and by its children."""
        total = 0
        for process in self._connection.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    def ask(
        self,
        request: Request[Reply],
        timeout: float,
        on_progress: Callable[[str], None] = lambda text: None,
        on_part: Callable[[Part], None] = lambda part: None,
    ) -> Reply:
        """Raises WorkerError."""
        self.await_start(on_progress)
        arguments = to_plain(request)
        if self.environment.launcher and (files := getattr(request, "files", None)):
            sent = self._sender.send(files, lambda piece: self.ask(piece, timeout))
            arguments["files"] = to_plain(sent)
        for tail in self._logs:
            tail.written = 0
        self._is_busy = True
        self._send(vars(Call(request.operation, arguments, timeout)))
        results: dict[int, Reply] = {}
        while len(results) < self.environment.ranks:
            _, rank, content = self._next_reply(timeout, results)
            answer: Answer = from_plain(Answer, content)
            if answer.failure:
                self._is_busy = False
                raise self._failure(rank, answer.failure)
            if answer.progress is None:
                results[rank] = from_plain(request.reply_type, answer.result)
                if rank == 0:
                    self.compilations = from_plain(Compilations, answer.compilations)
            elif answer.part:
                on_part(answer.part)
            elif answer.progress:
                on_progress(answer.progress)
        self._is_busy = False
        reply: Reply = ranks.joined(request, [results[rank] for rank in sorted(results)])
        return reply

    def await_start(self, on_progress: Callable[[str], None]) -> None:
        """Wait with no time-out, since a launcher may sit in a scheduler's queue for hours."""
        remind_at = time.monotonic() + _SECONDS_BETWEEN_REMINDERS / 3
        while not self.host:
            kind, _, content = self._poll() or ("nothing", 0, {})
            if kind == "hello":
                self.host, self.slurm = content["host"], content["slurm"]
            elif kind != "nothing":
                self._start_again()
            elif time.monotonic() > remind_at:
                remind_at += _SECONDS_BETWEEN_REMINDERS
                on_progress(f"waiting for the launcher{self._last_log_line()}")

    def stop(self) -> None:
        self.stopped = True
        self._connection.close()

    def _start_again(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # so that the exit code is its own
            self._connection.process.wait(5)
        self._connection.close()
        if self._connection.process.returncode == launching.ON_A_TERMINAL:
            self.stopped = True
            raise WorkerRefused(
                "The launcher allocates a terminal: remove -t or --pty from `launcher`."
            )
        if self._quotings and not self.stopped:
            self._connection = GuardConnection(self.environment, self._quotings.pop(0))
            return
        self.stopped = True
        ending = f"ended with code {self._connection.process.returncode}{self._last_log_line()}"
        if not self.environment.launcher:
            raise WorkerDied(f"The worker's guard {ending}")
        raise WorkerRefused(
            f"The launcher {ending}: check that it can run {self.environment.python}, and that it "
            "passes its input on, as `docker exec -i` does.",
            cause=Cause.UNREACHABLE,
        )

    def _launchers_log(self) -> str:
        return launching.without_arguments(str(self._connection.own_log), self.environment.launcher)

    def _last_log_line(self) -> str:
        lines = self._launchers_log().strip().splitlines()
        return f" ({lines[-1].strip()[:200]})" if lines else ""

    def _poll(self) -> Event | None:
        if time.monotonic() > self.deadline:
            self.stop()
            raise TakesLong
        ended = self._connection.process.poll() is not None
        try:
            return self._connection.events.get(
                timeout=5 * _POLL_SECONDS if ended else _POLL_SECONDS
            )
        except queue.Empty:
            return ("closed", 0, None) if ended else None  # a stray child may hold the pipe open

    def _next_reply(self, timeout: float, answered: dict[int, Any]) -> Event:
        since = time.monotonic()
        while (event := self._poll()) is None:
            if self._connection.is_silent:
                raise self._lost("fell silent")
            for rank, tail in enumerate(self._logs):
                if tail.written > FLOOD_BYTES:
                    message = f"wrote over {FLOOD_BYTES >> 20} MiB of output and was stopped"
                    raise self._died(rank, message, Cause.FLOOD)
            if time.monotonic() - since > timeout + _STACK_DUMP_SECONDS:
                late = set(range(self.environment.ranks)) - set(answered)
                message = f"gave no answer in {timeout:g} s and was stopped"
                raise self._died(min(late) if len(late) == 1 else None, message, Cause.HANG)
        if event[0] != "reply":
            raise self._ending(event)
        self._has_replied = True
        return event

    def _failure(self, rank: int, failure: Failure) -> WorkerError:
        if self.environment.ranks > 1:
            # A rank also raises when its peer dies, and then the death is the cause.
            deadline = time.monotonic() + _SECONDS_FOR_OTHER_RANKS
            while not failure.cause and time.monotonic() < deadline:
                if (event := self._poll()) and event[0] != "reply":
                    return self._ending(event)
            self.stop()  # or the other ranks could wait for this one for ever
        if failure.cause and failure.server_log is not None:
            self.stop()
            return ServerDied(failure.message, failure.server_log, failure.cause)
        if failure.cause:
            return WorkerRefused(
                failure.message, "", failure.cause, failure.blame, failure.is_inapplicable
            )
        where = f" (in rank {rank})" if self.environment.ranks > 1 else ""
        log = self.log(rank) + failure.traceback
        return WorkerRaised(failure.message + where, log, raised=failure.raised)

    def _ending(self, event: Event) -> WorkerError:
        kind, rank, content = event
        self.stop()
        if kind == "unable":
            return WorkerRefused(f"No worker can be started ({content}): make room, or set TMPDIR.")
        if kind == "closed" and self.environment.launcher:
            return self._lost("was lost")
        if kind == "closed":
            return WorkerDied("The worker's guard was killed", self.log() + self._launchers_log())
        if content["status"] == NO_NUMPY and not self._has_replied:
            return WorkerRefused(
                lacking(self.environment.python, ["numpy"]), cause=Cause.MISSING_LIBRARY
            )
        return self._died(rank, content["words"], Cause.CRASH)

    def _lost(self, how: str) -> WorkerDied:
        self.stop()
        log = self.log() + self._launchers_log()
        return WorkerDied(f"The connection to the worker {how}", log, Cause.CONNECTION_LOST)

    def _died(self, rank: int | None, what: str, cause: Cause) -> WorkerDied:
        self.stop()
        several = self.environment.ranks > 1 and rank is not None
        who = f"Rank {rank} of {self.environment.ranks}" if several else "The worker"
        return WorkerDied(f"{who} {what}", self.log(rank), cause)
