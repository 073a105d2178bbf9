"""Collect 12,000 cases against bare pytest, and ten times as many against a tenth."""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed.measuring import Cost, cost_of, holds, medians

CHECKS = ["load", "placement", "tokenizer", "decode", "generate"]
CHECKS += ["chat", "long", "batch", "repeat", "sample"]
TARGETS, DTYPES = 4, ["fp32", "bf16", "fp16"]
NO_OTHER_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
_runs = itertools.count()


def ours(folder: str, cases: int, *arguments: str) -> Cost:
    """On Gaudi targets: where there is none, every case is recorded as a skip."""
    models = cases // (len(CHECKS) * TARGETS * len(DTYPES))
    lines = [f"checks = {CHECKS}", f"dtypes = {DTYPES}"]
    lines += [f"models.m{n}.source = 'lab/model-{n}'" for n in range(models)]
    lines += [f"targets.t{n}.device = 'hpu'" for n in range(TARGETS)]
    Path(folder, "matrix.toml").write_text("\n".join(lines))
    command = [sys.executable, "-m", "conformance", "run", "matrix.toml", "-q", *arguments]
    status = 0 if "--collect-only" in arguments else 1
    return cost_of([*command, "--out", f"run-{next(_runs)}"], folder, status, **NO_OTHER_PLUGINS)


def bare(folder: str, cases: int) -> Cost:
    """As few functions as we have, parametrised: pytest's quickest way to so many tests."""
    mark = f"@pytest.mark.parametrize('n', range({cases // len(CHECKS)}))"
    tests = [f"{mark}\ndef test_{check}(n): pass\n" for check in CHECKS]
    Path(folder, "test_empty.py").write_text("import pytest\n" + "".join(tests))
    command = [sys.executable, "-m", "pytest", "test_empty.py", "--collect-only", "-q"]
    return cost_of(command, folder, **NO_OTHER_PLUGINS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--collect-only", action="store_true", help="leave out the long half")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rivals = {
            "bare pytest collects 12,000": partial(bare, folder, 12_000),
            "we collect 12,000": partial(ours, folder, 12_000, "--collect-only"),
        }
        empty, collected = medians(rivals, options.rounds).values()
        met = [
            holds("collecting ÷ bare pytest", collected.seconds / empty.seconds, most=2),
            holds("  in CPU time", collected.cpu_seconds / empty.cpu_seconds, most=2),
            holds("collecting, MB", collected.megabytes, most=200),
        ]
        for what, arguments in (("collect", ["--collect-only"]), ("run", [])):
            if options.collect_only:
                break
            sizes = (9_600, 96_000)  # a matrix may have 100,000
            rivals = {f"we {what} {n:,}": partial(ours, folder, n, *arguments) for n in sizes}
            few, many = medians(rivals, 1).values()
            met += [
                holds(f"{what} ten times the cases: {name}", ratio, most=12)
                for name, ratio in (
                    ("time", many.seconds / few.seconds),
                    ("CPU time", many.cpu_seconds / few.cpu_seconds),
                    ("memory", many.megabytes / few.megabytes),
                )
            ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
