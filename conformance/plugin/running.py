"""The pytest hooks that run cases on the bench and record them."""

import inspect
import signal
import threading
from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from conformance.dashboard.site import write_site
from conformance.matrix.cells import Matrix
from conformance.plugin.bench import Bench
from conformance.plugin.cases import FIXTURE, cell_name_of, check_of, reference_kind_of
from conformance.plugin.cell import Cell
from conformance.plugin.exports import CASE
from conformance.plugin.progress import Progress
from conformance.plugin.recording import open_run, record_probe
from conformance.plugin.summary import print_summary
from conformance.references.library import Library
from conformance.references.store import cache_folder
from conformance.results.case import CaseId, Verdict
from conformance.results.folder import Run, RunFolderError, RunWriter, now, read_run
from conformance.results.grid import reached_a_device


class Running:
    def __init__(
        self, config: pytest.Config, matrix: Matrix, folder: Path | None, required: set[str]
    ) -> None:
        self._config = config
        self._matrix = matrix
        self._folder = folder
        self._progress = Progress(config, matrix.scrubber)
        self._library = Library(cache_folder(), self._progress.step, self._progress.warn)
        self._bench = Bench(self._library, matrix.scrubber, required, self._record_probe)
        self._reference_kinds: dict[str, list[str]] = {}
        self._writer: RunWriter | None = None
        self._run: Run | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        planned = self._plan(session.items)
        options = self._config.option
        if not planned or options.collectonly or options.setuponly:
            return (yield)
        try:
            here = self._config.invocation_params.dir
            self._writer = open_run(self._matrix, planned, self._folder, here)
        except RunFolderError as error:
            raise pytest.UsageError(str(error)) from None
        self._progress.begin()
        if threading.current_thread() is threading.main_thread():
            # Otherwise SIGTERM ends pytest with no summary and no dashboard.
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._config.add_cleanup(lambda: _restore_sigterm(previous))
        try:
            return (yield)
        finally:
            self._bench.close()

    def _plan(self, items: list[pytest.Item]) -> list[CaseId]:
        planned = []
        for item in items:
            if (check := check_of(item)) is None:
                continue
            name, kind = cell_name_of(item), reference_kind_of(item)
            cell = self._matrix.cells[name]
            planned.append(CaseId(**cell.id._asdict(), check=check))
            kinds = self._reference_kinds.setdefault(name, [])
            if kind and kind not in kinds and not cell.why_excluded(check):
                kinds.append(kind)
        return planned

    @pytest.fixture(name=FIXTURE)
    def cell_fixture(self, request: pytest.FixtureRequest) -> Cell:
        """One model on one target in one dtype."""
        name = request.param
        return self._bench.cell(self._matrix.cells[name], self._reference_kinds[name])

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if (check := check_of(pyfuncitem)) is None:
            return None
        assert self._writer is not None
        wanted = inspect.signature(pyfuncitem.obj).parameters
        arguments: dict[str, Any] = {name: pyfuncitem.funcargs[name] for name in wanted}
        cell = arguments[FIXTURE]
        if not cell.plan.why_excluded(check):
            unusable = self._bench.obstacle(cell.plan, check)  # then one line serves the target
            self._progress.enter(cell.plan.id.target if unusable else str(cell.plan.id))
        case = self._bench.run(cell, check, partial(pyfuncitem.obj, **arguments))
        self._progress.resume()
        self._writer.append(case)
        pyfuncitem.stash[CASE] = case
        if case.verdict is Verdict.SKIP:
            pytest.skip(case.message)
        if case.verdict.is_red:
            log = f"\n\nThe end of the worker's log:\n{case.log}" if case.log else ""
            pytest.fail(f"{case.cause}: {case.message}{log}", pytrace=False)
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and CASE in item.stash:
            report.conformance_verdict = item.stash[CASE].verdict.value
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        if getattr(report, "conformance_verdict", None) == Verdict.ERROR.value:
            return "error", "E", "ERROR"
        return None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._writer is None:
            return
        self._writer.header.finished = now()
        self._writer.save_header()
        self._run = read_run(self._writer.folder)
        write_site([self._run], self._writer.folder / "dashboard")
        cases = self._run.cases
        green = reached_a_device(cases) and not any(case.verdict.is_red for case in cases)
        if session.exitstatus == pytest.ExitCode.OK and not green:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    # The outermost wrapper, so that the grid comes after pytest's own summaries.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield
        if self._run is not None and self._writer is not None:
            print_summary(
                terminalreporter, self._run, self._writer.folder, self._matrix, self._library
            )

    def _record_probe(self, target: str, facts: dict[str, Any]) -> None:
        assert self._writer is not None
        record_probe(self._writer, target, facts)


def _restore_sigterm(handler: Any) -> None:
    signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)
