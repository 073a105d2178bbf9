"""What a statement rests on: a target's cases, and the runs, set-ups and models of each."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PureWindowsPath
from typing import NamedTuple

from conformance.dashboard.statement.extents import Cell, Extent, extents
from conformance.diagnosis.culprits import Culprit, culprit
from conformance.history.nights import Key, Origin
from conformance.history.signatures import grouped, signatures
from conformance.history.targets import TargetHistory
from conformance.matrix.stacks import STACKS
from conformance.results.case import Case, Verdict
from conformance.results.folder import ModelRecord
from conformance.results.invocation import Invocation


def key_of(case: Case) -> Key:
    return case.model, case.dtype, case.check


def base_name(path: str) -> str:
    """Of a path from any system."""
    return PureWindowsPath(path).name


@dataclass
class TestedModel:
    """One set of a model's files. A model whose files changed between the runs has several."""

    name: str
    record: ModelRecord
    digest: str | None
    served: dict[str, str]
    schemes: dict[str, str] = field(default_factory=dict)  # by dtype
    runs: set[int] = field(default_factory=set)

    @property
    def source(self) -> str:
        source = self.record.source or ""
        if self.record.miniature and source:
            return f"made from {source}" if "/" in source else f"the architecture {source}"
        is_a_path = source.startswith((".", "/", "\\", "~")) or PureWindowsPath(source).drive
        return f"the local folder {base_name(source)}" if is_a_path else source or "not recorded"


class Alike(NamedTuple):
    """Cases of which one thing is said."""

    cases: list[Case]
    extents: list[Extent]
    text: str = ""


class Record:
    """A target as it stands. Its runs and its set-ups are numbered from 1, the oldest first."""

    def __init__(self, target: TargetHistory) -> None:
        self.target, self.standing = target, target.standing
        self.cases = list(self.standing.cases.values())
        self.cells: list[Cell] = list(dict.fromkeys((c.model, c.dtype) for c in self.cases))
        origins = {origin.run: origin for origin in self.standing.origins.values()}
        self.runs = [origins[run] for run in sorted(origins)]
        self._numbers = {origin.run: number for number, origin in enumerate(self.runs, 1)}
        self.stack = STACKS.get(target.origin.target.stack)

    def run_of(self, case: Case) -> int:
        return self._numbers[self.standing.origin_of(case).run]

    def runs_of(self, cases: Iterable[Case]) -> list[int]:
        return sorted(set(map(self.run_of, cases)))

    def having(self, *verdicts: Verdict) -> list[Case]:
        return [case for case in self.cases if case.verdict in verdicts]

    def alike(self, cases: list[Case], text: str = "") -> Alike:
        return Alike(cases, extents(map(key_of, cases), self.cells), text)

    @cached_property
    def setups(self) -> list[list[int]]:
        """The runs that had the same hardware, software and settings."""
        found: dict[object, list[int]] = {}
        for number, origin in enumerate(self.runs, 1):
            facts = origin.target.device, origin.target.absent, frozenset(origin.facts.items())
            found.setdefault(facts, []).append(number)
        return list(found.values())

    @cached_property
    def models(self) -> list[TestedModel]:
        """A case that never loaded its model has no digest, and adds no row to one that did."""
        found: dict[object, TestedModel] = {}
        loaded = {case.model for case in self.cases if case.model_digest}
        for case in self.cases:
            if case.model_digest or case.model not in loaded:
                origin = self.standing.origin_of(case)
                record = origin.models.get(case.model) or ModelRecord()
                served = origin.target.served.get(case.model, {})
                key = case.model, case.model_digest, record.layers, *served.items()
                if key not in found:
                    found[key] = TestedModel(case.model, record, case.model_digest, served)
                found[key].runs.add(self._numbers[origin.run])
                if case.scheme:
                    found[key].schemes[case.dtype] = case.scheme
        return sorted(found.values(), key=lambda model: (model.record.miniature, model.name))

    @cached_property
    def is_mixed(self) -> bool:
        """Whether no one set-up, with one set of files for each model, earned all the verdicts."""
        earned = set(self.runs_of(c for c in self.cases if c.verdict is not Verdict.SKIP))
        if self.is_of_a_live_model and len(earned) > 1:
            return True  # each call may have had other patches
        files = [model for model in self.models if earned & model.runs]
        has_changed = len(files) > len({model.name for model in files})
        return has_changed or sum(not earned.isdisjoint(runs) for runs in self.setups) > 1

    def problems(self, *verdicts: Verdict) -> list[Alike]:
        """The cases that look like one fault are together, unless their listings differ."""
        signed = signatures(self.having(*verdicts))
        groups = grouped(signed, lambda pair: (pair[1], pair[0].known[:1]))
        groups.sort(key=lambda group: verdicts.index(group[0][0].verdict))
        return [self.alike([case for case, _ in group]) for group in groups]

    def culprit_of(self, case: Case) -> Culprit | None:
        """The model goes by its name, since its source may be a path of the lab's."""
        return culprit(case, self.standing.origin_of(case), ModelRecord())

    @cached_property
    def weak(self) -> list[Alike]:
        reasons: dict[str, list[Case]] = {}
        for cell in self.standing.grid.cells:
            passes = [case for case in cell.cases if case.verdict is Verdict.PASS]
            weak = cell.weak_passes
            if cell.weakness and not weak:
                weak = {case.check: cell.why_weak for case in passes}
            for case in passes:
                if why := " ".join(filter(None, [weak.get(case.check), self._why_shaky(case)])):
                    reasons.setdefault(why, []).append(case)
        return [self.alike(cases, why) for why, cases in reasons.items()]

    def _why_shaky(self, case: Case) -> str | None:
        """A pass must not hide that it took several tries."""
        flips = self.target.case_histories[key_of(case)].flips
        if flips and key_of(case) in self.target.flaky:
            return "In recent runs it has both passed and failed."
        if flips[-1:] == [(len(self.target.trend) - 1, False)]:
            return "It failed when it ran before, with the same versions and settings."
        return (case.note or "It passed only on a later try.") if case.attempts else None

    @cached_property
    def commands(self) -> list[tuple[Invocation, list[int]]]:
        """Each with the runs that it began."""
        found: dict[str, tuple[Invocation, list[int]]] = {}
        for number, origin in enumerate(self.runs, 1):
            invocation = origin.invocation or _whole_matrix(origin)
            found.setdefault(invocation.model_dump_json(), (invocation, []))[1].append(number)
        return list(found.values())

    @property
    def is_of_a_live_model(self) -> bool:
        return any(invocation.in_python for invocation, _ in self.commands)

    @property
    def has_older_runs(self) -> bool:
        return any(origin.invocation is None for origin in self.runs)


def _whole_matrix(origin: Origin) -> Invocation:
    """For a run that did not record its command."""
    name = base_name(origin.matrix) or "MATRIX"
    is_shipped = name == origin.matrix and "." not in name
    words = ["conformance", "run", name if is_shipped else f"./{name}"]
    return Invocation(command=shlex.join(words), files=[] if is_shipped else [name])
