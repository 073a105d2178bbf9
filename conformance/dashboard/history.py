"""Fold runs into a board for each target. Only a board's last two nights are kept whole."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property

from conformance.dashboard.tally import Tally
from conformance.results.case import Case, Verdict
from conformance.results.changes import Changes, changed_reference, compare
from conformance.results.folder import Run
from conformance.results.grid import Grid, grids_by_target
from conformance.results.nights import NIGHT, Key, Night, Origin, Share, shares_of
from conformance.results.text import file_stem

FLAKY_NIGHTS = 10
TREND_NIGHTS = 30
_BLIP_NIGHTS = 2
_FAILING = (Verdict.FAIL, Verdict.KNOWN)


@dataclass(slots=True)
class Track:
    """What is remembered of one case."""

    verdicts: dict[int, Verdict] = field(default_factory=dict)  # by the night's number
    last_pass: tuple[Case, Origin] | None = None
    failing_since: Origin | None = None
    last_decided: tuple[Case, Origin] | None = None
    flips: list[tuple[int, bool]] = field(default_factory=list)  # the night; did anything change

    def add(self, case: Case, origin: Origin, night: int) -> None:
        passes = case.verdict is Verdict.PASS
        if not passes and case.verdict not in _FAILING:
            return
        if self.last_decided and passes != (self.last_decided[0].verdict is Verdict.PASS):
            earlier, its_origin = self.last_decided
            changed = its_origin.versions != origin.versions or changed_reference(earlier, case)
            self.flips.append((night, bool(changed)))
        self.last_decided = case, origin
        if passes:
            self.last_pass, self.failing_since = self.last_decided, None
        elif self.failing_since is None:
            self.failing_since = origin

    def is_flaky(self, tonight: int) -> bool:
        """Two flips are most often a break and its fix, unless they are quick and unexplained."""
        recent = [flip for flip in self.flips if tonight - flip[0] < FLAKY_NIGHTS]
        if len(recent) != 2:
            return len(recent) > 2
        (there, explained), (back, also_explained) = recent
        return back - there <= _BLIP_NIGHTS and not (explained and also_explained)


class Board:
    """One target of one lab."""

    def __init__(self, share: Share) -> None:
        self.lab, self.name = share.lab, share.name
        self.label = self.name  # with its lab, where there are several
        self.stem = file_stem(self.lab, self.name)
        self.night = Night.opened_by(share)
        self.previous: Night | None = None
        self.trend: list[tuple[Origin, Tally]] = []  # a point for each closed night
        self.tracks: dict[Key, Track] = {}
        self.is_late = False

    def add(self, share: Share) -> None:
        if not self.night.takes(share):
            self.close_night()
            self.previous, self.night = self.night, Night.opened_by(share)
        self.night.add(share)
        for key, case in share.cases.items():
            if (track := self.tracks.get(key)) is None:
                track = self.tracks[key] = Track()
            track.add(case, share.origin, len(self.trend))

    def close_night(self) -> None:
        for key, case in self.night.cases.items():
            self.tracks[key].verdicts[len(self.trend)] = case.verdict
        self.trend.append((self.night.origin, Tally.of(self.night.cases.values())))

    @property
    def origin(self) -> Origin:
        return self.night.origin

    @property
    def tally(self) -> Tally:
        return self.trend[-1][1]

    def is_miniature(self, model: str) -> bool:
        return model in self.night.models and self.night.models[model].miniature

    def tally_of(self, *, miniatures: bool) -> Tally:
        cases = self.night.cases.values()
        return Tally.of(case for case in cases if self.is_miniature(case.model) == miniatures)

    def strip(self, key: Key) -> list[tuple[Origin, Verdict | None]]:
        verdicts = self.tracks[key].verdicts
        nights = [(origin, verdicts.get(at)) for at, (origin, _) in enumerate(self.trend)]
        return nights[-TREND_NIGHTS:]

    @cached_property
    def grid(self) -> Grid:
        return grids_by_target(self.night.cases.values())[self.name]

    @cached_property
    def changes(self) -> Changes:
        return compare(self.previous, self.night) if self.previous else Changes()

    @cached_property
    def flaky(self) -> set[Key]:
        tonight = len(self.trend) - 1
        return {key for key in self.night.cases if self.tracks[key].is_flaky(tonight)}


@dataclass
class Device:
    """The targets of one lab that use one kind of device."""

    lab: str
    kind: str
    boards: list[Board]

    @property
    def stem(self) -> str:
        return file_stem(self.lab, self.kind)

    @property
    def tally(self) -> Tally:
        return Tally.sum(board.tally for board in self.boards)

    @property
    def names(self) -> list[str]:
        found = (board.origin.target.device_name for board in self.boards)
        return list(dict.fromkeys(filter(None, found)))


@dataclass
class History:
    devices: list[Device]  # the reddest first, and those that tested nothing last
    runs: int
    latest: datetime | None
    problems: list[str]  # the lines and files that could not be read

    @property
    def boards(self) -> list[Board]:
        return [board for device in self.devices for board in device.boards]


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """Records form no cycles, and searching them for some took nearly half of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_no_cycle_collection()
def fold(runs: Iterable[Run]) -> History:
    """`runs` come oldest first."""
    boards: dict[tuple[str, str], Board] = {}
    problems: list[str] = []
    latest_by_lab: dict[str, datetime] = {}
    count = 0
    for run in runs:
        count += 1
        problems += run.problems
        latest_by_lab[run.header.lab] = run.header.started
        for share in shares_of(run):
            if (share.lab, share.name) not in boards:
                boards[share.lab, share.name] = Board(share)
            boards[share.lab, share.name].add(share)

    devices: dict[tuple[str, str], Device] = {}
    for board in boards.values():
        board.close_night()
        board.is_late = _is_late(board, latest_by_lab)
        if len(latest_by_lab) > 1:
            board.label = f"{board.name} ({board.lab})"
        kind = board.origin.target.device.partition(":")[0]
        devices.setdefault((board.lab, kind), Device(board.lab, kind, [])).boards.append(board)
    ordered = sorted(devices.values(), key=lambda d: (-d.tally.red, not d.tally.tested, d.stem))
    return History(ordered, count, max(latest_by_lab.values(), default=None), problems)


def _is_late(board: Board, latest_by_lab: dict[str, datetime]) -> bool:
    """Another lab's night may be up to a day ahead."""
    started = board.origin.started
    behind_its_lab = latest_by_lab[board.lab] - started
    behind_all = max(latest_by_lab.values()) - started
    return max(behind_its_lab, behind_all - timedelta(days=1)) >= NIGHT
