"""Run one model's trials of benchmarks.calibration or benchmarks.inside, and note each result."""

from __future__ import annotations

import functools
import itertools
import math
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import transformers

from benchmarks.accelerator.records import RESULTS, Part, Result, Status, Trial, append, read_trials
from benchmarks.calibration import Subject, subjects
from benchmarks.common import files_of
from benchmarks.inside.__main__ import look
from benchmarks.inside.held_out import CASES
from benchmarks.inspected import Inspected
from benchmarks.variants import VARIANTS
from conformance.worker.protocol.stacks import StackSpec

Judge = Callable[[Trial], Result]


def _by_logits(subject: Subject, trial: Trial) -> Result:
    finding = subject.try_out((subject.faults if trial.is_faulty else VARIANTS)[trial.setting])[1]
    message, used = finding.problem or "", finding.tolerance_used
    return Result.of(trial, bool(message), message=message, tolerance_used=used)


def _from_inside(inspected: Inspected, trial: Trial) -> Result:
    change = CASES.faults[trial.setting].change if trial.is_faulty else CASES.healthy[trial.setting]
    if trial.is_faulty and not inspected.is_changed_by(change):
        message = "The model does not call that kernel on this device."
        return Result(trial=trial, status=Status.SKIPPED, message=message)
    seen = look(inspected, trial.check, change)
    used = seen.used if math.isfinite(seen.used) else None
    return Result.of(trial, seen.used > 1, message=seen.problem or "", tolerance_used=used)


def _judges(part: Part, model: str, dtypes: list[str], stack: StackSpec) -> Iterator[Judge]:
    if part is Part.RULES:
        for _, subject in subjects(model, dtypes, stack, Path.cwd()):
            yield functools.partial(_by_logits, subject)
    else:
        files = files_of(model, Path.cwd())
        for dtype in dtypes:
            yield functools.partial(_from_inside, Inspected(files, dtype, stack))


def main(folder: Path, part: Part, model: str, stack: StackSpec) -> None:
    transformers.logging.disable_progress_bar()
    os.chdir(tempfile.mkdtemp(dir=folder))  # where activations are spooled
    own = (each for each in read_trials(folder) if (each.part, each.model) == (part, model))
    groups = {dtype: list(group) for dtype, group in itertools.groupby(own, lambda t: t.dtype)}
    for trials, judge in zip(groups.values(), _judges(part, model, [*groups], stack), strict=True):
        for trial in trials:
            started = time.monotonic()
            try:
                result = judge(trial)
            except Exception as error:
                message, log = f"{type(error).__name__}: {error}", traceback.format_exc()[-4000:]
                result = Result(
                    trial=trial, status=Status.ERROR, message=message, more={"log": log}
                )
            result.seconds = round(time.monotonic() - started, 3)
            append(folder / RESULTS, result)


if __name__ == "__main__":
    scratch, part_name, model_name, device, *imports = sys.argv[1:]
    main(Path(scratch), Part(part_name), model_name, StackSpec(device=device, imports=imports))
