"""With no `-n`, start xdist's processes for the CPU cells that would gain from them.

That is decided after collection, when the selected cases are known. Cells keep the matrix's order:
only neighbours run side by side, and never beside a card or a server.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytest

from conformance import shipped
from conformance.catalogue import CHECKS, CHECKS_FOLDER
from conformance.execution.record.shared_state import SharedRunState
from conformance.matrix.cells import CellPlan, Matrix
from conformance.plugin.cases import cell_name_of, check_of
from conformance.plugin.recording import RecordingHooks
from conformance.plugin.running import RunningHooks
from conformance.plugin.xdist import run_in_processes
from conformance.references.division import (
    RUNNING_BYTES,
    Division,
    Job,
    can_share,
    divide,
    is_real,
    useful_processes,
)
from conformance.results.wording.phrases import counted

# With these options of pytest and its plugins, the cases must run in pytest's own process.
_IN_ONE_PROCESS = ("usepdb", "trace", "setuponly", "collectonly", "stepwise", "clean_alluredir")


class _Stretch(NamedTuple):
    """Tests that follow each other, and whether their cells may run side by side."""

    items: list[pytest.Item]
    can_share: bool


def may_start_processes(config: pytest.Config) -> bool:
    """Not if a conftest.py or another plugin might do its own work again in each of them."""
    if config.getoption("numprocesses", 0) is not None:  # `-n 0`, or xdist is not loaded
        return False
    if any(config.getoption(option, False) for option in _IN_ONE_PROCESS):
        return False
    files = (name for name, _ in config.pluginmanager.list_name_plugin())
    conftests = {name for name in files if name.endswith("conftest.py")}
    ours = (CHECKS_FOLDER, shipped.PACKAGE.parent)  # the second is a checkout's
    is_alone = conftests <= {str(folder / "conftest.py") for folder in ours}
    return is_alone and not config.hook.pytest_configure_node.get_hookimpls()


class SideBySide:
    """Takes over pytest's loop where some cells can run side by side."""

    def __init__(
        self,
        matrix: Matrix,
        shared: SharedRunState,
        running: RunningHooks,
        recording: RecordingHooks,
    ) -> None:
        self._matrix, self._shared = matrix, shared
        self._running, self._recording = running, recording

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed or not may_start_processes(session.config):
            return None
        stretches = list(self._stretches(session.items))
        if all(useful_processes(self._jobs(each)) == 1 for each in stretches):
            return None
        for stretch in stretches:
            if division := self._division(stretch):
                self._run_side_by_side(session, stretch.items, division)
            else:
                _run_in_turn(session, stretch.items)
        return True

    def _stretches(self, items: list[pytest.Item]) -> Iterator[_Stretch]:
        # A lab's check may use fixtures or state that are meant for one process.
        with_own = {cell_name_of(i) for i in items if (c := check_of(i)) and c not in CHECKS}

        def code(item: pytest.Item) -> tuple[Any, ...] | None:
            """Pythons take turns, as `software` may trust the one that answers first."""
            if not check_of(item) or cell_name_of(item) in with_own:
                return None
            cell = self._cell(item)
            return (cell.target.python, cell.target.env.get("PYTHONPATH")) * can_share(cell) or None

        for key, run in itertools.groupby(items, code):
            yield _Stretch(list(run), key is not None)

    def _jobs(self, stretch: _Stretch, probes: bool = False) -> list[Job]:
        """One for each cell that has a case to run. With `probes`, not for an absent target's."""
        jobs = []
        for name, items in itertools.groupby(stretch.items * stretch.can_share, cell_name_of):
            cell = self._matrix.cells[name]
            checks = [c for c in map(check_of, items) if c and not cell.why_excluded(c)]
            if checks and not (probes and self._running.has_obstacle(cell, checks[0])):
                jobs.append(Job(cell, len(checks)))
        return jobs

    def _division(self, stretch: _Stretch) -> Division | None:
        if useful_processes(self._jobs(stretch)) == 1:
            return None
        self._recording.stop_prefetching()  # its cores and memory are to be divided too
        self._running.end_workers()  # and give their cards back
        jobs = self._jobs(stretch, probes=True)
        division = divide(jobs, RUNNING_BYTES)
        return division if division and division.processes > 1 else None

    def _run_side_by_side(
        self, session: pytest.Session, items: list[pytest.Item], division: Division
    ) -> None:
        self._running.end_workers()
        cells = {cell_name_of(item): self._cell(item) for item in items}
        # Where there are many miniatures, one process takes all dtypes of one, to import it once.
        small = {cell.id.model for cell in cells.values() if not is_real(cell)}
        small = small if len(small) >= 2 * division.processes else set()
        groups = {name: c.id.model for name, c in cells.items() if c.id.model in small}
        self._recording.say(
            f"Running {counted(len(cells), 'CPU cell')} in {division.processes} processes on "
            f"{division.cores} cores; -n 0 runs them one at a time."
        )
        wanted = {(cell_name_of(item), str(check_of(item))) for item in items}
        run_in_processes(session, self._recording, wanted, groups, division, self._shared)

    def _cell(self, item: pytest.Item) -> CellPlan:
        return self._matrix.cells[cell_name_of(item)]


def _run_in_turn(session: pytest.Session, items: list[pytest.Item]) -> None:
    for item, following in itertools.zip_longest(items, items[1:]):
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
