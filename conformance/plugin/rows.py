"""From the outcome of a check to its row of results."""

from conformance.diagnosis.rules import advice_for
from conformance.plugin.cell import Cell
from conformance.plugin.detail import scrubbed
from conformance.plugin.known import held_to_known
from conformance.plugin.privacy import fit_to_keep
from conformance.results.case import Case
from conformance.results.excerpts import excerpt
from conformance.results.folder import now
from conformance.results.outcome import Outcome
from conformance.results.secrets import Scrubber
from conformance.results.text import one_line


def row(
    cell: Cell, check: str, outcome: Outcome, note: str | None, seconds: float, scrubber: Scrubber
) -> Case:
    def line(text: str | None) -> str | None:
        # Scrubbed before it is cut, or half a secret could stay.
        return one_line(scrubber.text(text)) if text else None

    notes, log = cell.notes, outcome.log and fit_to_keep(outcome.log, cell.plan)
    case = Case(
        **cell.plan.id._asdict(),
        check=check,
        verdict=outcome.verdict,
        stage=outcome.stage,
        cause=outcome.cause,
        blame=outcome.blame,
        message=line(outcome.message) or "",
        advice=line(outcome.advice or advice_for(outcome.cause)),
        location=line(outcome.location),
        log=excerpt(scrubber.text(log)) if log else None,
        note=line(note),
        tolerance_used=notes.tolerance_used,
        evidence=notes.evidence,
        scheme=str(cell.truths.scheme) if cell.truths.scheme else None,
        model_digest=cell.model_digest,
        reference_digest=notes.reference_digest,
        seconds=round(seconds, 3),
        detail=notes.detail and scrubbed(notes.detail, scrubber),
    )
    return held_to_known(case, cell.plan.known, now().date(), scrubber)
