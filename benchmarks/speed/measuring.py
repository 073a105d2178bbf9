"""Time commands against each other."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float  # of all its processes
    megabytes: float  # the peak of the largest one

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s  {self.cpu_seconds:6.1f} CPU s  {self.megabytes:5.0f} MB"


def cost_of(
    command: Sequence[object],
    folder: str,
    status: int = 0,
    look: Callable[[int], None] | None = None,
    **variables: str,
) -> Cost:
    """Linux only. While the command runs, `look` is given its process id twice a second."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.monotonic()
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=folder,
            env={**os.environ, **variables},
            stdout=output,
            stderr=output,
        )
        while look and not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            look(process.pid)
            time.sleep(0.5)
        _, ending, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
        process.returncode = os.waitstatus_to_exitcode(ending)
        if process.returncode != status:
            output.seek(0)
            raise SystemExit(f"{command} ended with {process.returncode}:\n{output.read()[-4000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def medians(rivals: dict[str, Callable[[], Cost]], rounds: int) -> dict[str, Cost]:
    """They take turns, so that a change in the machine's load falls on all."""
    taken = [{name: measure() for name, measure in rivals.items()} for _ in range(rounds)]
    costs = {}
    for name in rivals:
        columns = zip(*(vars(each[name]).values() for each in taken), strict=True)
        costs[name] = Cost(*map(statistics.median, columns))
        print(f"{name:<36}{costs[name]}")
    print(f"medians of {rounds}; load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    return costs


def holds(what: str, figure: float, least: float = 0, most: float = float("inf")) -> bool:
    is_met = least <= figure <= most
    target = f"at least {least:g}" if least else f"at most {most:g}"
    print(f"{what:<52}{figure:7.2f}  {target}: {'met' if is_met else 'MISSED'}")
    return is_met
