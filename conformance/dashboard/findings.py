"""What the pages say about a set of boards: failures by signature, news, and marks."""

from collections.abc import Callable, Hashable, Iterable, Sized
from dataclasses import dataclass
from functools import cached_property

from conformance.dashboard.addresses import case_page
from conformance.dashboard.history import Board
from conformance.results.case import Case, Verdict
from conformance.results.changes import Change, Changes
from conformance.results.folder import ModelRecord
from conformance.results.grid import CellSummary
from conformance.results.nights import Key, Origin
from conformance.results.phrases import counted, extent, some_of
from conformance.results.signatures import grouped, signatures
from conformance.results.stale import Stale, stale_entries
from conformance.results.text import file_stem


@dataclass(frozen=True)
class Entry:
    board: Board
    case: Case
    signature: Hashable = None

    @property
    def key(self) -> Key:
        return self.case.model, self.case.dtype, self.case.check

    @property
    def origin(self) -> Origin:
        return self.board.night.origins[self.key]

    @property
    def is_new(self) -> bool:
        return self.key in self.board.changes.regressions

    @property
    def page(self) -> str:
        """Its own page if it has one, else its row on the target's."""
        now = self.board.night.cases.get(self.key)
        if now is None or now.verdict in (Verdict.PASS, Verdict.SKIP):
            return f"targets/{self.board.stem}.html#{file_stem(self.case.model)}"
        return case_page(self.board.lab, self.case)


@dataclass
class Group:
    """Cases that read as one line."""

    entries: list[Entry]
    how: str = ""

    @property
    def first(self) -> Entry:
        return self.entries[0]

    @cached_property
    def anchor(self) -> str:
        return file_stem(self.first.board.lab, str(self.first.case.cell), self.first.case.check)

    @cached_property
    def boards(self) -> list[Board]:
        return list(dict.fromkeys(entry.board for entry in self.entries))

    @cached_property
    def cells(self) -> list[list[Entry]]:
        return grouped(self.entries, lambda entry: (entry.board, entry.case.cell))

    @cached_property
    def size(self) -> str:
        cases = counted(len(self.entries), "case")
        return f"{cases} in {counted(len(self.cells), 'cell')}" if len(self.entries) > 1 else cases

    @property
    def extent(self) -> str:
        return extent([entry.case for entry in self.entries])

    @property
    def where(self) -> str:
        return some_of(board.label for board in self.boards)

    @property
    def new(self) -> int:
        return sum(entry.is_new for entry in self.entries)

    @property
    def flaky(self) -> int:
        return sum(entry.key in entry.board.flaky for entry in self.entries)


class Findings:
    def __init__(self, boards: list[Board], stale: list[tuple[str, Stale]]) -> None:
        self.boards = boards
        names = {(board.lab, board.name) for board in boards}
        self.stale = [
            (lab, entry)
            for lab, entry in stale
            if any((lab, cell.target) in names for cell in entry.passing)
        ]
        self._stale_cells = {(lab, cell) for lab, entry in self.stale for cell in entry.passing}
        # What a late board has to tell was news on an earlier morning.
        self._fresh = [board for board in boards if not board.is_late or len(boards) == 1]
        self.entries = [
            Entry(board, case, signature)
            for board in boards
            for case, signature in signatures(board.night.cases.values())
        ]
        groups = _by_signature(self.entries)
        self.failures = [group for group in groups if group.first.case.verdict.is_red]
        self.known = [group for group in groups if not group.first.case.verdict.is_red]
        self.regressions = _by_signature(
            entry for entry in self.entries if entry.is_new and entry.board in self._fresh
        )
        self.lost = self._news(lambda changes: changes.lost)
        self.fixes = self._news(lambda changes: changes.fixes)
        self.others = self._news(lambda changes: changes.others)
        self.references = self._news(lambda changes: changes.references)
        upgraded = (board for board in self._fresh if board.changes.versions)
        self.upgraded = grouped(upgraded, lambda board: tuple(board.changes.versions))
        self.has_a_past = any(board.previous for board in self._fresh)
        self.has_news = any(board.changes for board in self._fresh)

    @cached_property
    def older_failures(self) -> list[Group]:
        """Those that the news do not tell in full."""
        told = {group.first.signature: len(group.entries) for group in self.regressions}
        return [g for g in self.failures if len(g.entries) > told.get(g.first.signature, 0)]

    def lines(self, most: int) -> int:
        """How many lines of text the lists take, if each is cut after `most` items."""
        double = (self.regressions, self.older_failures, self.known)
        single = (self.upgraded, self.lost, self.fixes, self.others, self.references)
        lists: list[Sized] = [*double, *double, *single, self.stale, self.flaky]
        return sum(min(len(items), most + 1) for items in lists)

    @cached_property
    def flaky(self) -> list[Group]:
        return [
            Group([Entry(board, case) for key, case in cases.items() if key in board.flaky])
            for board in self.boards
            if board.flaky and (cases := board.night.cases)
        ]

    def marks(self, board: Board, cell: CellSummary) -> dict[str, str]:
        """The words beside a cell's verdict, by the name that the filter knows each by."""
        keys = [(case.model, case.dtype, case.check) for case in cell.cases]
        changes = board.changes
        found = {
            mark: words
            for mark, words, members in (
                ("new", "new", changes.regressions),
                ("fixed", "fixed", changes.fixes),
                ("lost", "lost coverage", changes.lost),
                ("flaky", "flaky", board.flaky),
                ("reference", "reference changed", changes.references),
            )
            if any(key in members for key in keys)
        }
        if (board.lab, cell.cases[0].cell) in self._stale_cells:
            found["stale"] = "stale entry"
        if weakness := cell.weakness:
            found["weak"] = weakness
        return found

    def _news(self, kind: Callable[[Changes], dict[Key, Change]]) -> list[Group]:
        groups = [
            Group([Entry(board, change.case) for change in alike], alike[0].how)
            for board in self._fresh
            for alike in grouped(kind(board.changes).values(), lambda change: change.how)
        ]
        return sorted(groups, key=lambda group: -len(group.entries))


def _by_signature(entries: Iterable[Entry]) -> list[Group]:
    return [Group(alike) for alike in grouped(entries, lambda entry: entry.signature)]


def models_of(boards: list[Board]) -> dict[str, ModelRecord]:
    """Real models first."""
    records = {
        model: board.night.models.get(model, ModelRecord())
        for board in boards
        for model in board.grid.rows
    }
    return dict(sorted(records.items(), key=lambda item: item[1].miniature))


def stale_by_lab(boards: list[Board]) -> list[tuple[str, Stale]]:
    """An entry may cover several targets, so it is judged on all of its lab's."""
    return [
        (lab[0].lab, stale)
        for lab in grouped(boards, lambda board: board.lab)
        for stale in stale_entries(case for board in lab for case in board.night.cases.values())
    ]
