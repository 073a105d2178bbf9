"""How many planted faults each rule catches, and how often it cries wolf.

The worker's own code measures and the oracle judges, on the prompts of `decode`. They run in one
process here, so that a fault can be planted and removed without loading the model again.
"""

from __future__ import annotations

import argparse
import bisect
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common import add_device_options, device_of, files_of, table
from benchmarks.faults import EXPERT_FAULTS, FAULTS, Change, scaled_module
from benchmarks.inspected import Inspected, as_control
from benchmarks.localisation import Score, localise
from benchmarks.patching import Patch
from benchmarks.peers import PEERS
from benchmarks.variants import VARIANTS
from conformance import shipped
from conformance.matrix.names import FLOAT_DTYPES
from conformance.oracle.forced import judge_forced
from conformance.oracle.tolerance import expected_from
from conformance.oracle.trace import Finding, worst
from conformance.references.questions import STEPS
from conformance.worker.model import generation
from conformance.worker.model.traces import summarise
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.reference import truth
from conformance.worker.serving import loading

MODELS = ("smollm2", "llama-mini", "mixtral-mini")  # as the matrix `full` defines them
PARTS = ("rules", "modules")
OURS = "llm-conformance"
RULES = (OURS, *PEERS)
SCALING_ERRORS = [step * 10.0**power for power in range(-5, 0) for step in (1, 2, 5)] + [1.0]


@dataclass(frozen=True)
class Trial:
    model: str
    dtype: str
    name: str
    faulty: bool
    flagged: dict[str, bool]  # by each rule
    tolerance_used: float | None


class Subject:
    """A model in one dtype, with its reference and control."""

    def __init__(
        self, files: ModelFiles, dtype: str, stack: StackSpec, paths: Any, truths: Any
    ) -> None:
        self.loaded = loading.load_for_reference(files, dtype)
        controls = zip(paths, truth.control(as_control(self.loaded, dtype), paths), strict=True)
        self.paths = [expected_from(path, dtype, each, dtype == "fp32") for path, each in controls]
        if stack.device != "cpu":
            self.loaded = loading.load(files, dtype, stack)
        self.truths = truths
        self.files, self.dtype, self.stack = files, dtype, stack

    @property
    def faults(self) -> dict[str, Change]:
        has_experts = self.paths[0].routing_margins is not None
        return {**FAULTS, **(EXPERT_FAULTS if has_experts else {})}

    def try_out(self, change: Change) -> tuple[dict[str, bool], Finding]:
        findings, flagged = [], dict.fromkeys(RULES, False)
        for path, true_scores in zip(self.paths, self.truths, strict=True):
            recorded = []

            def keep(steps: Any, watched: Any, recorded: Any = recorded) -> Any:
                recorded.append(steps)  # the peers' rules need the whole vocabulary
                return summarise(steps, watched)

            with Patch(self.loaded.model) as patch:
                change(patch)
                patch.set(generation, "summarise", keep)
                (seen,) = generation.force(self.loaded, [path.request()])
            (steps,) = recorded
            findings.append(judge_forced(path, seen))
            for rule, passes in PEERS.items():
                flagged[rule] |= not passes(torch.stack(steps), true_scores)
        finding = worst(findings)
        return {**flagged, OURS: finding.problem is not None}, finding

    def localisation(self) -> Score:
        return localise(Inspected(self.files, self.dtype, self.stack))

    def smallest_visible_error(self) -> float | None:
        def caught(error: float) -> bool:
            return self.try_out(scaled_module(error))[0][OURS]

        index = bisect.bisect_left(SCALING_ERRORS, True, key=caught)
        return SCALING_ERRORS[index] if index < len(SCALING_ERRORS) else None


def subjects(
    name: str, dtypes: list[str], stack: StackSpec, scratch: Path
) -> Iterator[tuple[str, Subject]]:
    files = files_of(name, scratch)
    reference = loading.load_for_reference(files, "fp32")
    prompts = shipped.fixture("prompts")["decode"]
    paths = truth.true_continuations(reference, prompts, STEPS).paths
    truths = [truth.in_one_pass(reference, truth.Prompt(p.prompt), p.tokens) for p in paths]
    for dtype in dtypes:
        yield dtype, Subject(files, dtype, stack, paths, truths)


def trials_of(model: str, dtype: str, subject: Subject) -> Iterator[Trial]:
    for faulty, changes in ((False, VARIANTS), (True, subject.faults)):
        for name, change in changes.items():
            flagged, finding = subject.try_out(change)
            used = finding.tolerance_used
            print(f"{model} {dtype} {name}: {used}", file=sys.stderr)
            yield Trial(model, dtype, name, faulty, flagged, used)


def count(trials: list[Trial], rule: str, faulty: bool) -> str:
    flags = [trial.flagged[rule] for trial in trials if trial.faulty == faulty]
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / len(flags):.1%})"


def report(trials: list[Trial], smallest: dict[tuple[str, str], float | None]) -> str:
    rules = [["rule", "faults caught", "false alarms"]]
    rules += [[rule, count(trials, rule, True), count(trials, rule, False)] for rule in RULES]
    cells = [
        [
            "model",
            "dtype",
            "faults caught",
            "most tolerance used when healthy",
            "smallest scaling error",
        ]
    ]
    for (model, dtype), error in smallest.items():
        own = [trial for trial in trials if (trial.model, trial.dtype) == (model, dtype)]
        used = max(trial.tolerance_used or 0 for trial in own if not trial.faulty)
        seen = "over 100%" if error is None else f"{100 * error:g}%"
        cells.append([model, dtype, count(own, OURS, True), f"{used:.2f}", seen])
    wrong = [["our mistakes", "model", "dtype", "tolerance used"]]
    for trial in trials:
        if trial.flagged[OURS] != trial.faulty:
            what = f"{'missed' if trial.faulty else 'false alarm'}: {trial.name}"
            wrong.append([what, trial.model, trial.dtype, f"{trial.tolerance_used or 0:.2f}"])
    return "\n".join(map(table, (rules, cells, wrong)))


def report_modules(scores: dict[tuple[str, str], Score]) -> str:
    rows = [["model", "dtype", "right module first", "healthy variants accused"]]
    for cell, score in scores.items():
        rows.append(
            [*cell, f"{score.right} of {score.planted}", f"{score.accused} of {len(VARIANTS)}"]
        )
    misses = [f"- {' '.join(cell)}: {miss}\n" for cell, s in scores.items() for miss in s.misses]
    return table(rows) + "\n" + "".join(misses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--dtypes", nargs="+", choices=FLOAT_DTYPES, default=FLOAT_DTYPES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    add_device_options(parser)
    options = parser.parse_args()
    stack = device_of(options)
    transformers.logging.disable_progress_bar()
    trials, smallest, scores = [], {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # where activations are spooled
        for model in options.models:
            for dtype, subject in subjects(model, options.dtypes, stack, Path(scratch)):
                if "rules" in options.parts:
                    trials += trials_of(model, dtype, subject)
                    smallest[model, dtype] = subject.smallest_visible_error()
                if "modules" in options.parts:
                    scores[model, dtype] = subject.localisation()
    if trials:
        print(report(trials, smallest))
    if scores:
        print(report_modules(scores))


if __name__ == "__main__":
    main()
