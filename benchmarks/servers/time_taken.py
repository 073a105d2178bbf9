"""The checks that a server took in release 0.2.0, timed there and on this checkout.

    python -m benchmarks.servers.time_taken

LLAMA_SERVER names llama.cpp's server, which is started anew for each run. Linux only.
"""

import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.servers.faults import SOURCE
from benchmarks.servers.gguf_files import write_gguf
from benchmarks.servers.proxy import proxy
from benchmarks.speed.earlier_commit import CHECKOUT, unpacked
from benchmarks.speed.measuring import Cost, cost_of, holds
from conformance.worker.checkpoints.hub import fetch
from tests.support.llama import llama_server

RELEASE = "0ae2896"
CHECKS = ["load", "decode", "generate", "chat", "long", "repeat", "shapes", "concurrent"]


def _cpu_of_children() -> float:
    return sum(os.times()[2:4])


def _run(code: str, file: Path, scratch: Path) -> tuple[Cost, int]:
    """The cost, in which the server's CPU time is included, and the number of requests."""
    before, matrix = _cpu_of_children(), scratch / "matrix.toml"
    with llama_server(file) as url, proxy(url) as served:
        matrix.write_text(f"""checks = {json.dumps(CHECKS)}
            lengths = [512]
            models.model.source = "{SOURCE}"
            [targets.llama]
            device = "cpu"
            stack = "openai"
            dtypes = ["fp16"]
            options.url = '{served.url}'""")
        out = Path(tempfile.mkdtemp(dir=scratch), "run")
        command = [sys.executable, "-m", "conformance", "run", matrix, "--out", out]
        cost = cost_of(command, code, CONFORMANCE_CACHE=str(scratch / "cache"))
    return replace(cost, cpu_seconds=_cpu_of_children() - before), len(served.calls)


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        file = write_gguf(fetch(SOURCE, None, weights=True), Path(scratch, "model.gguf"))
        codes = {RELEASE: unpacked(RELEASE, scratch), "now": str(CHECKOUT)}
        met = []
        for store in ("empty", "filled"):
            costs = []
            for name, code in codes.items():
                (folder := Path(scratch, name)).mkdir(exist_ok=True)
                cost, requests = _run(code, file, folder)
                print(f"{name:<8} {store:<7} {cost}  {requests} requests", flush=True)
                costs.append(cost.cpu_seconds)
            met.append(holds(f"CPU time ÷ {RELEASE}'s, {store} store", costs[1] / costs[0], most=1))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
