"""Time and memory with an empty store, against release 0.2.0, on the checks that both have.

The two run at the same time, each on a core of its own. Linux only.
"""

import argparse
import compileall
import contextlib
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import tomli_w

from benchmarks.speed.earlier_commit import CHECKOUT, unpacked
from benchmarks.speed.measuring import Cost, cost_of, holds
from conformance import shipped

RELEASE = "0ae2896"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AIMS = {"check": 0.5, "references": 0.33, "architectures": 0.5}
AIM_FOR_DECODE = 0.15
INSTRUCTIONS = ("avx2", "avx512f", "avx512_bf16", "avx512_fp16", "amx_bf16")


@dataclass
class Watch:
    """What is seen of a command while it runs."""

    out: Path
    started: float = field(default_factory=time.monotonic)
    decode_seconds: float | None = None
    megabytes: float = 0.0  # the peak of all its processes together

    def look(self, process: int) -> None:
        self.megabytes = max(self.megabytes, _megabytes(process))
        if self.decode_seconds is None and any(key[2] == "decode" for key in self.cases()):
            self.decode_seconds = time.monotonic() - self.started

    def cases(self) -> dict[tuple[str, str, str], dict]:
        file = self.out / "cases.jsonl"
        rows = map(json.loads, file.read_bytes().split(b"\n")[:-1] if file.exists() else [])
        return {(row["model"], row["dtype"], row["check"]): row for row in rows}


def _megabytes(process: int) -> float:
    """The processes' own memory, and the mapped files of the one that has the most.

    Their share of the mapped files would depend on whether the rival is running.
    """
    own, mapped = 0, 0
    with contextlib.suppress(psutil.Error):
        for pid in (process, *(each.pid for each in psutil.Process(process).children(True))):
            with contextlib.suppress(OSError, KeyError):
                text = Path(f"/proc/{pid}/smaps_rollup").read_text()
                kib = {name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", text)}
                own, mapped = own + kib["Pss_Anon"], max(mapped, kib["Rss"] - kib["Anonymous"])
    return (own + mapped) * 1024 / 1e6


def commands(earlier: str, scratch: Path, every: int) -> dict[str, Callable[[Path], list[object]]]:
    """The arguments of each job, given its run folder."""
    files = Path(earlier, "conformance", "checks").glob("test_*.py")
    common = sorted({file.stem.removeprefix("test_") for file in files} - {"soak"})
    default = scratch / "default.toml"
    default.write_text(tomli_w.dumps({"extends": ["default"], "checks": common}))
    names = list(shipped.read_toml(shipped.MATRICES / "architectures.toml")["models"])
    sample = scratch / "architectures.toml"
    rules = [
        {"model": name, "reason": "not in the sample"}
        for name in sorted(set(names) - set(names[::every]))
    ]
    sample.write_text(tomli_w.dumps({"extends": ["architectures"], "exclude": rules}))
    return {
        "check": lambda out: ["check", MODEL, "--out", out, "-m", " or ".join(common)],
        "references": lambda out: ["references", default],
        "architectures": lambda out: ["run", sample, "--out", out],
    }


def measure(code: str, core: int, arguments: list[object], out: Path) -> tuple[Cost, Watch]:
    command = ["taskset", "-c", core, sys.executable, "-m", "conformance", *arguments]
    watch, store = Watch(out), f"{out}-store"
    cost = cost_of(command, code, look=watch.look, CONFORMANCE_CACHE=store, OMP_NUM_THREADS="1")
    return cost, watch


def compare(job: str, then: tuple[Cost, Watch], now: tuple[Cost, Watch]) -> bool:
    (old, old_seen), (new, new_seen) = then, now
    for name, (cost, seen) in {RELEASE: then, "now": now}.items():
        decode = f", decode at {seen.decode_seconds:.0f} s" if job == "check" else ""
        print(f"{job}, {name}: {cost} in one process, {seen.megabytes:.0f} MB in all{decode}")
    met = [
        holds("  time", new.seconds / old.seconds, most=AIMS[job]),
        holds("  CPU time", new.cpu_seconds / old.cpu_seconds, most=AIMS[job]),
        holds("  peak memory", new_seen.megabytes / old_seen.megabytes, most=1.0),
    ]
    if job == "check":
        ratio = new_seen.decode_seconds / old_seen.decode_seconds
        met.append(holds("  time until decode's verdict", ratio, most=AIM_FOR_DECODE))
    before, after = old_seen.cases(), new_seen.cases()
    for key in sorted(before.keys() & after.keys()):
        if (was := before[key]["verdict"]) != (verdict := after[key]["verdict"]):
            print(f"  {' '.join(key)} was {was}, and is {verdict}")
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=AIMS, default=list(AIMS))
    parser.add_argument("--every", type=int, default=1, help="take every Nth architecture")
    parser.add_argument("--keep", metavar="DIR", help="keep the runs and stores in this new folder")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        parser.error("This needs two cores.")
    flags = Path("/proc/cpuinfo").read_text().split()
    print("instruction sets:", ", ".join(each for each in INSTRUCTIONS if each in flags))
    met = []
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(2) as pool:
        (scratch := Path(options.keep or temporary).absolute()).mkdir(exist_ok=True)
        rivals = {"then": unpacked(RELEASE, str(scratch)), "now": str(CHECKOUT)}
        for code in rivals.values():
            compileall.compile_dir(Path(code, "conformance"), quiet=2)
        arguments = commands(rivals["then"], scratch, options.every)
        for job in options.jobs:
            outs = [scratch / f"{job}-{name}" for name in rivals]
            words = map(arguments[job], outs)
            met.append(compare(job, *pool.map(measure, rivals.values(), cores, words, outs)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
