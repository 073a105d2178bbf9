"""Find out whether a target is there, what it is, and which cards it has."""

from dataclasses import dataclass, replace

from conformance.diagnosis.diagnose import diagnose
from conformance.execution.cards.leased_worker import LeasedWorker
from conformance.execution.record.events import RunEvents
from conformance.matrix.cells import CellPlan
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.results.secrets.scrubber import Scrubber
from conformance.supervisor.errors import WorkerDied, WorkerError
from conformance.supervisor.leases import Pool
from conformance.worker.protocol.cards import CountCards
from conformance.worker.protocol.software import Probe, ProbeReport
from conformance.worker.protocol.verdicts import Blame, Cause


@dataclass(frozen=True)
class TargetState:
    """The result of probing a target. One pytest process finds it, and the others reuse it."""

    absent: str | None = None
    pool: Pool | None = None
    error: Outcome | None = None

    def obstacle(self, is_required: bool) -> Outcome | None:
        if not self.absent:
            return self.error
        if not is_required:
            return Outcome(Verdict.SKIP, Stage.PROBE, f"Absent: {self.absent}.")
        message = f"The target is required, but {self.absent}."
        return Outcome(Verdict.ERROR, Stage.PROBE, message, Cause.ABSENT, Blame.ENVIRONMENT)


def probe(
    plan: CellPlan, leased: LeasedWorker, events: RunEvents, scrubber: Scrubber
) -> TargetState:
    try:
        report = _report_despite_one_crash(plan, leased, events)
    except (WorkerError, Outcome) as error:
        leased.close()
        if isinstance(error, WorkerError):
            error = diagnose(error, Stage.PROBE, Verdict.ERROR)
        # Scrubbed already, since the processes share it through a file.
        message, log, location = (
            text and scrubber.text(text) for text in (error.message, error.log, error.location)
        )
        clean = replace(error, message=message or "", log=log, location=location)
        return TargetState(error=replace(clean, verdict=Verdict.ERROR, stage=Stage.PROBE))
    # A vendor's probe may leave state behind. Stock torch's worker is kept, which saves a start.
    if report.absent or not plan.target.declaration.reuses_worker:
        leased.close()
    events.probed(plan.id.target, report)
    return TargetState(report.absent, leased.pools.get(plan.id.target))


def _report_despite_one_crash(
    plan: CellPlan, leased: LeasedWorker, events: RunEvents
) -> ProbeReport:
    """Retry once, or a single out-of-memory kill would cost every case of the target."""
    try:
        return _report(plan, leased, events)
    except WorkerDied as death:
        if death.cause is not Cause.CRASH:
            raise
    leased.close()
    return _report(plan, leased, events)


def _report(plan: CellPlan, leased: LeasedWorker, events: RunEvents) -> ProbeReport:
    target, request = plan.target, Probe(plan.target.stack_spec)
    if target.kind != "cpu" and target.declaration.runs_the_model:
        # Describing a card may acquire it, so the cards are first counted, and one is leased.
        worker = leased.start_without_cards(plan)
        cards = worker.ask(CountCards(request.stack, target.cards), plan.timeout, events.step)
        if cards is None:
            return worker.ask(request, plan.timeout)
        if (count := len(cards.ids)) < target.cards:
            lack = f"it needs {target.cards} {target.kind} cards and has {count}"
            return ProbeReport(absent=lack if count else f"there is no {target.device}")
        if not worker.is_scheduled:
            leased.pools[plan.id.target] = Pool(
                worker.host,
                target.kind,
                cards.ids,
                cards.mask,
                cards.has_canary,
                target.workers_per_card,
            )
    while True:
        try:
            return leased.start(plan).ask(request, plan.timeout)
        except WorkerError:
            if not leased.takes_out_sick_cards(plan):
                raise
