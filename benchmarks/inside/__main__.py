"""How many faults `operators` and `layers` catch and name, and how often they cry wolf."""

from __future__ import annotations

import argparse
import bisect
import importlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import transformers

from benchmarks.common import add_device_options, device_of, files_of, table
from benchmarks.inside.kernels import Cases, Fault, scaled, wrong, wrong_module
from benchmarks.inspected import Inspected
from conformance.matrix.names import FLOAT_DTYPES
from conformance.oracle.modules import judge_layers, ranked

MODELS = ("smollm2", "llama-mini", "gemma2-mini", "mixtral-mini")
SETS = ("tuning", "held_out")
ERRORS = [step * 10.0**power for power in range(-7, -1) for step in (1, 2, 5)]


class Seen(NamedTuple):
    used: float
    name: str
    shapes: str
    problem: str | None


class Trial(NamedTuple):
    cell: str
    check: str
    case: str
    seen: Seen
    is_named: bool | None  # None for a healthy variant


def look(inspected: Inspected, check: str, change: Callable[..., None]) -> Seen:
    if check == "operators":
        first = inspected.operators(change)[0]
        return Seen(
            first.worst.used, first.worst.calls.name, first.worst.calls.shapes, first.problem
        )
    suspects = inspected.suspects(change)
    worst = ranked(suspects)[0]
    return Seen(worst.ratio, worst.name, worst.measure, judge_layers(suspects, 1).problem)


def trials(cell: str, inspected: Inspected, cases: Cases, pattern: str) -> Iterator[Trial]:
    for name, fault in cases.faults.items():
        if re.search(pattern, name) and inspected.is_changed_by(fault.change):
            seen = look(inspected, fault.check, fault.change)
            is_named = seen.name.endswith(fault.names) and bool(re.search(fault.shape, seen.shapes))
            yield Trial(cell, fault.check, name, seen, is_named and seen.used > 1)
    for name, change in cases.healthy.items():
        for check in ("operators", "layers") if re.search(pattern, name) else ():
            yield Trial(cell, check, name, look(inspected, check, change), None)


def smallest(inspected: Inspected, planted: Callable[[float], Fault]) -> str:
    def is_caught(error: float) -> bool:
        fault = planted(1 + error)
        return look(inspected, fault.check, fault.change).used > 1

    at = bisect.bisect_left(ERRORS, True, key=is_caught)
    return f"{100 * ERRORS[at]:.5f}".rstrip("0").rstrip(".") + "%" if at < len(ERRORS) else "none"


def report(done: list[Trial]) -> str:
    rows = [["check", "caught", "and named", "false alarms", "most tolerance used when healthy"]]
    for check in ("operators", "layers"):
        faults = [each for each in done if each.check == check and each.is_named is not None]
        healthy = [each.seen.used for each in done if each.check == check and each.is_named is None]
        rows.append(
            [
                check,
                f"{sum(each.seen.used > 1 for each in faults)} of {len(faults)}",
                str(sum(bool(each.is_named) for each in faults)),
                f"{sum(used > 1 for used in healthy)} of {len(healthy)}",
                f"{max(healthy, default=0):.2f}",
            ]
        )
    mistakes = [
        f"- {cell}, {check}, {case}: {seen.problem or f'missed, at {seen.used:.2f}'}\n"
        for cell, check, case, seen, is_named in done
        if is_named is False or (is_named is None and seen.used > 1)
    ]
    return table(rows) + "\n" + "".join(mistakes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=SETS, default=SETS[-1])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--dtypes", nargs="+", choices=FLOAT_DTYPES, default=["bf16", "fp16"])
    parser.add_argument("--cases", default="", metavar="PATTERN")
    parser.add_argument("--smallest", action="store_true", help="find the smallest visible faults")
    add_device_options(parser)
    options = parser.parse_args()
    stack = device_of(options)
    transformers.logging.disable_progress_bar()
    cases = importlib.import_module(f"benchmarks.inside.{options.set}").CASES
    done, sizes = [], [["model", "dtype", "in `aten.mm`", "in one module"]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for model in options.models:
            files = files_of(model, Path(scratch))
            for dtype in options.dtypes:
                inspected = Inspected(files, dtype, stack)
                if options.smallest:
                    in_mm = smallest(inspected, lambda factor: wrong("mm", scaled(factor)))
                    in_module = smallest(
                        inspected, lambda factor: wrong_module(lambda p: p.layer.mlp, "", factor)
                    )
                    sizes.append([model, dtype, in_mm, in_module])
                    continue
                for trial in trials(f"{model} {dtype}", inspected, cases, options.cases):
                    print(
                        *trial[:3],
                        f"{trial.seen.used:.2f}",
                        *trial.seen[1:3],
                        sep=" | ",
                        file=sys.stderr,
                    )
                    done.append(trial)
    print(table(sizes) if options.smallest else report(done))


if __name__ == "__main__":
    main()
