"""The pytest hooks that run cases through a `CaseRunner`."""

import inspect
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pytest

from conformance.execution.case_runner import CaseRunner
from conformance.execution.cell.cell import Cell
from conformance.execution.record.events import RunEvents
from conformance.execution.record.shared_state import SharedRunState
from conformance.matrix import names
from conformance.matrix.cells import CellPlan, Matrix
from conformance.plugin.cases import FIXTURE, cell_name_of, check_of, reference_kind_of
from conformance.plugin.cell_shares import CellShares
from conformance.plugin.exports import CASE
from conformance.plugin.own_outcomes import as_own_check, case_of_setup
from conformance.references.division import RUNNING_BYTES, Division, Job, can_share, divide
from conformance.references.service import ReferenceService, ServedReference
from conformance.references.store import cache_folder
from conformance.results.case import Case, Verdict
from conformance.worker.protocol.records import from_plain, to_plain

DIVISION = "division of the host"  # its name in a run's shared state


def new_reference_service(
    config: pytest.Config,
    progress: Callable[[str], None],
    warn: Callable[[str], None],
    on_served: Callable[[ServedReference], None],
) -> ReferenceService:
    only_stored = config.getoption("conformance_references") == "require"
    return ReferenceService(cache_folder(), progress, warn, on_served, only_stored)


def is_watched(config: pytest.Config) -> bool:
    """Whether a person waits for the first verdicts."""
    return bool(config.getoption("conformance_each_verdict", False))


def reference_kinds(
    matrix: Matrix, cases: list[tuple[str, str, str | None]]
) -> dict[str, list[str]]:
    """The kinds of reference that each cell needs. A cell that is excluded whole is left out."""
    needs: dict[str, list[str]] = {}
    for name, check, kind in cases:
        if not matrix.cells[name].why_excluded(check):
            kinds = needs.setdefault(name, [])
            if kind and kind not in kinds:
                kinds.append(kind)
    return needs


class RunningHooks:
    """Provides the `conformance_cell` fixture, and runs each check as a case."""

    def __init__(
        self,
        config: pytest.Config,
        matrix: Matrix,
        required: set[str],
        shared: SharedRunState,
        events: RunEvents,
    ) -> None:
        self._config = config
        self._matrix = matrix
        self._shared = shared
        self._events = events
        self._processes = getattr(config, "workerinput", {}).get("workercount", 1)
        self._service = service = new_reference_service(
            config, events.step, events.warn, lambda served: events.served(*served)
        )
        self._runner = CaseRunner(
            service, matrix.scrubber, required, shared, events, is_watched(config)
        )
        self._reference_kinds: dict[str, list[str]] = {}
        self._cases: Counter[str] = Counter()  # by cell, without the excluded ones
        self._in_share: CellPlan | None = None  # the running cell, if it has a share of the host

    @pytest.hookimpl(tryfirst=True)  # before xdist reports the collection
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if not session.config.option.collectonly:
            cases = [
                (cell_name_of(item), check, reference_kind_of(item))
                for item in session.items
                if (check := check_of(item))
            ]
            self._reference_kinds = reference_kinds(self._matrix, cases)
            cells = self._matrix.cells
            self._cases.update(n for n, check, _ in cases if not cells[n].why_excluded(check))
            self._events.planned(cases)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self.end_workers()

    def end_workers(self) -> None:
        self._runner.close()
        self._leave_share()

    def has_obstacle(self, cell: CellPlan, check: str) -> bool:
        """It may probe the cell's target."""
        return self._runner.obstacle(cell, check) is not None

    @pytest.fixture(name=FIXTURE)
    def cell_fixture(self, request: pytest.FixtureRequest) -> Cell:
        """One model on one target in one dtype."""
        name, check = request.param, check_of(request.node)
        plan, kinds = self._matrix.cells[name], self._reference_kinds.get(name, [])
        if check:
            self._events.entered(name, check)
        if self._in_share and self._in_share.id == plan.id:
            return self._runner.cell(self._in_share, kinds)
        cell = self._runner.cell(plan, kinds)  # which frees the memory of the cell before
        if self._leave_share() and not can_share(plan):
            self._service.close()  # its workers have only the threads of that share
        if check and can_share(plan) and self._shares and not self.has_obstacle(plan, check):
            self._in_share = plan  # so that an interrupted wait is undone too
            self._in_share = self._shares.enter(plan, kinds)
            return self._runner.cell(self._in_share, kinds)
        return cell

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if (check := check_of(pyfuncitem)) is None:
            return None
        wanted = inspect.signature(pyfuncitem.obj).parameters
        arguments: dict[str, Any] = {name: pyfuncitem.funcargs[name] for name in wanted}
        cell = arguments[FIXTURE]
        ask = partial(pyfuncitem.obj, **arguments)
        if check not in names.CHECKS:
            ask = partial(as_own_check, cell, pyfuncitem.path, ask)
        case = self._noting_shared_host(cell.plan, self._runner.run(cell, check, ask))
        pyfuncitem.stash[CASE] = case
        if case.verdict is Verdict.SKIP:
            pytest.skip(case.message)
        if case.verdict is Verdict.KNOWN:
            pytest.xfail(f"{case.cause}: {case.message}")
        if case.verdict.is_red:
            log = f"\n\nThe end of the worker's log:\n{case.log}" if case.log else ""
            pytest.fail(f"{case.cause}: {case.message}{log}", pytrace=False)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """The report carries the case to the process that records it."""
        report = yield
        if report.when == "setup" and not report.passed and (check := check_of(item)):
            plan = self._matrix.cells[cell_name_of(item)]
            item.stash[CASE] = case_of_setup(plan, check, report, self._matrix.scrubber)
        if report.when != "teardown" and CASE in item.stash:
            case = item.stash[CASE]
            report.conformance_verdict = case.verdict.value
            report.conformance_is_absent = report.skipped and self._runner.is_absent(case.target)
            report.conformance_case = case.model_dump_json()
        return report

    @cached_property
    def _shares(self) -> CellShares | None:
        if self._config.getoption("numprocesses", None) == 0:
            return None

        def divided() -> Any:
            jobs = [Job(self._matrix.cells[name], count) for name, count in self._cases.items()]
            jobs = [job for job in jobs if can_share(job.cell)]
            return to_plain(divide(jobs, RUNNING_BYTES, self._processes)) or False

        if not (found := self._shared.once(DIVISION, divided)):
            return None
        return CellShares(
            from_plain(Division, found),
            self._shared,
            self._service,
            self._background_service,
            self._events,
            self._runner.close,
        )

    def _leave_share(self) -> bool:
        """Whether there was one."""
        had_one, self._in_share = self._in_share is not None, None
        if had_one and self._shares:
            self._shares.leave()
        return had_one

    def _background_service(self, progress: Callable[[str], None]) -> ReferenceService:
        def count(served: ServedReference) -> None:
            if served.is_new:
                self._events.served(*served)

        return new_reference_service(self._config, progress, self._events.warn_later, count)

    def _noting_shared_host(self, plan: CellPlan, case: Case) -> Case:
        """A CPU's speed beside other work must not be compared with that of another night."""
        is_here = plan.target.kind == "cpu" and plan.target.declaration.runs_the_model
        # Under `-n`, cells that take no share may run beside one that has all of the cores.
        is_exact = self._in_share and self._shares and not self._shares.division.is_chosen
        if case.speed and (plan.shares_host or (is_here and self._processes > 1 and not is_exact)):
            return case.model_copy(update={"speed": replace(case.speed, host_was_shared=True)})
        return case
