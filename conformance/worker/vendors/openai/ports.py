"""Find a port for a server, and find out whose server listens on it."""

from __future__ import annotations

import contextlib
import glob
import os
import random
import socket
import sys
from pathlib import Path
from typing import Any

from ...protocol.frames import Refusal, lacking
from ...protocol.guard import running_processes
from ...protocol.server_command import LOOPBACK
from ...protocol.verdicts import Cause

_PORTS = range(20_000, 32_000)  # below those that systems give to outgoing connections
_TRIES = 200
_LISTENING = "0A"  # a socket's state in /proc/net/tcp


def reserve() -> socket.socket:
    """A UDP socket on a port that is free for TCP. While it is open, no other cell takes that port.

    A TCP socket could not hold the port, since the server has to bind it, perhaps minutes later.
    """
    for port in random.SystemRandom().sample(_PORTS, _TRIES):
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        with contextlib.suppress(OSError), socket.socket() as trial:
            reservation.bind((LOOPBACK, port))
            trial.bind((LOOPBACK, port))
            return reservation
        reservation.close()
    raise Refusal(f"No port of {LOOPBACK} from {_PORTS[0]} to {_PORTS[-1]} is free for the server.")


def is_open(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, port), timeout=1):
        return True
    return False


def family_of(pid: int) -> list[int]:
    """The process and all its descendants."""
    if sys.platform != "linux":
        with contextlib.suppress(_psutil().Error):
            return [pid, *(each.pid for each in _psutil().Process(pid).children(recursive=True))]
        return [pid]
    family, processes = [pid], running_processes()
    for member in family:
        family += [each.pid for each in processes if each.parent == member]
    return family


def is_held_by(pids: list[int], port: int) -> bool:
    """Whether one of these processes listens on the port."""
    if sys.platform != "linux":
        return any(port in _ports_by_psutil(pid) for pid in pids)
    tables = (Path(name).read_text() for name in glob.glob("/proc/net/tcp*"))
    rows = (line.split() for table in tables for line in table.splitlines()[1:])
    listeners = {
        f"socket:[{row[9]}]"
        for row in rows
        if row[3] == _LISTENING and row[1].endswith(f":{port:04X}")
    }
    for descriptor in (each for pid in pids for each in glob.glob(f"/proc/{pid}/fd/*")):
        with contextlib.suppress(OSError):  # it has been closed
            if os.readlink(descriptor) in listeners:
                return True
    return False


def _ports_by_psutil(pid: int) -> list[int]:
    with contextlib.suppress(_psutil().Error):
        sockets = _psutil().Process(pid).net_connections("tcp")
        return [each.laddr.port for each in sockets if each.status == "LISTEN"]
    return []


def _psutil() -> Any:
    try:
        import psutil
    except ImportError:
        raise Refusal(lacking(sys.executable, ["psutil"]), Cause.MISSING_LIBRARY) from None
    return psutil
