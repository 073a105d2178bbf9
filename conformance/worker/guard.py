"""Run a command, relay our input to it, and kill it with its children when that input closes.

A hung worker cannot notice that the controller has died; this process, which only reads a pipe,
can. It ends the way the command ended, so the controller sees the true exit code or signal.
"""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading


def kill_with_children(child: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(child.pid)], capture_output=True)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)


def relay_input(child: subprocess.Popen[bytes]) -> None:
    # Two threads and a queue: a write to a hung child must not keep us from seeing the end.
    pending: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        while chunk := os.read(0, 1 << 16):
            pending.put(chunk)
        kill_with_children(child)

    def write() -> None:
        assert child.stdin is not None
        with contextlib.suppress(OSError):
            while True:
                child.stdin.write(pending.get())
                child.stdin.flush()

    for job in (read, write):
        threading.Thread(target=job, daemon=True).start()


def exit_like(status: int) -> None:
    if status < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status - (1 << 32) if status >= 1 << 31 else status)


def main(command: list[str]) -> None:
    scratch = tempfile.mkdtemp(prefix="conformance-")  # some stacks write into the working folder
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, cwd=scratch, start_new_session=True
        )
        signal.signal(signal.SIGTERM, lambda *_: kill_with_children(child))
        relay_input(child)
        status = child.wait()
        kill_with_children(child)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    exit_like(status)


if __name__ == "__main__":
    main(sys.argv[1:])
