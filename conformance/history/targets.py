"""Fold runs into a history for each target. Only a target's last two nights are kept whole."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property

from conformance.history.changes import Changes, changed_reference, compare
from conformance.history.nights import NIGHT, Key, Night, Origin, TargetRun, target_runs
from conformance.history.past import PastNight
from conformance.history.standing import LastResults, Scopes, Standing
from conformance.history.tally import Tally
from conformance.results.case import Case, Verdict
from conformance.results.features import blamed, plain_target
from conformance.results.folder import Run
from conformance.results.grid import Grid
from conformance.results.scope import Scope
from conformance.results.wording.text import file_stem

FLAKY_NIGHTS = 10
TREND_NIGHTS = 30
_QUICK_FLIP_NIGHTS = 2
_FAILING = (Verdict.FAIL, Verdict.KNOWN)


@dataclass(slots=True)
class CaseHistory:
    """The verdicts of one case over the nights, with its flips between pass and fail."""

    verdicts: dict[int, Verdict] = field(default_factory=dict)  # by the night's number
    last_pass: tuple[Case, Origin] | None = None
    failing_since: Origin | None = None
    undecided_since: Origin | None = None  # the first of the errors since its last pass or fail
    last_decided: tuple[Case, Origin] | None = None
    flips: list[tuple[int, bool]] = field(default_factory=list)  # the night; did anything change

    def add(self, case: Case, origin: Origin, night: int) -> None:
        passes = case.verdict is Verdict.PASS
        if case.verdict is Verdict.ERROR:
            self.undecided_since = self.undecided_since or origin
        if not passes and case.verdict not in _FAILING:
            return
        if self.last_decided and passes != (self.last_decided[0].verdict is Verdict.PASS):
            earlier, its_origin = self.last_decided
            setups = [(each.versions, each.settings) for each in (its_origin, origin)]
            changed = setups[0] != setups[1] or changed_reference(earlier, case)
            self.flips.append((night, bool(changed)))
        self.last_decided, self.undecided_since = (case, origin), None
        if passes:
            self.last_pass, self.failing_since = self.last_decided, None
        elif self.failing_since is None:
            self.failing_since = origin

    def since(self, verdict: Verdict) -> Origin | None:
        """The run since which the case has failed, or else has been undecided."""
        if verdict is Verdict.ERROR:
            return self.undecided_since
        return self.failing_since if verdict in _FAILING else None

    def had_run_before(self, night: int) -> bool:
        untried = (Verdict.SKIP, Verdict.NOT_RUN)
        return any(at < night and each not in untried for at, each in self.verdicts.items())

    def recent_failures(self, tonight: int) -> tuple[int, int]:
        """On how many of the last nights it failed, and on how many it ran."""
        recent = [each for at, each in self.verdicts.items() if tonight - at < FLAKY_NIGHTS]
        return sum(verdict in _FAILING for verdict in recent), len(recent)

    def is_flaky(self, tonight: int) -> bool:
        """Two flips are most often a break and its fix, unless they are quick and unexplained."""
        recent = [flip for flip in self.flips if 0 <= tonight - flip[0] < FLAKY_NIGHTS]
        if len(recent) != 2:
            return len(recent) > 2
        (there, explained), (back, also_explained) = recent
        return back - there <= _QUICK_FLIP_NIGHTS and not (explained and also_explained)


class TargetHistory:
    """The nights of one target of one lab."""

    def __init__(self, target_run: TargetRun) -> None:
        self.lab, self.name = target_run.lab, target_run.name
        self.label = self.name  # with its lab, where there are several
        self.stem = file_stem(self.lab, self.name)
        self.night = Night.opened_by(target_run)
        self.previous: Night | None = None
        self.earlier: dict[Key, Case] = {}  # from the nights before the latest, the last of each
        self.scopes: Scopes = {}
        self.trend: list[tuple[Origin, Tally]] = []  # a point for each closed night
        self.case_histories: dict[Key, CaseHistory] = {}
        self.past: deque[PastNight] = deque(maxlen=TREND_NIGHTS)  # the latest too, once closed
        self.is_late = False
        self.plain: TargetHistory | None = None  # of a feature's target: the one without it
        self._last = LastResults()
        self._absences: list[TargetRun] = []

    def add(self, target_run: TargetRun) -> None:
        if not self.night.takes(target_run):
            self.close()
            self._open_night(target_run)
        elif self.night.is_absence_again(target_run):
            self._absences.append(target_run)
            return
        elif not target_run.origin.target.absent:
            self._absences.clear()  # they were machines without the device
        self._take(target_run)

    def close(self) -> None:
        self._close_night()
        absences, self._absences = self._absences, []
        for target_run in absences:
            self._open_night(target_run)
            self._take(target_run)
            self._close_night()

    def _open_night(self, target_run: TargetRun) -> None:
        self.earlier.update(self.night.cases)
        self.previous, self.night = self.night, Night.opened_by(target_run)

    def _take(self, target_run: TargetRun) -> None:
        self.night.add(target_run)
        self._last.add(target_run)
        for key, case in target_run.cases.items():
            if (case_history := self.case_histories.get(key)) is None:
                case_history = self.case_histories[key] = CaseHistory()
            case_history.add(case, target_run.origin, len(self.trend))

    def _close_night(self) -> None:
        for key, case in self.night.cases.items():
            self.case_histories[key].verdicts[len(self.trend)] = case.verdict
        tally = Tally.of(self.night.cases.values())
        self.past.append(PastNight.of(len(self.trend), self.night, tally))
        self.trend.append((self.night.origin, tally))

    def page_of(self, origin: Origin) -> str | None:
        """The address of the night that a run belongs to, while that has a page."""
        number = next(
            (at for at, (its, _) in enumerate(self.trend) if origin.started <= its.started), -1
        )
        if number < self.past[0].number:
            return None
        return f"nights/{file_stem(self.lab, self.name, self.trend[number][0].run_id)}.html"

    @property
    def origin(self) -> Origin:
        return self.night.origin

    @property
    def has_left_its_matrix(self) -> bool:
        scope = self.scopes.get(self.origin.matrix)
        return scope is not None and not scope.models

    @cached_property
    def standing(self) -> Standing:
        return Standing(self.night, self._last, self.scopes)

    @cached_property
    def tally(self) -> Tally:
        return Tally.of(self.standing.cases.values())

    def is_miniature(self, model: str) -> bool:
        return model in self.standing.models and self.standing.models[model].miniature

    def tally_of(self, *, miniatures: bool) -> Tally:
        cases = self.standing.cases.values()
        return Tally.of(case for case in cases if self.is_miniature(case.model) == miniatures)

    def strip(self, key: Key) -> list[tuple[Origin, Verdict | None]]:
        verdicts = self.case_histories[key].verdicts
        nights = [(origin, verdicts.get(at)) for at, (origin, _) in enumerate(self.trend)]
        return nights[-TREND_NIGHTS:]

    @property
    def grid(self) -> Grid:
        return self.standing.grid

    @cached_property
    def changes(self) -> Changes:
        if self.previous is None:
            return Changes()
        return compare(self.previous, self.night, self.earlier, self.flaky)

    @cached_property
    def flaky(self) -> set[Key]:
        tonight = len(self.trend) - 1
        return {key for key in self.night.cases if self.case_histories[key].is_flaky(tonight)}

    def flaky_with(self, night: Night) -> set[Key]:
        """The cases that would be flaky if that night came next."""
        found, number = set(), len(self.trend)
        for key in night.cases.keys() & self.case_histories.keys():
            so_far = self.case_histories[key]
            extended = replace(so_far, flips=list(so_far.flips))
            extended.add(night.cases[key], night.origins[key], number)
            if extended.is_flaky(number):
                found.add(key)
        return found


@dataclass
class Device:
    """The targets of one lab that use one kind of device."""

    lab: str
    kind: str
    targets: list[TargetHistory]

    @property
    def stem(self) -> str:
        return file_stem(self.lab, self.kind)

    @property
    def tally(self) -> Tally:
        return Tally.sum(target.tally for target in self.targets)

    @property
    def names(self) -> list[str]:
        found = (target.origin.target.device_name for target in self.targets)
        return list(dict.fromkeys(filter(None, found)))


@dataclass
class History:
    """The histories of all targets, grouped by device."""

    devices: list[Device]  # the reddest first, and those that tested nothing last
    runs: int
    latest: datetime | None
    problems: list[str]  # the lines and files that could not be read

    @property
    def targets(self) -> list[TargetHistory]:
        return [target for device in self.devices for target in device.targets]

    @cached_property
    def most_red(self) -> int:
        """In any night that is drawn: all sparklines have this scale."""
        return max((night.tally.red for each in self.targets for night in each.past), default=0)


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """Pause the garbage collector: records form no cycles, and it took half of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_no_cycle_collection()
def fold(runs: Iterable[Run], counts: Callable[[TargetRun], bool] = lambda _: True) -> History:
    """`runs` come oldest first. A target's part of a run is left out unless it `counts`."""
    targets: dict[tuple[str, str], TargetHistory] = {}
    problems: list[str] = []
    latest_by_lab: dict[str, datetime] = {}
    matrices: dict[str, dict[str, dict[str, Scope]]] = {}  # the latest scopes, by lab and matrix
    count = 0
    for run in runs:
        count += 1
        problems += run.problems
        for target_run in filter(counts, target_runs(run)):
            latest_by_lab[target_run.lab] = run.header.started
            if scopes := run.header.scopes:
                matrices.setdefault(target_run.lab, {})[target_run.origin.matrix] = scopes
            if (target_run.lab, target_run.name) not in targets:
                targets[target_run.lab, target_run.name] = TargetHistory(target_run)
            targets[target_run.lab, target_run.name].add(target_run)

    for target in targets.values():
        target.close()
    devices: dict[tuple[str, str], Device] = {}
    for target in targets.values():
        if feature := target.origin.target.feature:
            target.plain = targets.get((target.lab, plain_target(target.name, feature)))
            _blame_feature(target, target.plain)
        for matrix, scopes in matrices.get(target.lab, {}).items():
            target.scopes[matrix] = scopes.get(target.name, Scope())
        target.is_late = _is_late(target, latest_by_lab)
        if len(latest_by_lab) > 1:
            target.label = f"{target.name} ({target.lab})"
        kind = target.origin.target.device.partition(":")[0]
        devices.setdefault((target.lab, kind), Device(target.lab, kind, [])).targets.append(target)
    ordered = sorted(devices.values(), key=lambda d: (-d.tally.red, not d.tally.tested, d.stem))
    return History(ordered, count, max(latest_by_lab.values(), default=None), problems)


def _blame_feature(target: TargetHistory, plain: TargetHistory | None) -> None:
    """The plain cell may be in another shard of the night, which must have the same versions."""
    night = target.night
    for key, case in night.cases.items():
        if plain and (its := plain.night.origins.get(key)):
            own = night.origins[key]
            if abs(own.started - its.started) < NIGHT and own.versions == its.versions:
                night.cases[key] = blamed(case, plain.night.cases[key])


def _is_late(target: TargetHistory, latest_by_lab: dict[str, datetime]) -> bool:
    """Whether the target missed the latest night. Another lab may be up to a day ahead."""
    started = target.origin.started
    behind_its_lab = latest_by_lab[target.lab] - started
    behind_all = max(latest_by_lab.values()) - started
    return max(behind_its_lab, behind_all - timedelta(days=1)) >= NIGHT
