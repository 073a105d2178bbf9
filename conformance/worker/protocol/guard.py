"""Start a worker's ranks, relay their pipes, and kill all when one ends or the supervisor goes.

A hung worker cannot notice that the supervisor has gone; this process, which only reads a pipe,
can. It is one file with no import of ours, so that it can be piped into a remote Python.

Both directions use lines of base64, which survive a launcher that buffers lines or changes their
ends. The first line in is the `Order`, an empty one is a heartbeat, and the rest go to all ranks.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import glob
import json
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from typing import IO, Any, Callable, NamedTuple, TypedDict

MARK = b"@conformance "
CHUNK = 48 << 10
PULSES = 6  # heartbeats within one time-out (`patience`)
_SCRATCH_VARIABLE = "CONFORMANCE_SCRATCH"
_UNDERSTUDY = "understudy"
_SECONDS_TO_GO = 3
_WINDOWS_FAULTS = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}
_output_lock = threading.Lock()


def tell(kind: str, rank: int = 0, payload: bytes = b"") -> None:
    line = b"%s%s %d %s\n" % (MARK, kind.encode(), rank, base64.b64encode(payload))
    with _output_lock, contextlib.suppress(OSError):
        while line:
            line = line[os.write(1, line) :]


class HostInfo(TypedDict):
    """Where a guard runs."""

    host: str
    slurm: dict[str, str]


class Order(TypedDict):
    """What a guard is to start."""

    python: str
    ranks: int
    folder: str  # of the worker's code, unless that comes in `sources`
    sources: dict[str, str]
    variables: dict[str, str]
    unset: list[str]


def host_info() -> HostInfo:
    host = socket.gethostname()
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        host = file.read().strip()  # the same in all containers of one machine
    slurm = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_GPUS", "SLURMD_NODENAME")
    return {
        "host": host,
        "slurm": {name: os.environ[name] for name in slurm if name in os.environ},
    }


def kill_strays(scratch: str) -> None:
    """On Linux, kill all that a guard started, even processes that left its process group."""
    token = os.fsencode(f"{_SCRATCH_VARIABLE}={scratch}\0")
    for path in glob.glob("/proc/[0-9]*/environ"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if token in file.read() and (pid := int(path.split("/")[2])) != os.getpid():
                os.kill(pid, 9)


class Process(NamedTuple):
    """A process of this host."""

    pid: int
    parent: int
    session: int


def running_processes() -> list[Process]:
    """Only Linux lists them."""
    found = []
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            state, parent, _, session = file.read().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                found.append(Process(int(path.split("/")[2]), int(parent), int(session)))
    return found


def _kill_sessions(sessions: list[int]) -> None:
    """Wait until their processes have gone, since only then are their cards free."""
    deadline = time.monotonic() + _SECONDS_TO_GO
    while time.monotonic() < deadline:
        left = {each.pid for each in running_processes() if each.session in sessions}
        if not (left := left - {os.getpid()}):
            return
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, 9)
        time.sleep(0.01)


@functools.cache
def start_understudy() -> subprocess.Popen[bytes] | None:
    """For a worker that starts a server: a process that ends the server if the guard is killed.

    A worker dies with its guard, but its children do not. On Windows, the job ends them.
    """
    if sys.platform == "win32" or _SCRATCH_VARIABLE not in os.environ:
        return None
    command = [sys.executable, "-I", "-S", __file__, _UNDERSTUDY]
    return subprocess.Popen(command, stdin=subprocess.PIPE)


def _understudy() -> None:
    if sys.platform != "win32":
        sys.stdin.read()  # until the worker has gone
        kill_strays(os.environ[_SCRATCH_VARIABLE])
        _kill_sessions([os.getsid(0)])
        os.killpg(0, signal.SIGKILL)


def _in_background(job: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=job, args=arguments, daemon=True)
    thread.start()
    return thread


def _with_programs_of(python: str, path: str) -> str:
    """Stacks look for the tools that are installed beside them, such as ninja, on the PATH.

    A folder that is listed keeps its place, or /usr/bin would hide what the user put before it.
    """
    folder = os.path.dirname(os.path.abspath(python))
    return path if folder in path.split(os.pathsep) else folder + os.pathsep + path


def _for_rank(variables: dict[str, str], rank: int, ranks: int) -> dict[str, str]:
    own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    variables = {name: text for name, text in variables.items() if name not in own}
    modules = variables.get("HABANA_VISIBLE_MODULES", "").replace(",", " ").split()
    if len(modules) == ranks:  # or its first call would acquire any Gaudi
        variables["HLS_MODULE_ID"] = modules[rank]
    return {**variables, **own} if ranks > 1 else variables


class _WindowsJob:
    """Processes that Windows ends together with all their children, also if the guard is killed."""

    def __init__(self) -> None:
        import ctypes

        self._kernel, self._as_handle = vars(ctypes)["WinDLL"]("kernel32"), ctypes.c_void_p
        self._kernel.CreateJobObjectW.restype = ctypes.c_void_p
        self._job = ctypes.c_void_p(self._kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # a JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = 0x2000  # JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        self._kernel.SetInformationJobObject(self._job, 9, limits, ctypes.sizeof(limits))

    def add(self, child: Any) -> None:
        self._kernel.AssignProcessToJobObject(self._job, self._as_handle(int(child._handle)))

    def kill(self) -> None:
        self._kernel.TerminateJobObject(self._job, 1)


class Guard:
    """The parent of a worker's ranks: starts them, relays their pipes, and kills them."""

    def __init__(self, scratch: str) -> None:
        self.scratch = scratch
        self.ranks: list[subprocess.Popen[bytes]] = []
        self.relays: list[threading.Thread] = []
        self.inboxes: list[queue.SimpleQueue[bytes]] = []
        self.endings: queue.SimpleQueue[tuple[int, int] | None] = queue.SimpleQueue()
        self.heard = time.monotonic()
        self.is_dismissed = False
        self.job = _WindowsJob() if sys.platform == "win32" else None

    def dismiss(self, *_: Any) -> None:
        self.is_dismissed = True
        self.endings.put(None)

    def start(self, order: Order) -> None:
        folder = order["folder"] or self._unpack(order["sources"])
        python = order["python"] if os.path.dirname(order["python"]) else sys.executable
        variables = {name: text for name, text in os.environ.items() if name not in order["unset"]}
        variables.update(order["variables"], **{_SCRATCH_VARIABLE: self.scratch})
        variables["PATH"] = _with_programs_of(python, variables.get("PATH") or os.defpath)
        for rank in range(order["ranks"]):
            child = subprocess.Popen(
                [python, "-u", os.path.join(folder, "runtime", "start.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self.scratch,  # some stacks write into the working folder
                env=_for_rank(variables, rank, order["ranks"]),
                start_new_session=True,
            )
            self.ranks.append(child)
            if self.job:
                self.job.add(child)
            # A queue for each: a write to a hung rank must not keep us from seeing the end.
            self.inboxes.append(queue.SimpleQueue())
            _in_background(self._feed, child.stdin, self.inboxes[rank])
            _in_background(self._wait, child, rank)
            self.relays.append(_in_background(self._relay, child.stdout, "reply", rank))
            self.relays.append(_in_background(self._relay, child.stderr, "log", rank))

    def listen(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            for line in sys.stdin.buffer:
                self.heard = time.monotonic()
                for inbox in self.inboxes:
                    inbox.put(base64.b64decode(line))
        self.endings.put(None)

    def watch(self, patience: float) -> None:
        """Send heartbeats, and end on silence: a lost network connection closes no pipe."""
        while time.monotonic() - self.heard < patience:
            time.sleep(patience / PULSES)
            if not _output_lock.locked():
                _in_background(tell, "pulse")
        self.endings.put(None)

    def kill(self) -> None:
        if self.job:
            self.job.kill()
        for child in self.ranks:
            with contextlib.suppress(OSError):
                if sys.platform == "win32":
                    child.kill()
                else:
                    os.killpg(child.pid, signal.SIGKILL)
        kill_strays(self.scratch)
        _kill_sessions([child.pid for child in self.ranks])
        for child in self.ranks:  # its card is free only once it has gone
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_SECONDS_TO_GO)

    def _unpack(self, sources: dict[str, str]) -> str:
        folder = os.path.join(self.scratch, "conformance", "worker")
        for name, text in sources.items():
            path = os.path.join(folder, name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
        return folder

    def _feed(self, pipe: IO[bytes], inbox: queue.SimpleQueue[bytes]) -> None:
        with contextlib.suppress(OSError):
            while True:
                pipe.write(inbox.get())
                pipe.flush()

    def _relay(self, pipe: IO[bytes], kind: str, rank: int) -> None:
        while chunk := os.read(pipe.fileno(), CHUNK):
            tell(kind, rank, chunk)

    def _wait(self, child: subprocess.Popen[bytes], rank: int) -> None:
        self.endings.put((rank, child.wait()))


def describe(status: int) -> str:
    """Describe an exit status here, as signal numbers differ between systems."""
    if status >= 0xC0000000:
        return f"was ended by {_WINDOWS_FAULTS.get(status, 'a Windows exception')} (0x{status:X})"
    if status >= 0:
        return f"exited with code {status}"
    known = {int(number): number.name for number in signal.Signals}
    return f"was killed by {known.get(-status, f'signal {-status}')}"


def _serve(guard: Guard, patience: float | None) -> None:
    guard.start(json.loads(base64.b64decode(sys.stdin.buffer.readline())))
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), guard.dismiss)
    _in_background(guard.listen)
    if patience:
        _in_background(guard.watch, patience)
    ending = guard.endings.get()
    guard.kill()
    if ending is not None and ending[1] == -signal.SIGTERM:
        time.sleep(1)  # a cancelled job's SIGTERM may reach a rank before us, and is no crash
    if ending is not None and not guard.is_dismissed:
        rank, status = ending
        deadline = time.monotonic() + 2
        for relay in guard.relays:  # relay the remaining output first
            relay.join(max(0, deadline - time.monotonic()))
        report = {"status": status, "words": describe(status)}
        _in_background(tell, "end", rank, json.dumps(report).encode()).join(5)


def main(patience: float | None = None) -> None:
    """With `patience`, a supervisor that is silent for that many seconds counts as gone."""
    try:
        tell("hello", payload=json.dumps(host_info()).encode())
        guard = Guard(tempfile.mkdtemp(prefix="conformance-"))
        try:
            tell("scratch", payload=os.fsencode(guard.scratch))
            _serve(guard, patience)
        except BaseException:
            guard.kill()
            raise
        finally:
            shutil.rmtree(guard.scratch, ignore_errors=True)
    except OSError as error:
        tell("unable", payload=str(error).encode())
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    os._exit(0)  # or an interactive Python would keep reading stdin


if __name__ == "__main__":
    if sys.argv[1:] == [_UNDERSTUDY]:
        _understudy()
    main()
