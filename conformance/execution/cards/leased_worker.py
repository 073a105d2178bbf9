"""Start, reuse and end this process's worker on a target, and lease cards for it."""

import contextlib
from dataclasses import replace

from conformance.diagnosis.diagnose import diagnose
from conformance.execution.cards.card_clock import CardClock
from conformance.execution.record.events import RunEvents
from conformance.execution.record.shared_state import SharedRunState
from conformance.matrix.cells import CellPlan
from conformance.matrix.schema import Target
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.supervisor import environments
from conformance.supervisor.client import Environment, Worker
from conformance.supervisor.cores import threads_setting
from conformance.supervisor.errors import WorkerError, WorkerRefused
from conformance.supervisor.leases import Lease, Pool, lease
from conformance.supervisor.live import LiveWorker
from conformance.supervisor.warm_start import WorkerStarter
from conformance.worker.protocol.cards import Canary
from conformance.worker.protocol.hosts import UseThreads
from conformance.worker.protocol.loading import Unload
from conformance.worker.protocol.verdicts import Blame, Cause

_CANARY_SECONDS = 180.0  # it has to import the stack
# These fail on every card. Marking cards sick for them would hide the cause as `device-lost`.
_ALIKE_ON_EVERY_CARD = (
    Cause.CONNECTION_LOST,
    Cause.MISSING_LIBRARY,
    Cause.UNSUPPORTED_DTYPE,
    Cause.UNSUPPORTED_OP,
    Cause.VERSION_MISMATCH,
)


class LeasedWorker:
    """The one owner of a target's worker, and of the cards that are leased for it."""

    def __init__(self, shared: SharedRunState, events: RunEvents) -> None:
        self.pools: dict[str, Pool] = {}  # by target; a CPU and a Slurm job have none
        self.worker: Worker | None = None  # the last one; when it has stopped, its log remains
        self.is_suspect = False  # an exception may have left its device's context unusable
        self.clock = CardClock(events)
        self._starter = WorkerStarter()
        self._last_card: str | None = None  # the card that this cell gave back
        self._shared = shared
        self._events = events
        self.step = events.step
        self._lease: Lease | None = None
        self._cards_tested = False  # whether the cards were tested since the last `start`

    def start(self, plan: CellPlan) -> Worker:
        """Start a worker, or reuse the running one. Raises WorkerError or an Outcome."""
        held = self._leased(plan)
        self._cards_tested = False
        variables = held.pool.variables(held.cards) if held else {}
        worker = self._running_in(plan, environments.for_target(plan.target), variables)
        worker.await_start(lambda text: self._events.step(f"{plan.id.target}: {text}"))
        if plan.threads and not threads_setting(plan.target.env):
            worker.ask(UseThreads(plan.threads), plan.timeout)
        self.clock.hold(plan.id.target)
        return worker

    def start_without_cards(self, plan: CellPlan) -> Worker:
        return self._running_in(plan, _one_rank(plan), {})

    def stop(self) -> None:
        """End the worker, and keep its cards."""
        if self.worker and not self.worker.stopped:
            self.worker.stop()

    def close(self) -> None:
        """End the worker, and give its cards back."""
        self._release()
        self.worker = None

    def end(self) -> None:
        self.close()
        self._starter.close()

    @property
    def holds_cards(self) -> bool:
        return bool(self._lease or (self.worker and self.worker.alive and self.worker.is_scheduled))

    def give_back(self, plan: CellPlan) -> None:
        """Free the cards while a reference is computed. A CPU target keeps its worker."""
        if self.holds_cards:
            self._last_card = self.card(plan)
            self._release()
        self.clock.release()

    def reuse_or_close(self, plan: CellPlan, following: CellPlan) -> None:
        """Keep the worker for the following cell, unless this one may have spoilt it."""
        # Remote code stays imported, and may have patched torch for the whole process.
        is_clean = not (self.is_suspect or plan.model.trust_remote_code)
        is_wanted = plan.target.declaration.reuses_worker and plan.id.target == following.id.target
        self.is_suspect, self._last_card = False, None
        with contextlib.suppress(WorkerError):
            if is_clean and is_wanted and self.worker and self.worker.alive:
                self.worker.ask(Unload(), plan.timeout)
                if not self.looks_sick(plan):  # or a sick card would fail the following cell
                    return
                self.takes_out_sick_cards(plan)
        self.close()

    @property
    def is_slurm_job(self) -> bool:
        return bool(self.worker and self.worker.is_scheduled)

    def card(self, plan: CellPlan) -> str | None:
        if self._lease:
            return self._lease.pool.label(self._lease.cards)
        if self.worker and self.worker.is_scheduled:
            cards, node = map(self.worker.slurm.get, ("SLURM_STEP_GPUS", "SLURMD_NODENAME"))
            return f"{node}/{plan.target.kind}:{cards}" if cards else node
        return self._last_card

    def looks_sick(self, plan: CellPlan) -> bool:
        """Run the canary in the running worker, which avoids starting a new one."""
        worker, held = self.worker, self._lease
        if not (worker and worker.alive and held and held.pool.has_canary):
            return False
        return _canary(worker, plan) is not None

    def takes_out_sick_cards(self, plan: CellPlan) -> bool:
        """Test each leased card in a new worker. True if one is sick; the lease then ends."""
        held = self._lease
        if held is None or not held.pool.has_canary or self._cards_tested:
            return False
        self._cards_tested = True
        self.stop()
        found = False
        for card in held.cards:
            with Worker(_one_rank(plan).adding(held.pool.variables([card]))) as worker:
                problem = _canary(worker, plan)
            if problem:
                found = True
                self._shared.put(held.pool.key(card), True)
                self._events.card_is_sick(f"{held.pool.label([card])} of {plan.id.target}", problem)
        if found:
            self.close()
        return found

    def lease_healthy_cards(self, plan: CellPlan) -> None:
        with contextlib.suppress(Outcome, WorkerError):  # the case's retry will report the error
            while self._leased(plan):
                self._cards_tested = False
                if not self.takes_out_sick_cards(plan):
                    return

    def _release(self) -> None:
        self.stop()
        if self._lease:
            self._lease.release()
            self._lease = None
        self.clock.release()

    def _running_in(
        self, plan: CellPlan, environment: Environment, cards: dict[str, str]
    ) -> Worker:
        wanted = environment.adding(cards)
        if not (self.worker and self.worker.alive and self.worker.environment == wanted):
            self.stop()
            if plan.target.declaration.is_live:
                self.worker = LiveWorker(wanted)
            elif _may_fork(plan.target):
                self.worker = self._starter.start(environment, plan.timeout, cards)
            else:
                self.worker = Worker(wanted)
        return self.worker

    def _leased(self, plan: CellPlan) -> Lease | None:
        name, pool = plan.id.target, self.pools.get(plan.id.target)
        if pool and self._lease is None:
            self._lease = lease(
                pool,
                plan.target.cards,
                lambda card: bool(self._shared.get(pool.key(card))),
                lambda: self._events.step(f"{name}: waiting for a card that another worker holds"),
            )
            if self._lease is None:
                message = f"Too few healthy cards are left for {name}: reset those that are sick."
                raise Outcome(Verdict.ERROR, Stage.LOAD, message, Cause.DEVICE_LOST, Blame.DEVICE)
        return self._lease


def _may_fork(target: Target) -> bool:
    """Only stock torch on CPU or CUDA. Other runtimes choose their card when torch is imported."""
    is_stock = target.declaration.reuses_worker and not target.imports
    return is_stock and target.kind in ("cpu", "cuda")


def _one_rank(plan: CellPlan) -> Environment:
    return replace(environments.for_target(plan.target), ranks=1)


def _canary(worker: Worker, plan: CellPlan) -> str | None:
    try:
        return worker.ask(Canary(plan.target.stack_spec), min(plan.timeout, _CANARY_SECONDS))
    except WorkerRefused:  # a refusal says nothing about the card
        return None
    except WorkerError as error:
        cause = diagnose(error, Stage.PROBE, Verdict.ERROR, plan.target.kind).cause
        if cause in _ALIKE_ON_EVERY_CARD or error.raised == "ImportError":
            return None
        return f"a small matrix product failed on this card ({error})"
