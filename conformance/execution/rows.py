"""From the outcome of a check to its row of results."""

from conformance.diagnosis.rules import advice_for
from conformance.execution.attempts import TriedCheck, decide
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.contract.curl import request_to_repeat
from conformance.execution.record.known import held_to_known
from conformance.execution.record.privacy import without_private_text
from conformance.oracle.contract.exchanges import unsupported_in
from conformance.oracle.evidence import steps_judged
from conformance.results.case import Attempt, Case, Stage, Verdict
from conformance.results.folder import now
from conformance.results.secrets.records import publishable
from conformance.results.secrets.scrubber import Scrubber
from conformance.results.visible_faults import largest

_MOST_EARLIER_CELLS = 20


def row(
    cell: Cell, check: str, tries: list[TriedCheck], seconds: float, scrubber: Scrubber
) -> Case:
    attempts = [
        Attempt(
            verdict=each.outcome.verdict,
            cause=each.outcome.cause,
            message=each.outcome.message,
            tolerance_used=each.state.tolerance_used,
            card=each.card,
            after=each.after[-_MOST_EARLIER_CELLS:],
        )
        for each in tries
    ]
    decisive, note = decide(tries)
    outcome, state = decisive.outcome, decisive.state
    log = outcome.log and without_private_text(outcome.log, cell.plan)
    visible = (fault for finding in state.findings for fault in finding.visible_faults)
    was_not_tried = (outcome.verdict, outcome.stage) == (Verdict.SKIP, Stage.PROBE)
    case = Case(
        **cell.plan.id._asdict(),
        check=check,
        verdict=outcome.verdict,
        stage=outcome.stage,
        cause=outcome.cause,
        blame=outcome.blame,
        message=outcome.message,
        advice=outcome.advice or advice_for(outcome.cause, cell.is_engine),
        location=outcome.location,
        log=log or None,
        note=note,
        tolerance_used=state.tolerance_used,
        evidence=state.evidence,
        steps_judged=steps_judged(state.findings),
        gaps=state.gaps,
        visible_faults=largest(visible) if outcome.verdict is Verdict.PASS else (),
        excluded=was_not_tried and not outcome.reason and bool(cell.plan.why_excluded(check)),
        card=decisive.card,
        attempts=attempts if len(attempts) > 1 else [],
        scheme=str(cell.references.scheme) if cell.references.scheme else None,
        compilations=state.compilations,
        feature=cell.plan.target.feature_name,
        proof=outcome.proof,
        speed=state.timing,
        model_digest=cell.model_digest,
        reference_digest=state.reference_digest,
        seconds=round(seconds, 3),
        detail=state.detail,
        reproduction=request_to_repeat(cell, state.findings, scrubber),
        unsupported=unsupported_in(state.findings),
        kl=state.kl,
        top1_agreement=state.top1_agreement,
        quality=state.quality,
        operators=state.operators,
        layers=state.layers,
    )
    return publishable(held_to_known(case, cell.plan.known, now().date()), scrubber)
