"""Gather what the processes have found so far, for the one file and for the terminal."""

from __future__ import annotations

import contextlib
import json
import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.accelerator import plan
from benchmarks.accelerator.records import (
    RATIOS,
    RESULTS,
    ROUNDING,
    RUN,
    Part,
    Ratio,
    Result,
    Status,
    Survey,
    Trial,
    whole_lines,
)
from conformance.results.case import Case, Verdict
from conformance.results.files import write_atomically
from conformance.results.folder import RunFolderError, read_run

WRONG = (Status.FALSE_ALARM, Status.MISSED, Status.ERROR)
_OF_A_WRONG_CASE = {"verdict", "cause", "blame", "location", "log", "detail", "attempts", "layers"}
_WORST_OPERATORS = 5


def result_of(trial: Trial, case: Case) -> Result:
    used, message = case.tolerance_used, " ".join([case.message, *case.gaps])
    result = Result.of(
        trial, case.verdict.is_red, message=message, tolerance_used=used, seconds=case.seconds
    )
    if case.verdict is Verdict.SKIP:
        result.status = Status.SKIPPED
    elif case.verdict is Verdict.ERROR or (case.verdict.is_red and trial.check == ROUNDING):
        result.status = Status.ERROR
    elif result.status is Status.CAUGHT and case.cause != (due := plan.due_cause(trial)):
        # A fault whose own code breaks on this device is red too, and proves nothing.
        result.status = Status.ERROR
        result.message = f"The case failed as `{case.cause}`, not as `{due}`. {message}"
    if result.status in WRONG:
        result.more = case.model_dump(mode="json", include=_OF_A_WRONG_CASE, exclude_defaults=True)
        if worst := case.operators[:_WORST_OPERATORS]:
            result.more["operators"] = [each.model_dump(mode="json") for each in worst]
    return result


@dataclass
class Report:
    """The state of the short calibration."""

    file: Path
    device: str
    state: str = "running"
    seconds: float = 0.0
    workers: int = 0
    survey: Survey = field(default_factory=Survey)
    results: dict[Trial, Result] = field(default_factory=dict)  # of every chosen trial
    ratios: list[Ratio] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # of whole processes

    def gather(self, folder: Path) -> None:
        self.ratios = whole_lines(folder / RATIOS, Ratio)
        self.results |= {each.trial: each for each in whole_lines(folder / RESULTS, Result)}
        with contextlib.suppress(RunFolderError):  # the run has not begun
            cases = {(*case.cell, case.check): case for case in read_run(folder / RUN).cases}
            for trial in (each for each in self.results if each.part is Part.SUITE):
                case = cases.get((trial.model, trial.setting, trial.dtype, trial.check))
                if case and case.verdict is not Verdict.NOT_RUN:
                    self.results[trial] = result_of(trial, case)

    def those(self, *statuses: Status) -> list[Result]:
        return [each for each in self.results.values() if each.status in statuses]

    def write(self) -> None:
        counts = Counter(each.status for each in self.results.values())
        device = self.survey.model_dump(include={"name", "driver", "free_bytes", "cpu"})
        content = {
            "state": self.state,
            "seconds": round(self.seconds, 1),
            "workers": self.workers,
            "device": {"device": self.device, **device},
            "versions": self.survey.versions,
            "counts": {status.value: counts[status] for status in Status},
            "problems": self.problems,
            "error_over_control": self._ratios_by_dtype(),
            **{status.value: list(map(_entry, self.those(status))) for status in Status},
            "checks_that_do_not_apply": plan.NOT_APPLICABLE,
        }
        write_atomically(self.file, json.dumps(content, indent=1, ensure_ascii=False).encode())

    def progress(self) -> str:
        counts = Counter(each.status for each in self.results.values())
        parts = (f"{status.value.replace('_', ' ')} {counts[status]}" for status in Status)
        return f"{self.seconds:.0f} s: {', '.join(parts)}"

    def summary(self) -> str:
        lines = [
            f"{each.status.name.replace('_', ' ')} {each.trial}: {each.message}"
            for each in self.those(*WRONG)
        ]
        for dtype, ratios in self._ratios_by_dtype().items():
            lines.append(
                f"{dtype}: the error is {ratios['median']:.2f} times the control's, and at most "
                f"{ratios['most']:.2f} times, over {len(ratios['cells'])} cell(s)."
            )
        ending = f"The calibration is {self.state}. The results are in {self.file}."
        return "\n".join([*lines, *self.problems, self.progress(), ending])

    def _ratios_by_dtype(self) -> dict[str, dict[str, Any]]:
        found = {}
        for dtype in plan.DTYPES:
            own = [each for each in self.ratios if each.dtype == dtype]
            if ratios := [each.ratio for each in own if each.ratio is not None]:
                cells = [each.model_dump(exclude={"dtype"}) for each in own]
                found[dtype] = {
                    "median": statistics.median(ratios),
                    "most": max(ratios),
                    "cells": cells,
                }
        return found


def _entry(result: Result) -> dict[str, Any]:
    fields = result.model_dump(exclude={"trial", "status", "more"}, exclude_defaults=True)
    return {"trial": str(result.trial), **fields, **result.more}
