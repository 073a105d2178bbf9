"""The pytest hooks that record a run (under `-n`, in the controller) and report its end."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from conformance.dashboard.site import write_site
from conformance.execution.record.run_recorder import RunRecorder
from conformance.history.archive import FoundRun
from conformance.matrix.cells import CellPlan, Matrix
from conformance.plugin.progress import Progress
from conformance.plugin.running import is_watched, new_reference_service, reference_kinds
from conformance.plugin.signals import interruptible
from conformance.plugin.summary import print_summary
from conformance.references.prefetcher import Prefetcher
from conformance.references.service import ReferenceService, ServedReference
from conformance.references.tally import Tally
from conformance.results.case import Case, CaseId, Verdict
from conformance.results.folder import Run, RunFolderError
from conformance.results.grid import reached_a_device
from conformance.results.weakness import WeakPasses
from conformance.results.wording.text import one_line
from conformance.worker.protocol.software import ProbeReport

_PYTEST_STATUS = {
    Verdict.PASS: ("passed", "PASSED"),
    Verdict.SKIP: ("skipped", "SKIPPED"),
    Verdict.KNOWN: ("xfailed", "XFAIL"),
    Verdict.ERROR: ("error", "ERROR"),
}


class RecordingHooks:
    """Records cases and prints the summary. It also implements `RunEvents`."""

    def __init__(
        self, config: pytest.Config, matrix: Matrix, recorder: RunRecorder, progress: Progress
    ) -> None:
        self._config = config
        self._matrix = matrix
        self._recorder = recorder
        self._progress = progress
        self._plan: list[tuple[str, str, str | None]] | None = None
        self._absent: set[str] = set()
        self._tally = Tally()
        self._weak = WeakPasses(recorder.earlier.cases if recorder.earlier else ())
        self._prefetcher: Prefetcher | None = None
        self._run: Run | None = None
        self.step, self.warn, self.warn_later = progress.step, progress.warn, progress.warn_later
        self.say = progress.say
        self.rank_logs, self.card_time = recorder.add_rank_logs, recorder.add_card_time
        self.server_described, self.server_log = recorder.add_server, recorder.add_server_log

    def planned(self, cases: list[tuple[str, str, str | None]]) -> None:
        if self._plan is None:  # processes that are started later have only a part of the run
            self._plan = cases

    def entered(self, cell: str, check: str) -> None:
        self._progress.enter(self._matrix.cells[cell].id, check)

    def probed(self, target: str, report: ProbeReport) -> None:
        self._recorder.add_probe(target, report)
        if report.absent:
            self._absent.add(target)
        elif self._matrix.document.targets[target].kind != "cpu" and self._prefetcher is None:
            self._prefetcher = Prefetcher.of_cells(
                self._prefetching_service, self._cells_for_cards(), is_watched(self._config)
            )

    def stop_prefetching(self) -> None:
        """It starts again when another target with cards is found."""
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.stop()

    def card_is_sick(self, card: str, why: str) -> None:
        self._recorder.add_sick_card(card, one_line(self._matrix.scrubber.text(why)))

    def served(self, digest: str, is_new: bool, computer: str) -> None:
        self._tally.add(ServedReference(digest, is_new, computer))
        self._recorder.add_reference(digest, computer)

    def begin(self) -> None:
        """Open the run's folder, once the cases are known."""
        options, recorder = self._config.option, self._recorder
        if recorder.writer or self._plan is None or options.collectonly or options.setuponly:
            return
        cells = self._matrix.cells
        planned = [CaseId(**cells[n].id._asdict(), check=check) for n, check, _ in self._plan]
        self._progress.begin(planned)
        self._progress.catch_up()
        if self._plan or recorder.earlier:
            try:
                recorder.open(planned)
            except RunFolderError as error:
                raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            with interruptible(self._config):
                self.begin()
                return (yield)
        finally:
            self.stop_prefetching()
            self._progress.end()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, "conformance_case"):
            self._recorder.add(case := Case.model_validate_json(report.conformance_case))
            report.conformance_is_weak = bool(self._weak.why_weak(case))
            self._progress.finish(case, report.conformance_is_absent, report.conformance_is_weak)
            self._progress.catch_up()
            if self._recorder.must_stop:
                pytest.exit(self._recorder.must_stop, pytest.ExitCode.INTERRUPTED)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        """Print no progress letter for a case, since a line is printed for each cell."""
        verdict = getattr(report, "conformance_verdict", None)
        if verdict is None:
            return None
        category, word = _PYTEST_STATUS.get(Verdict(verdict), ("failed", "FAILED"))
        return category, "", word + " (weak)" * getattr(report, "conformance_is_weak", False)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._recorder.writer is None:
            return
        self._run = self._recorder.finish()
        try:
            folder = self._recorder.writer.folder
            write_site([FoundRun(**vars(self._run), folder=folder)], folder / "dashboard")
        except OSError as error:
            advice = "Create it later with `conformance report`."
            self.warn(f"The dashboard could not be written ({error.strerror}). {advice}")
        cases, status, codes = self._run.cases, session.exitstatus, pytest.ExitCode
        green = reached_a_device(cases) and not any(case.verdict.is_red for case in cases)
        if status in (codes.OK, codes.NO_TESTS_COLLECTED):  # a resumed run may have no case left
            session.exitstatus = codes.OK if green else codes.TESTS_FAILED
        elif (
            status == codes.INTERRUPTED
            and 0 < (self._config.option.maxfail or 0) <= session.testsfailed
        ):
            session.exitstatus = codes.TESTS_FAILED  # as without -n

    # The outermost wrapper, so that the grid comes after pytest's own summaries.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield
        if self._config.option.no_summary and self._config.get_verbosity() < -1:
            return  # as for `conformance check`, which has its own
        if self._run is not None and (writer := self._recorder.writer):
            print_summary(terminalreporter, self._run, writer.folder, self._matrix, self._tally)

    def _prefetching_service(self, progress: Callable[[str], None]) -> ReferenceService:
        def count(served: ServedReference) -> None:
            if served.is_new:
                self._tally.add(served)

        return new_reference_service(self._config, progress, self._progress.warn_later, count)

    def _cells_for_cards(self) -> Iterator[tuple[CellPlan, list[str]]]:
        """The cells to prefetch. A CPU cell does that itself, if it has cores to spare."""
        for name, kinds in reference_kinds(self._matrix, self._plan or []).items():
            cell = self._matrix.cells[name]
            if cell.target.kind != "cpu" and cell.id.target not in self._absent:
                yield cell, kinds
