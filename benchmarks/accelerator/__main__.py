"""Calibrate the suite on a device in minutes, with no download, and write one file as it goes."""

from __future__ import annotations

import argparse
import re
import signal
import sys
import tempfile
import time
from enum import IntEnum
from pathlib import Path

import loky
import psutil
import tomli_w

from benchmarks.accelerator import plan
from benchmarks.accelerator.jobs import Job
from benchmarks.accelerator.records import (
    RUN,
    SURVEY,
    TRIALS,
    Part,
    Result,
    Status,
    Survey,
    Trial,
    append,
)
from benchmarks.accelerator.report import WRONG, Report

_SHARED_KINDS = ("cpu", "cuda", "xpu")  # a Gaudi or a TPU takes one process
_MOST_WORKERS = 32
_HOST_BYTES_EACH, _CARD_BYTES_EACH = 4e9, 2e9
_SECONDS_TO_END = 3.0  # for the kill, the last write and the scratch folder
_POLL_SECONDS, _WRITE_SECONDS, _PRINT_SECONDS = 0.1, 2.0, 30.0
_WORKERS_FOR_EACH_SIDE_JOB = 8


class Exit(IntEnum):
    """The exit codes."""

    CLEAN = 0
    WRONG = 1  # a false alarm, a missed fault or an error
    NOT_STARTED = 2  # as argparse has it for bad usage
    INCOMPLETE = 3


class NotStarted(Exception):
    """There is no device, or no trial."""


class Calibration:
    """Starts the jobs, and keeps the report up to date until they end or time is up."""

    def __init__(self, options: argparse.Namespace, report: Report, folder: Path) -> None:
        self._options, self._report, self._folder = options, report, folder
        self._kind = options.device.partition(":")[0]
        self._started = time.monotonic() - (time.time() - psutil.Process().create_time())
        self._written = self._printed = 0.0
        self._jobs: list[Job] = []
        for name in ("SIGINT", "SIGTERM", "SIGHUP"):
            if number := getattr(signal, name, None):
                signal.signal(number, lambda *_: setattr(report, "state", "interrupted"))

    def run(self) -> None:
        try:
            if self._survey():
                self._run_trials()
        finally:
            for job in self._jobs:
                job.kill()
            self._report.gather(self._folder)

    def _survey(self) -> bool:
        options, file = self._options, self._folder / SURVEY
        arguments = self._folder, options.device, options.compile_backend or "", *options.imports
        self._jobs.append(job := Job("survey", self._folder, f"{__package__}.survey", *arguments))
        job.start()
        while job.is_running:
            if not self._waits():
                return False
        if not file.is_file():
            raise NotStarted(f"The device could not be examined. {job.early_end()}")
        self._report.survey = survey = Survey.model_validate_json(file.read_bytes())
        if survey.absent:
            raise NotStarted(f"There is no device to calibrate on: {survey.absent}.")
        return True

    def _choose(self) -> None:
        report, patterns = self._report, self._options.only
        for trial in plan.trials(report.survey):
            if not patterns or any(pattern.search(str(trial)) for pattern in patterns):
                why = plan.why_unavailable(trial, report.survey, self._kind)
                status = Status.UNAVAILABLE if why else Status.NOT_REACHED
                report.results[trial] = Result(trial=trial, status=status, message=why or "")
                if not why:
                    append(self._folder / TRIALS, trial)
        if not report.those(Status.NOT_REACHED):
            raise NotStarted("None of the chosen trials can run on this device. Widen --only.")

    def _run_trials(self) -> None:
        self._choose()
        report, options, folder = self._report, self._options, self._folder
        workers = report.workers = options.workers or _workers(self._kind, report.survey)
        trials = [each.trial for each in report.those(Status.NOT_REACHED)]
        side_jobs = {
            Job(
                f"{part.value}-{model}",
                folder,
                *(f"{__package__}.in_process", folder, part.value, model, options.device),
                *options.imports,
                **plan.WITHOUT_CUDNN,
            ): {each for each in trials if (each.part, each.model) == (part, model)}
            for part, model in dict.fromkeys((each.part, each.model) for each in trials)
            if part is not Part.SUITE
        }
        beside = min(len(side_jobs), workers - 1, -(-workers // _WORKERS_FOR_EACH_SIDE_JOB))
        due, suite = dict(side_jobs), None
        if cases := [each for each in trials if each.part is Part.SUITE]:
            suite = self._suite(cases, workers - beside)
            due[suite] = set(cases)
            suite.start()
        self._jobs += due
        while due:
            room = beside if suite and suite.is_running else workers
            room -= sum(job.is_running for job in side_jobs)
            for job in [job for job in side_jobs if job.is_waiting][:room]:
                job.start()
            if not self._waits():
                return
            for job in [job for job in due if not (job.is_waiting or job.is_running)]:
                report.gather(folder)
                if due.pop(job) & {each.trial for each in report.those(Status.NOT_REACHED)}:
                    report.problems.append(job.early_end())
        report.state = "finished"

    def _suite(self, cases: list[Trial], workers: int) -> Job:
        options, folder = self._options, self._folder
        workers = min(workers, len({(each.model, each.setting, each.dtype) for each in cases}))
        table = plan.matrix(
            cases, options.device, options.imports, options.compile_backend, workers
        )
        (matrix := folder / "matrix.toml").write_text(tomli_w.dumps(table), encoding="utf-8")
        return Job(
            "suite",
            folder,
            *("conformance", "run", matrix, "--out", folder / RUN),
            *("-p", "xdist.plugin", "-n", workers if workers > 1 else 0),
            *("-p", f"{__package__}.selection", f"--trials-in={folder}"),
            Path(__file__).with_name("rounding.py"),
        )

    def _waits(self) -> bool:
        """Sleep for a moment. False once the calibration must end."""
        time.sleep(_POLL_SECONDS)
        report = self._report
        report.seconds = time.monotonic() - self._started
        if report.seconds > self._options.deadline - _SECONDS_TO_END:
            report.state = "out of time"
        elif report.seconds > self._written + _WRITE_SECONDS:
            self._written = report.seconds
            report.gather(self._folder)
            report.write()
        if report.seconds > self._printed + _PRINT_SECONDS:
            self._printed = report.seconds
            print(report.progress(), flush=True)
        return report.state == "running"


def _workers(kind: str, survey: Survey) -> int:
    if kind not in _SHARED_KINDS:
        return 1
    cores = loky.cpu_count()  # logical ones too, since workers often wait for the card
    limits = [_MOST_WORKERS, cores, psutil.virtual_memory().available / _HOST_BYTES_EACH]
    if survey.free_bytes:
        limits.append(survey.free_bytes / _CARD_BYTES_EACH)
    return max(1, int(min(limits)))


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression ({error})") from None


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", type=str.lower, help="default: cuda")
    add("--imports", nargs="+", default=[], metavar="MODULE", help="that bring it to torch")
    add("--out", type=Path, default=Path("accelerator.json"), metavar="FILE")
    add("--deadline", type=float, default=480, metavar="SECONDS", help="default: 480")
    add("--workers", type=int, metavar="N", help="processes on the device; default: one a core")
    add("--compile-backend", metavar="NAME", help="for torch.compile; default: the device's")
    add("--only", nargs="+", type=_pattern, metavar="PATTERN", help="trials whose names match")
    options = parser.parse_args()
    if options.workers is not None and not 1 <= options.workers <= _MOST_WORKERS:
        parser.error(f"--workers must be between 1 and {_MOST_WORKERS}.")
    if not options.deadline > _SECONDS_TO_END:
        parser.error(f"--deadline must be over {_SECONDS_TO_END:g} seconds.")
    if options.out.exists():
        parser.error(f"{options.out} exists already. Name another file with --out.")
    return options


def main() -> Exit:
    options = _options()
    report = Report(options.out, options.device)
    try:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        report.write()
    except OSError as error:
        print(f"{options.out} cannot be written ({error.strerror}).", file=sys.stderr)
        return Exit.NOT_STARTED
    with tempfile.TemporaryDirectory(prefix="accelerator-", ignore_cleanup_errors=True) as scratch:
        try:
            Calibration(options, report, Path(scratch)).run()
        except NotStarted as why:
            report.state, report.problems = "not started", [str(why)]
            print(why, file=sys.stderr)
            return Exit.NOT_STARTED
        finally:
            report.write()
    print(report.summary())
    if report.problems or report.those(*WRONG):
        return Exit.WRONG
    return Exit.CLEAN if report.state == "finished" else Exit.INCOMPLETE


if __name__ == "__main__":
    sys.exit(main())
