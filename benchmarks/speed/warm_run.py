"""A warm run against a bare script and against the usual pattern, all generating the same."""

import argparse
import itertools
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed.measuring import Cost, cost_of, holds, medians

HERE = Path(__file__).parent


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, usage="%(prog)s [options] MATRIX [arguments of `conformance run`]"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="select this kind, with stock torch")
    options, arguments = parser.parse_known_args()
    runs = itertools.count()
    with tempfile.TemporaryDirectory() as scratch:

        def ours(*more: str, **variables: str) -> Cost:
            command = [sys.executable, "-m", "conformance", "run", *arguments, *more]
            command += ["-m", f"{options.device} and torch", "--out", f"{scratch}/{next(runs)}"]
            return cost_of(command, os.getcwd(), **variables)

        def rival(pattern: str) -> Cost:
            command = [sys.executable, HERE / "rivals.py", pattern, calls, options.device]
            return cost_of(command, scratch)

        calls = f"{scratch}/calls.jsonl"
        ours()  # fills the store
        ours("-p", "sitecustomize", PYTHONPATH=str(HERE / "recorder"), RECORDED_CALLS=calls)
        rivals = {
            "bare script": partial(rival, "bare"),
            "warm run": ours,
            "usual pattern": partial(rival, "usual"),
        }
        bare, warm, usual = medians(rivals, options.rounds).values()
    met = [
        holds("warm run ÷ bare script", warm.seconds / bare.seconds, most=1.05),
        holds("  in CPU time", warm.cpu_seconds / bare.cpu_seconds, most=1.05),
        holds("usual pattern ÷ warm run", usual.seconds / warm.seconds, least=3),
        holds("  in CPU time", usual.cpu_seconds / warm.cpu_seconds, least=3),
    ]
    print(f"a suite that cost nothing would reach {usual.seconds / bare.seconds:.2f}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
