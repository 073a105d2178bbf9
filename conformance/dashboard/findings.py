"""What the pages say about a set of targets: failures by signature, changes, and marks."""

from collections.abc import Callable, Hashable, Iterable, Sized
from dataclasses import dataclass
from functools import cached_property

from conformance.dashboard.addresses import case_page, cell_address
from conformance.history.changes import Change, Changes, alike
from conformance.history.nights import Key, Origin
from conformance.history.signatures import grouped, signatures
from conformance.history.targets import CaseHistory, TargetHistory
from conformance.results.case import Case, Verdict
from conformance.results.folder import ModelRecord
from conformance.results.grid import CellSummary
from conformance.results.stale import Stale, stale_entries
from conformance.results.wording.phrases import counted, extent, some_of
from conformance.results.wording.text import file_stem
from conformance.worker.protocol.verdicts import Blame

NEW, FIRST_RUN = "new", "first run"


@dataclass(frozen=True)
class Entry:
    """A case of a target as it stands, with its failure signature."""

    target: TargetHistory
    case: Case
    signature: Hashable = None

    @property
    def key(self) -> Key:
        return self.case.model, self.case.dtype, self.case.check

    @property
    def origin(self) -> Origin:
        return self.target.standing.origins[self.key]

    @property
    def cell(self) -> CellSummary:
        return self.target.grid.rows[self.case.model][self.case.dtype]

    @property
    def model(self) -> ModelRecord:
        return self.target.standing.models.get(self.case.model, ModelRecord())

    @cached_property
    def alike_in_cell(self) -> list[Case]:
        """The failures of its cell that have its signature, itself among them."""
        return [case for case, its in signatures(self.cell.cases) if its == self.signature]

    @property
    def plain(self) -> Case | None:
        """Of a case with a serving feature: the same check without the feature."""
        plain = self.target.plain
        return plain.standing.cases.get(self.key) if plain else None

    @property
    def history(self) -> CaseHistory:
        return self.target.case_histories[self.key]

    @property
    def since(self) -> Origin | None:
        return self.history.since(self.case.verdict)

    @property
    def is_flaky(self) -> bool:
        return self.key in self.target.flaky

    @property
    def novelty(self) -> str | None:
        return _novelty(self.target, self.key)

    @property
    def turned_red(self) -> bool:
        changes = self.target.changes
        return self.key in changes.regressions or self.key in changes.flaky_failures

    @property
    def was_not_run_again(self) -> bool:
        return self.target.standing.is_from_an_earlier_night(self.origin)

    @property
    def page(self) -> str:
        """Its own page if it has one, else its cell on the target's."""
        now = self.target.standing.cases.get(self.key)
        if now is None or now.verdict in (Verdict.PASS, Verdict.SKIP):
            return cell_address(self.target, self.case)
        return case_page(self.target.lab, self.case)


@dataclass
class Group:
    """Cases that the dashboard shows as one line."""

    entries: list[Entry]
    how: str = ""

    @property
    def first(self) -> Entry:
        return self.entries[0]

    @cached_property
    def anchor(self) -> str:
        return file_stem(self.first.target.lab, str(self.first.case.cell), self.first.case.check)

    @cached_property
    def targets(self) -> list[TargetHistory]:
        return list(dict.fromkeys(entry.target for entry in self.entries))

    @cached_property
    def cells(self) -> list[list[Entry]]:
        return grouped(self.entries, lambda entry: (entry.target, entry.case.cell))

    @cached_property
    def size(self) -> str:
        cases = counted(len(self.entries), "case")
        return f"{cases} in {counted(len(self.cells), 'cell')}" if len(self.entries) > 1 else cases

    def extent(self, most: int = 3) -> str:
        return extent([entry.case for entry in self.entries], most)

    def where(self, most: int = 3) -> str:
        return some_of((target.label for target in self.targets), most)

    @property
    def marks(self) -> list[tuple[str, int]]:
        """Each mark that some of its cases have, and how many do."""
        counts = {
            NEW: sum(entry.novelty == NEW for entry in self.entries),
            FIRST_RUN: sum(entry.novelty == FIRST_RUN for entry in self.entries),
            "flaky": sum(entry.is_flaky for entry in self.entries),
            "not run again": sum(entry.was_not_run_again for entry in self.entries),
        }
        return [(mark, count) for mark, count in counts.items() if count]

    @property
    def has_several_culprits(self) -> bool:
        """One blame may stand for different devices, stacks or models."""
        models = {entry.case.model for entry in self.entries}
        return len(models if self.first.case.blame == Blame.MODEL else self.targets) > 1

    @property
    def oldest(self) -> Entry | None:
        """The case that has failed for longest, unless it began to fail in the latest night."""
        old = [
            (since.started, entry)
            for entry in self.entries
            if (since := entry.since) and not entry.is_flaky
            if entry.target.standing.is_from_an_earlier_night(since)
        ]
        return min(old, key=lambda pair: pair[0])[1] if old else None


class Findings:
    """The failures and the changes of some targets, grouped for display."""

    def __init__(self, targets: list[TargetHistory], stale: list[tuple[str, Stale]]) -> None:
        self.targets = targets
        names = {(target.lab, target.name) for target in targets}
        self.stale = [
            (lab, entry)
            for lab, entry in stale
            if any((lab, cell.target) in names for cell in entry.passing)
        ]
        self._stale_cells = {(lab, cell) for lab, entry in self.stale for cell in entry.passing}
        # A late target's changes were already reported on an earlier day.
        self._fresh = [target for target in targets if not target.is_late or len(targets) == 1]
        self.entries = [
            Entry(target, case, signature)
            for target in targets
            for case, signature in signatures(target.standing.cases.values())
        ]
        groups = _by_signature(self.entries)
        self.failures = [group for group in groups if group.first.case.verdict.is_red]
        self.known = [group for group in groups if not group.first.case.verdict.is_red]
        # These include the flaky cases that failed in the latest night, which are not new.
        self.turned_red = _by_signature(
            entry for entry in self.entries if entry.turned_red and entry.target in self._fresh
        )
        self.regressions = sum(len(target.changes.regressions) for target in self._fresh)
        self.out_of_date = [target for target in targets if target.is_late]
        self.untested = [target for target in targets if not target.tally.tested]
        self.lost = self._change_groups(lambda changes: changes.lost)
        self.fixes = self._change_groups(lambda changes: changes.fixes)
        self.others = self._change_groups(lambda changes: changes.others)
        self.references = self._change_groups(lambda changes: changes.references)
        upgraded = (target for target in self._fresh if target.changes.versions)
        self.upgraded = grouped(upgraded, lambda target: tuple(target.changes.versions))
        self.reconfigured = [target for target in self._fresh if target.changes.settings]
        self.has_a_past = any(target.previous for target in self._fresh)
        self.has_news = any(target.changes for target in self._fresh)

    @cached_property
    def older_failures(self) -> list[Group]:
        """The failures that the list of those that turned red does not fully cover."""
        told = {group.first.signature: len(group.entries) for group in self.turned_red}
        return [g for g in self.failures if len(g.entries) > told.get(g.first.signature, 0)]

    def lines(self, most: int) -> int:
        """How many lines of text the lists take, if each is cut after `most` items."""
        double = (self.turned_red, self.older_failures, self.known)
        single = (self.upgraded, self.reconfigured, self.lost, self.fixes, self.others)
        lists: list[Sized] = [*double, *double, *single, self.references, self.stale, self.flaky]
        return sum(min(len(items), most + 1) for items in lists)

    @cached_property
    def flaky(self) -> list[Group]:
        return [
            Group([Entry(target, case) for key, case in cases.items() if key in target.flaky])
            for target in self.targets
            if target.flaky and (cases := target.night.cases)
        ]

    def marks(self, target: TargetHistory, cell: CellSummary) -> dict[str, str]:
        """The labels beside a cell's verdict, keyed by their names in the page's filter."""
        keys = [(case.model, case.dtype, case.check) for case in cell.cases]
        changes = target.changes
        novelties = {_novelty(target, key) for key in keys}
        found = {"new": NEW if NEW in novelties else FIRST_RUN} if any(novelties) else {}
        found |= {
            mark: words
            for mark, words, members in (
                ("fixed", "fixed", changes.fixes),
                ("lost", "lost coverage", changes.lost),
                ("flaky", "flaky", target.flaky),
                ("reference", "reference changed", changes.references),
            )
            if any(key in members for key in keys)
        }
        if (target.lab, cell.cases[0].cell) in self._stale_cells:
            found["stale"] = "stale entry"
        if weakness := cell.weakness:
            found["weak"] = weakness
        if missing := target.standing.missing_checks(cell):
            found["partial"] = f"partial, lacks {some_of(missing)}"
        return found

    def _change_groups(self, kind: Callable[[Changes], dict[Key, Change]]) -> list[Group]:
        groups = [
            Group([Entry(target, case) for case in cases], how)
            for target in self._fresh
            for cases, how in alike(kind(target.changes).values())
        ]
        return sorted(groups, key=lambda group: -len(group.entries))


def _novelty(target: TargetHistory, key: Key) -> str | None:
    """Of a regression: whether the case broke, or has never run before."""
    if key not in target.changes.regressions:
        return None
    return NEW if target.case_histories[key].had_run_before(len(target.trend) - 1) else FIRST_RUN


def _by_signature(entries: Iterable[Entry]) -> list[Group]:
    return [Group(each) for each in grouped(entries, lambda entry: entry.signature)]


def models_of(targets: list[TargetHistory]) -> dict[str, ModelRecord]:
    """Real models first."""
    records = {
        model: target.standing.models.get(model, ModelRecord())
        for target in targets
        for model in target.grid.rows
    }
    return dict(sorted(records.items(), key=lambda item: item[1].miniature))


def stale_by_lab(targets: list[TargetHistory]) -> list[tuple[str, Stale]]:
    """An entry may cover several targets, so it is judged on all of its lab's."""
    return [
        (lab[0].lab, stale)
        for lab in grouped(targets, lambda target: target.lab)
        for stale in stale_entries(
            case for target in lab for case in target.standing.cases.values()
        )
    ]
