"""Run cases one after another: probe their targets, and give some failures a second try."""

import time
from collections.abc import Callable
from functools import partial

from conformance.catalogue import judges_device
from conformance.execution.attempts import TriedCheck, outcome_of
from conformance.execution.cards.leased_worker import LeasedWorker
from conformance.execution.cards.probing import TargetState, probe
from conformance.execution.cell import fp32
from conformance.execution.cell.cell import Cell, CheckState
from conformance.execution.cell.feature_proof import WatchedCell, held_to_proof, lacking_feature
from conformance.execution.cell.loaded_cell import LoadedCell
from conformance.execution.record.events import RunEvents
from conformance.execution.record.privacy import without_private_text
from conformance.execution.record.shared_state import SharedRunState
from conformance.execution.rows import row
from conformance.matrix.cells import CellPlan
from conformance.references.service import ReferenceService
from conformance.results.case import Case, Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.results.secrets.scrubber import Scrubber
from conformance.results.wording.text import printable
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.records import from_plain, to_plain
from conformance.worker.protocol.verdicts import Cause


class CaseRunner:
    """Runs each case to a row of results, retrying where the card or the worker may be at fault."""

    def __init__(
        self,
        service: ReferenceService,
        scrubber: Scrubber,
        required: set[str],
        shared: SharedRunState,
        events: RunEvents,
        is_watched: bool = False,
    ) -> None:
        """A run `is_watched` if a person waits for its first verdicts."""
        self._is_watched = is_watched
        self._service = service
        self._scrubber = scrubber
        self._required = required
        self._shared = shared
        self._events = events
        self._leased = LeasedWorker(shared, events)
        self._obstacles: dict[str, Outcome | None] = {}
        self._cell: Cell | None = None
        self._has_changed_cards = False  # during the current cell

    def cell(self, plan: CellPlan, reference_kinds: list[str]) -> Cell:
        previous = self._cell
        if previous is not None and previous.plan is plan:
            return previous
        if previous is not None:
            self._leased.reuse_or_close(previous.plan, plan)
        kind = WatchedCell if plan.target.feature_name else LoadedCell
        loaded = kind(plan, self._leased, partial(self._trial, plan))
        self._cell = Cell(plan, reference_kinds, self._service, loaded)
        self._cell.references.schedule.is_watched = self._is_watched
        self._has_changed_cards = False
        return self._cell

    def obstacle(self, plan: CellPlan, check: str) -> Outcome | None:
        """Why this case cannot run, if it cannot."""
        if reason := plan.why_excluded(check):
            # What a stack cannot do is one of the rules. Any further rule is the matrix's own.
            rules = sum(rule.matches("check", check) for rule in plan.exclusions)
            if rules == 1 and check in plan.target.declaration.inapplicable:
                return Outcome.does_not_apply(Stage.PROBE, reason)
            return Outcome(Verdict.SKIP, Stage.PROBE, f"Excluded by the matrix: {reason}")
        if lacking := lacking_feature(plan):
            return lacking
        if (name := plan.id.target) not in self._obstacles:
            found = self._shared.once(
                f"target {name}",
                lambda: to_plain(probe(plan, self._leased, self._events, self._scrubber)),
            )
            state: TargetState = from_plain(TargetState, found)
            if state.pool:
                self._leased.pools[name] = state.pool
            self._obstacles[name] = state.obstacle(name in self._required)
        return self._obstacles[name]

    def is_absent(self, target: str) -> bool:
        obstacle = self._obstacles.get(target)
        return obstacle is not None and obstacle.verdict is Verdict.SKIP

    def run(self, cell: Cell, check: str, ask: Callable[[], None]) -> Case:
        """The way of a case: probe the target, try the check, perhaps try again, write the row."""
        started, plan = time.monotonic(), cell.plan
        cell.state, earlier_requests = CheckState(), len(cell.loaded.requests)
        if obstacle := self.obstacle(plan, check):
            untried = [TriedCheck(obstacle, cell.state)]
            return row(cell, check, untried, time.monotonic() - started, self._scrubber)
        tries = [self._try(cell, ask)]

        # The card may be at fault: try again on a healthy one.
        while self._moved_off_sick_card(cell, tries[-1].outcome):
            tries[-1].had_sick_card = True
            cell.start_afresh(earlier_requests)
            tries.append(self._try(cell, ask))

        # The limits may be too narrow for this model in fp32: judge again with a control.
        if fp32.takes_control(cell, tries[-1].outcome):
            cell.state = CheckState()
            tries[-1] = self._try(cell, ask)

        # An earlier cell may have spoilt the worker: try again in a new one.
        outcome = tries[-1].outcome
        has_failed = outcome.verdict is Verdict.FAIL and outcome.cause != Cause.CONNECTION_LOST
        if has_failed and cell.loaded.earlier_cells and judges_device(check):
            cell.start_afresh(earlier_requests)
            tries.append(self._try(cell, ask))

        if (outcome := tries[-1].outcome).verdict is Verdict.FAIL:
            # An exception can leave a device's context unusable; a wrong number does not.
            self._leased.is_suspect |= outcome.stage is not Stage.COMPARE
            self._keep_rank_logs(plan, check)
            tries[-1].outcome = fp32.with_cause(cell, outcome)
        self._leased.clock.report()
        self._record_server(cell)
        return row(cell, check, tries, time.monotonic() - started, self._scrubber)

    def close(self) -> None:
        self._leased.end()
        self._service.close()

    def _try(self, cell: Cell, ask: Callable[[], None]) -> TriedCheck:
        def with_references() -> None:
            cell.references.before_loading  # noqa: B018 - so that no card is held meanwhile
            ask()

        cell.references.served.clear()
        outcome = held_to_proof(cell.loaded, partial(outcome_of, cell, with_references))
        card, after = self._leased.card(cell.plan), cell.loaded.earlier_cells
        return TriedCheck(outcome, cell.state, card, after)

    def _trial(self, plan: CellPlan) -> WorkerError | None:
        """Run the model on the CPU, to learn whether it raises there too.

        The cell keeps its card, which is tested next. A Slurm job is ended, though, since the
        reference's job could wait behind it for ever.
        """
        if self._leased.is_slurm_job and plan.reference.launcher:
            self._leased.give_back(plan)
        return self._service.trial(plan)

    def _moved_off_sick_card(self, cell: Cell, outcome: Outcome) -> bool:
        """Whether the card proved sick, in which case a healthy one is leased for a retry."""
        plan, leased = cell.plan, self._leased
        if outcome.verdict is not Verdict.FAIL:
            return False
        is_grave = outcome.cause in (Cause.CRASH, Cause.HANG, Cause.DEVICE_LOST)
        if not (is_grave or leased.looks_sick(plan)):
            return False
        if not leased.takes_out_sick_cards(plan):
            return False
        if self._has_changed_cards:  # a second card failed, so the cell is the cause
            cell.loaded.give_up(outcome)
            cell.loaded.earlier_cells = []
            return False
        self._has_changed_cards = True
        leased.lease_healthy_cards(plan)
        return True

    def _record_server(self, cell: Cell) -> None:
        if facts := cell.loaded.server:
            self._events.server_described(cell.id.target, cell.id.model, facts)
        if lines := cell.loaded.server_log.read():
            self._events.server_log(str(cell.id), self._scrubber.text(printable(lines)))

    def _keep_rank_logs(self, plan: CellPlan, check: str) -> None:
        has_ranks = plan.target.cards > 1 and not plan.target.declaration.starts_server
        if has_ranks and (worker := self._leased.worker):
            logs = [
                printable(self._scrubber.text(without_private_text(log, plan)))
                for log in worker.rank_logs()
            ]
            self._events.rank_logs(f"{plan.id}-{check}", logs)
