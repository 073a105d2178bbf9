"""What the processes of the short calibration tell each other. None of it needs torch."""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from conformance.results.files import append_whole

# In the scratch folder.
TRIALS, SURVEY, RUN = "trials.jsonl", "survey.json", "run"
RESULTS, RATIOS = "results.jsonl", "ratios.jsonl"
ROUNDING = "rounding"  # the name of the check that measures an error ÷ its control's
_Record = TypeVar("_Record", bound=BaseModel)


class Part(str, Enum):
    """What a trial goes through."""

    SUITE = "suite"  # a case of `conformance run`
    RULES = "rules"  # benchmarks.calibration
    INSIDE = "inside"  # benchmarks.inside


class Trial(BaseModel, frozen=True):
    """One check of a healthy model, or of one with a planted fault."""

    part: Part
    model: str
    setting: str  # a kernel, a healthy variant or a fault
    dtype: str
    check: str
    is_faulty: bool = False

    def __str__(self) -> str:
        kind = "fault" if self.is_faulty else "healthy"
        return f"{self.part.value} {kind} {self.model} {self.dtype} {self.check}: {self.setting}"


class Status(str, Enum):
    """How a trial ended. Each value is a key of the file."""

    FALSE_ALARM = "false_alarms"
    MISSED = "faults_missed"
    ERROR = "errors"
    CAUGHT = "faults_caught"
    PASSED = "healthy_passes"
    SKIPPED = "skipped"
    UNAVAILABLE = "unavailable"
    NOT_REACHED = "not_reached"


class Result(BaseModel):
    """The end of a trial."""

    trial: Trial
    status: Status
    message: str = ""
    tolerance_used: float | None = None
    seconds: float | None = None
    more: dict[str, Any] = {}  # what a reader needs who no longer has the device

    @classmethod
    def of(cls, trial: Trial, is_red: bool, **fields: Any) -> Result:
        if trial.is_faulty:
            return cls(trial=trial, status=Status.CAUGHT if is_red else Status.MISSED, **fields)
        return cls(trial=trial, status=Status.FALSE_ALARM if is_red else Status.PASSED, **fields)


class Ratio(BaseModel):
    """A healthy cell's median logit error over the steps of `decode`, and its control's."""

    model: str
    setting: str
    dtype: str
    error: float
    control: float
    ratio: float | None  # None if the control has no error


class Survey(BaseModel):
    """What torch says of the device, without the suite."""

    absent: str | None = None
    name: str | None = None
    driver: str | None = None
    free_bytes: int | None = None
    counts_memory: bool = False
    has_tf32: bool = False
    cpu: str = ""
    versions: dict[str, str] = {}
    lacks: dict[str, str] = {}  # the reason, by `lack_key`
    # The in-process calibrations' own names, which only a process with torch can read.
    variants: list[str] = []
    faults: list[str] = []
    expert_faults: list[str] = []
    inside_variants: list[str] = []
    inside_faults: dict[str, str] = {}  # the check that must catch each


def lack_key(kernel: str, model: str, dtype: str) -> str:
    return f"{kernel} {model} {dtype}"


def append(file: Path, record: BaseModel) -> None:
    append_whole(file, record.model_dump_json().encode() + b"\n")


def whole_lines(file: Path, kind: type[_Record]) -> list[_Record]:
    """The last line is left out while it is being written."""
    lines = file.read_bytes().split(b"\n")[:-1] if file.is_file() else []
    return [kind.model_validate_json(line) for line in lines]


def read_trials(folder: Path) -> list[Trial]:
    return whole_lines(folder / TRIALS, Trial)
