"""A cell's model in a target's worker."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from conformance.diagnosis.diagnose import Trial, diagnose
from conformance.execution.cards.leased_worker import LeasedWorker
from conformance.matrix.cells import CellPlan
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.supervisor import file_transfer
from conformance.supervisor.client import Worker
from conformance.supervisor.errors import RanksDisagreed, WorkerDied, WorkerError
from conformance.supervisor.logs import Transcript
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.frames import Reply, Request
from conformance.worker.protocol.hosts import (
    SPOOL_FILE,
    ReadFile,
    ResidentBytes,
    RunScript,
    ScriptResult,
)
from conformance.worker.protocol.live import LiveWeights
from conformance.worker.protocol.loading import Load, LoadReport
from conformance.worker.protocol.placement import Compilations, TakeTiming
from conformance.worker.protocol.quantisation import DigestMatrices, SaveMatrix
from conformance.worker.protocol.servers import DescribeServer, ServerFacts
from conformance.worker.protocol.verdicts import Blame, Cause

# Requests that only fetch data. A second try does not repeat them, so they are not remembered.
_ONLY_CARRY_DATA = (ReadFile, DigestMatrices, SaveMatrix, TakeTiming)


class LoadedCell:
    """A cell's model in its worker. It is loaded on first use, and again after a crash.

    After a hang it is not loaded again, and the cell's remaining checks fail.
    """

    def __init__(self, plan: CellPlan, leased: LeasedWorker, trial: Trial) -> None:
        self.requests: list[Request[Any]] = []
        self.earlier_cells: list[str] = []  # the cells that its worker ran before
        self.loads = 0
        self.card: str | None = None  # of the last load
        self.server: ServerFacts | None = None  # likewise
        self.server_log = Transcript()  # of each server that the suite has started for the cell
        self._plan = plan
        self._leased = leased
        self._trial = trial
        self._worker: Worker | None = None
        self._files: ModelFiles
        self._report = LoadReport()
        self._ended: Outcome | None = None
        self._replay: list[tuple[int, Request[Any]]] = []
        self._failed: dict[int, bool] = {}  # by place in `requests`: whether it ended the worker

    def load(self, files: ModelFiles) -> LoadReport:
        if self._ended:
            raise self._ended
        if not self.is_loaded:
            self._files = files
            self._load(files)
        return self._report

    @property
    def is_loaded(self) -> bool:
        return self._worker is not None and not self._worker.stopped

    @property
    def parameters(self) -> int:
        return self._report.parameters

    @property
    def live_weights(self) -> LiveWeights | None:
        return self._report.live

    @property
    def compilations(self) -> Compilations | None:
        """Of the last request's generation that compiled the most graphs."""
        return self._worker.compilations if self._worker else None

    def _load(self, files: ModelFiles) -> None:
        plan = self._plan
        try:
            worker = self._leased.start(plan)
            self.earlier_cells = list(worker.cells)
            worker.cells.append(str(plan.id))
            worker.forget_log()
            if plan.target.declaration.starts_server:
                worker.transcribe(self.server_log)
            request = Load(files, plan.id.dtype, plan.target.stack_spec, plan.quantization)
            with self._leased.clock.busy(plan.id.target, is_loading=True):
                self._report = worker.ask(request, plan.timeout, self._step)
            if plan.target.declaration.is_remote:
                self.server = worker.ask(DescribeServer(), plan.timeout)
            if plan.has_private_prompts:  # a server may log its requests
                worker.transcribe(None)
        except WorkerError as error:
            self._ended = self._outcome(error, Stage.LOAD, self._trial)
            raise self._ended from None
        self._worker, self.card = worker, self._leased.card(plan)
        self.loads += 1
        self._repeat_requests(worker)

    def _repeat_requests(self, worker: Worker) -> None:
        """Repeat the cell's earlier requests. A new error among them makes this try an `error`."""
        replay, self._replay = self._replay, []
        for place, request in replay:
            try:
                worker.ask(request, self._plan.timeout)
            except WorkerError as error:
                if place in self._failed and not isinstance(error, WorkerDied):
                    continue
                self._leased.stop()  # the later checks start clean
                outcome = self._outcome(error, Stage.GENERATE, None)
                message = (
                    f"A new worker could not repeat the cell's earlier requests. {outcome.message}"
                )
                cause = outcome.cause or Cause.UNKNOWN
                raise replace(
                    outcome, verdict=Verdict.ERROR, message=message, cause=cause
                ) from None

    def ask(self, request: Request[Reply], stage: Stage) -> Reply:
        """Raises an Outcome."""
        self.load(self._files)  # again, if its card was given back
        assert self._worker is not None
        if not isinstance(request, _ONLY_CARRY_DATA):
            self.requests.append(request)
        try:
            with self._leased.clock.busy(self._plan.id.target):
                return self._worker.ask(request, self._plan.timeout * request.timeouts, self._step)
        except WorkerError as error:
            outcome = self._outcome(error, stage, self._trial if stage is Stage.GENERATE else None)
            death = error.cause if isinstance(error, WorkerDied) else None
            if not isinstance(request, _ONLY_CARRY_DATA):
                self._failed[len(self.requests) - 1] = bool(death)
            if death:
                self._worker = None
            if outcome.cause is Cause.HANG or death not in (None, Cause.CRASH):
                self.give_up(outcome)
            raise outcome from None

    def take_file(self, there: str, here: Path, stage: Stage) -> None:
        """Move a file from the worker to this machine. Raises an Outcome."""
        file_transfer.take_file(there, here, partial(self.ask, stage=stage))

    def save_spool(self, file: Path) -> None:
        """Move the tensors that the worker recorded to this file. Raises an Outcome."""
        self.take_file(SPOOL_FILE, file, Stage.GENERATE)

    def give_card_back(self) -> None:
        """The next request leases a card and loads the model again."""
        self._leased.give_back(self._plan)

    @property
    def holds_cards(self) -> bool:
        return self._leased.holds_cards

    def run_script(self, request: RunScript, inputs: Path | None = None) -> ScriptResult:
        """Run a script from a new worker, as the old may hold the card. Raises WorkerError."""
        self.start_afresh(0)
        worker, timeout = self._leased.start(self._plan), self._plan.timeout
        if inputs:
            file_transfer.send_file(inputs, SPOOL_FILE, partial(worker.ask, timeout=timeout))
        return worker.ask(request, timeout)

    def give_up(self, outcome: Outcome) -> None:
        message = f"Not tried, because an earlier check of this cell failed: {outcome.message}"
        self._ended = self._ended or replace(outcome, message=message)

    def resident_bytes(self) -> int:
        assert self._worker is not None
        if self._worker.environment.launcher:
            return self.ask(ResidentBytes(), Stage.GENERATE)
        return self._worker.resident_bytes()

    def log(self) -> str:
        return self._worker.log() if self._worker else ""

    def start_afresh(self, requests: int) -> None:
        """Move to a new worker, which first repeats that many of the cell's requests.

        A fault that comes on the fifth call would otherwise vanish with the first four.
        """
        if self._plan.target.declaration.is_live:  # there is no other worker to move to
            return
        self._leased.stop()
        del self.requests[requests:]
        self._failed = {place: ended for place, ended in self._failed.items() if place < requests}
        self._replay = [each for each in enumerate(self.requests) if not self._failed.get(each[0])]
        self._worker = self._ended = None
        self.earlier_cells = []

    def _step(self, text: str) -> None:
        self._leased.step(f"{self._plan.id}: {text}")

    def _outcome(self, error: WorkerError, stage: Stage, trial: Trial | None) -> Outcome:
        if isinstance(error, RanksDisagreed):
            return Outcome(Verdict.FAIL, stage, f"{error}.", Cause.MISMATCH, Blame.STACK)
        kind, is_private = self._plan.target.kind, self._plan.has_private_prompts
        return diagnose(error, stage, Verdict.FAIL, kind, trial, is_private)
