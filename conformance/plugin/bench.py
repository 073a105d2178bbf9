"""Runs cases one after another: probes targets, seats cells, and confirms failures."""

import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from conformance.diagnosis.diagnose import diagnose
from conformance.matrix.cells import CellPlan
from conformance.plugin.cell import Cell, Notes
from conformance.plugin.rows import row
from conformance.plugin.seat import Seat, stack_request
from conformance.references.library import Library
from conformance.results.case import Case, Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.results.secrets import Scrubber
from conformance.supervisor import environments
from conformance.supervisor.slot import Slot
from conformance.supervisor.trouble import Trouble


class Bench:
    def __init__(
        self,
        library: Library,
        scrubber: Scrubber,
        required: set[str],
        on_probe: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self._library = library
        self._scrubber = scrubber
        self._required = required
        self._on_probe = on_probe
        self._slot = Slot()
        self._obstacles: dict[str, Outcome | None] = {}
        self._cell: Cell | None = None
        self._worker_is_suspect = False

    def cell(self, plan: CellPlan, reference_kinds: list[str]) -> Cell:
        previous = self._cell
        if previous is not None and previous.plan is plan:
            return previous
        if previous is not None:
            self._leave(previous, plan)
        self._cell = Cell(plan, reference_kinds, self._library, Seat(plan, self._slot))
        return self._cell

    def obstacle(self, plan: CellPlan, check: str) -> Outcome | None:
        """Why this case cannot run, if it cannot."""
        if reason := plan.why_excluded(check):
            return Outcome(Verdict.SKIP, Stage.PROBE, f"Excluded by the matrix: {reason}")
        if plan.id.target not in self._obstacles:
            self._obstacles[plan.id.target] = self._probe(plan)
        return self._obstacles[plan.id.target]

    def run(self, cell: Cell, check: str, ask: Callable[[], None]) -> Case:
        started, note = time.monotonic(), None
        cell.notes, earlier_requests = Notes(), len(cell.seat.requests)
        outcome = self.obstacle(cell.plan, check) or _attempt(cell, ask)
        if outcome.verdict is Verdict.FAIL and cell.seat.second_hand:
            first = outcome
            cell.start_afresh(earlier_requests)
            outcome = _attempt(cell, ask)
            if outcome.verdict is not Verdict.FAIL:
                note = f"Failed only in a worker that had held other models: {first.message}"
        # An exception can leave a device's context unusable; a wrong number does not.
        self._worker_is_suspect |= (
            outcome.stage is not Stage.COMPARE and outcome.verdict is Verdict.FAIL
        )
        return row(cell, check, outcome, note, time.monotonic() - started, self._scrubber)

    def close(self) -> None:
        self._slot.close()
        self._library.close()

    def _leave(self, cell: Cell, following: CellPlan) -> None:
        plan = cell.plan
        # Remote code stays imported, and may have patched torch for the whole process.
        spoilt = self._worker_is_suspect or plan.model.trust_remote_code
        spoilt |= not plan.target.facts.reuses_worker
        if spoilt or plan.id.target != following.id.target:
            self._slot.close()
        elif self._slot.worker is not None:
            try:
                self._slot.worker.ask("unload", plan.timeout)
            except Trouble:
                self._slot.close()
        self._worker_is_suspect = False

    def _probe(self, plan: CellPlan) -> Outcome | None:
        name, target = plan.id.target, plan.target
        try:
            worker = self._slot.get(environments.for_target(target))
            facts = worker.ask("probe", plan.timeout, stack=stack_request(target))
        except Trouble as trouble:
            return diagnose(trouble, Stage.PROBE, Verdict.ERROR)
        finally:
            self._slot.close()
        self._on_probe(name, facts)
        if "absent" not in facts:
            return None
        absent = Outcome(Verdict.SKIP, Stage.PROBE, f"Absent: {facts['absent']}.")
        if name not in self._required:
            return absent
        message = f"The target is required, but {facts['absent']}."
        return replace(
            absent, verdict=Verdict.ERROR, message=message, cause="absent", blame="environment"
        )


def _attempt(cell: Cell, ask: Callable[[], None]) -> Outcome:
    try:
        ask()
        if not cell.notes.judged:
            raise AssertionError("the check judged nothing")
    except Outcome as outcome:
        return outcome
    except Exception as error:
        message = (
            f"llm-conformance itself raised {type(error).__name__}: {error}; please report it."
        )
        log = traceback.format_exc()
        return Outcome(Verdict.ERROR, Stage.COMPARE, message, "unknown", "suite", log)
    return Outcome(Verdict.PASS, cell.notes.stage, cell.notes.summary)
