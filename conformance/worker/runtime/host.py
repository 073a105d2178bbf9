"""The machine that this worker is on: its software, cores and memory. Nothing imports torch."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
import re
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

from ..protocol.digests import digest_of
from ..protocol.handlers import handles
from ..protocol.hosts import ResidentBytes, UseThreads
from ..protocol.records import to_plain
from ..protocol.software import Fingerprint
from .packages import reference_packages
from .search_path import change_times

_CHOOSE_INSTRUCTIONS = ("ATEN_", "ONEDNN_", "DNNL_", "MKL_ENABLE")
# A control group's files: its limit, its usage, and the part of that which can be dropped.
_CGROUPS = (
    ("", "memory.max", "memory.current", "(?:in)?active_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)


def _read(path: Path | str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


@handles(Fingerprint)
def fingerprint() -> str:
    processor = re.search(r"^(flags|Features)\s*:.*", _read("/proc/cpuinfo"), re.MULTILINE)
    parts: list[Any] = [platform.node(), platform.machine(), processor and processor[0]]
    parts += sorted(pair for pair in os.environ.items() if pair[0].startswith(_CHOOSE_INSTRUCTIONS))
    parts += [sys.executable, to_plain(reference_packages())]
    parts += [each.version for each in importlib.metadata.distributions(name="tokenizers")]
    return digest_of([*parts, change_times()])


@handles(ResidentBytes)
def resident_bytes() -> int:
    if sys.platform == "win32":
        counters = _windows_record("psapi", "GetProcessMemoryInfo", "IIQQ" + "Q" * 6)
        return int(counters[3])
    if pages := _read("/proc/self/statm"):
        return int(pages.split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) << 10


@handles(UseThreads)
def use_threads(count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(count)  # torch reads it as it is imported
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def host_memory() -> tuple[int, int]:
    """The bytes that this process could be given: in all, and now."""
    total, free = _machine_memory()
    for limit, used in _limits():
        total, free = min(total, limit), min(free, limit - used)
    return total, free


def _machine_memory() -> tuple[int, int]:
    if sys.platform == "win32":
        status = _windows_record("kernel32", "GlobalMemoryStatusEx", "II" + "Q" * 7)
        return status[2], status[3]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = re.search(r"MemAvailable:\s*(\d+)", _read("/proc/meminfo"))
    return total, int(available[1]) << 10 if available else total


def _limits() -> list[tuple[int, int]]:
    """The limit and the usage of each control group around us: a container's, a Slurm job's."""
    found = []
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller, limit_file, usage_file, cached in _CGROUPS:
            if controller not in controllers.split(","):
                continue
            for each in (Path(group), *Path(group).parents):
                folder = Path(f"/sys/fs/cgroup/{controller}{each}")
                if (limit := _read(folder / limit_file).strip()).isdigit():
                    caches = re.findall(rf"^{cached} (\d+)", _read(folder / "memory.stat"), re.M)
                    used = int(_read(folder / usage_file) or 0) - sum(map(int, caches))
                    found.append((int(limit), used))
    return found


def _windows_record(library: str, function: str, layout: str) -> tuple[int, ...]:
    """Have Windows fill a record that begins with its own size."""
    import ctypes

    size = struct.calcsize(layout)
    record = ctypes.create_string_buffer(struct.pack("I", size), size)
    call = getattr(vars(ctypes)["windll"], library)[function]
    this_process = ctypes.c_void_p(-1)
    call(*((this_process, record, size) if library == "psapi" else (record,)))
    return struct.unpack(layout, record.raw)
