"""A cell's model in a target's worker."""

import contextlib
from typing import Any

from conformance.diagnosis.diagnose import diagnose
from conformance.matrix.cells import CellPlan
from conformance.matrix.schema import Target
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.supervisor import environments
from conformance.supervisor.process import Worker
from conformance.supervisor.slot import Slot
from conformance.supervisor.trouble import Died, Trouble


def stack_request(target: Target) -> dict[str, Any]:
    return {"name": target.stack, "device": target.device, "options": target.options}


class Seat:
    """Loads the model on first use, and again after a crash. After a hang it gives up."""

    def __init__(self, plan: CellPlan, slot: Slot) -> None:
        self._plan = plan
        self._slot = slot
        self._worker: Worker | None = None
        self._report: dict[str, Any] = {}
        self._ended: Outcome | None = None
        self._replay: list[tuple[str, dict[str, Any]]] = []
        self.requests: list[tuple[str, dict[str, Any]]] = []
        self.second_hand = False  # the worker has held another cell's model

    def load(self, files: dict[str, Any]) -> dict[str, Any]:
        if self._ended:
            raise self._ended
        if self._worker is None:
            self._load(files)
        return self._report

    def _load(self, files: dict[str, Any]) -> None:
        before = self._slot.worker
        worker = self._slot.get(environments.for_target(self._plan.target))
        self.second_hand = worker is before
        worker.forget_log()
        stack, dtype = stack_request(self._plan.target), self._plan.id.dtype
        try:
            self._report = worker.ask(
                "load", self._plan.timeout, files=files, dtype=dtype, stack=stack
            )
        except Trouble as trouble:
            self._ended = diagnose(trouble, Stage.LOAD, Verdict.FAIL)
            raise self._ended from None
        self._worker = worker
        while self._replay:
            operation, arguments = self._replay.pop(0)
            with contextlib.suppress(Trouble):  # the request that follows meets it too
                worker.ask(operation, self._plan.timeout, **arguments)

    def ask(self, operation: str, stage: Stage, arguments: dict[str, Any]) -> Any:
        assert self._worker is not None
        self.requests.append((operation, arguments))
        try:
            return self._worker.ask(operation, self._plan.timeout, **arguments)
        except Trouble as trouble:
            outcome = diagnose(trouble, stage, Verdict.FAIL)
            if isinstance(trouble, Died):
                self._worker = None
                if trouble.cause != "crash":
                    message = f"Not tried, after an earlier check of this cell: {outcome.message}"
                    self._ended = Outcome(**{**vars(outcome), "message": message})
            raise outcome from None

    def resident_bytes(self) -> int:
        assert self._worker is not None
        return self._worker.resident_bytes()

    def log(self) -> str:
        return self._worker.log() if self._worker else ""

    def start_afresh(self, requests: int) -> None:
        """Move to a new worker, which first repeats that many of the cell's requests.

        A fault that comes on the fifth call would otherwise vanish with the first four.
        """
        self._slot.close()
        del self.requests[requests:]
        self._replay = list(self.requests)
        self._worker = self._ended = None
        self.second_hand = False
