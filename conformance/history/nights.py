"""A night: what one target of one lab showed, in one run or in several that belong together."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

from conformance.history.archive import FoundRun
from conformance.results.case import Case, Verdict
from conformance.results.folder import ModelRecord, Run, TargetRecord
from conformance.results.invocation import Invocation
from conformance.results.scope import Scope
from conformance.worker.protocol.software import ProbeReport

# Long enough for shards and morning reruns, yet ends before tomorrow's run despite queue delays.
NIGHT = timedelta(hours=18)

SUITE = "llm-conformance"  # our own name among the versions

Key = tuple[str, str, str]  # model, dtype, check
RunKey = tuple[datetime, str]  # when a run started, and its id: the same in all copies of it


def package_versions(target: TargetRecord | ProbeReport) -> dict[str, str]:
    """A package that differs from its wheel says so beside its version."""
    return target.versions | {
        name: f"{target.versions.get(name, '')} (modified: {how})".lstrip()
        for name, how in target.modified.items()
    }


@dataclass(frozen=True)
class Origin:
    """The run from which a target's cases come."""

    run_id: str
    started: datetime
    matrix: str
    target: TargetRecord
    folder: Path | None
    suite_version: str
    scope: Scope | None
    finished: datetime | None = None
    invocation: Invocation | None = None
    models: dict[str, ModelRecord] = field(default_factory=dict)

    @property
    def run(self) -> RunKey:
        return self.started, self.run_id

    @property
    def versions(self) -> dict[str, str]:
        facts = {"device": self.target.device_name, "driver": self.target.driver}
        reported = {name: value for name, value in facts.items() if value}
        return reported | package_versions(self.target) | {SUITE: self.suite_version}

    @property
    def settings(self) -> dict[str, str]:
        """What the matrix says of the target."""
        target = self.target
        lists = ("approximations", "accepted_fallbacks", "imports")
        return {
            "stack": target.stack,
            **{f"options.{name}": json.dumps(value) for name, value in target.options.items()},
            **{f"env.{name}": str(value) or "(empty)" for name, value in target.env.items()},
            **{name: ", ".join(getattr(target, name)) for name in lists if getattr(target, name)},
        }

    @cached_property
    def facts(self) -> dict[str, str]:
        return self.versions | self.settings


@dataclass(frozen=True)
class TargetRun:
    """One target's part of a run."""

    lab: str
    name: str
    origin: Origin
    models: dict[str, ModelRecord]
    cases: dict[Key, Case]


@dataclass
class Night:
    """The cases of one target, merged from the runs of one night."""

    began: datetime
    origin: Origin  # the latest run that found the device, if any did
    cases: dict[Key, Case] = field(default_factory=dict)
    origins: dict[Key, Origin] = field(default_factory=dict)
    models: dict[str, ModelRecord] = field(default_factory=dict)
    absent_in: Origin | None = None  # a later run in which the device was absent
    runs: set[RunKey] = field(default_factory=set)

    @classmethod
    def opened_by(cls, target_run: TargetRun) -> "Night":
        return cls(target_run.origin.started, target_run.origin)

    def takes(self, target_run: TargetRun) -> bool:
        """Shards and partial reruns join a night; a run that repeats most of it starts the next."""
        if target_run.origin.started - self.began >= NIGHT:
            return False
        if self._lacked_the_device(target_run):
            return True
        tried = [key for key, case in self.cases.items() if case.verdict is not Verdict.SKIP]
        return 2 * sum(key in target_run.cases for key in tried) <= len(tried)

    def is_absence_again(self, target_run: TargetRun) -> bool:
        """Whether it is another night of absence, unless a machine with the device reports too."""
        are_absent = self.origin.target.absent and target_run.origin.target.absent
        repeated = sum(key in target_run.cases for key in self.cases)
        return bool(are_absent) and 2 * repeated > len(self.cases)

    def add(self, target_run: TargetRun) -> None:
        self.runs.add(target_run.origin.run)
        if self._lacked_the_device(target_run):
            self.absent_in = target_run.origin
            return
        self.origin, self.absent_in = target_run.origin, None
        self.cases.update(target_run.cases)
        self.origins.update(dict.fromkeys(target_run.cases, target_run.origin))
        self.models.update(target_run.models)

    def _lacked_the_device(self, target_run: TargetRun) -> bool:
        """Whether a machine without the device skipped it, which must not replace real results."""
        return (
            bool(target_run.origin.target.absent)
            and not self.origin.target.absent
            and all(case.verdict is Verdict.SKIP for case in target_run.cases.values())
        )


def target_runs(run: Run) -> Iterator[TargetRun]:
    header = run.header
    folder = run.folder if isinstance(run, FoundRun) else None
    suite = " + ".join([header.suite_version, *header.resumed_by])
    by_target: dict[str, dict[Key, Case]] = {}
    for case in run.cases:
        by_target.setdefault(case.target, {})[case.model, case.dtype, case.check] = case
    for name, cases in by_target.items():
        target = header.targets.get(name) or TargetRecord(device="unknown", stack="unknown")
        matrix, scope = header.matrix_file or header.matrix, header.scopes.get(name)
        where = header.run_id, header.started, matrix, target, folder, suite, scope
        origin = Origin(*where, header.finished, header.invocation, header.models)
        yield TargetRun(header.lab, name, origin, header.models, cases)
