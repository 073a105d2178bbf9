"""The `software` check."""

from dataclasses import replace

import pytest

from conformance.catalogue import Feature
from conformance.execution.cell.cell import Cell, no_reference
from conformance.oracle.software import pooled_evidence
from conformance.references.differences import disagreement, named
from conformance.references.opinions import Opinions, OwnAnswerUnavailable
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.results.wording.phrases import counted
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.verdicts import Cause


@pytest.mark.conformance_check(
    "software", order=118, reference="software", judges_device=False, needs=Feature.FRESH_PROCESS
)
def test_software(conformance_cell: Cell) -> None:
    """The target's own Python, on a CPU in fp32, gives the answer of other, trusted code."""
    cell = conformance_cell
    opinions = _opinions(cell)
    own = opinions.own
    if not opinions.trusted:
        message = f"There is no second opinion to compare the software with: {opinions.why_alone}."
        raise Outcome(Verdict.SKIP, Stage.REFERENCE, message, Cause.ONE_OPINION)
    if found := disagreement(cell.service, cell.plan, opinions):
        cell.state.tolerance_used = found.tolerance_used
        raise Outcome(Verdict.FAIL, Stage.COMPARE, str(found.problem), found.cause, found.blame)
    findings = [each for trusted in opinions.trusted for each in own.judged_by(trusted)]
    cell.judge(pooled_evidence(findings), *(replace(each, judged=None) for each in findings))
    unanswered = [gap for each in (own, *opinions.trusted) for gap in each.unanswered]
    for gap in unanswered:
        cell.leaves_gap(gap)
    alone = own.answers.keys() - {key for trusted in opinions.trusted for key in trusted.answers}
    if alone and not unanswered:
        cell.leaves_gap(f"Only the target's own code has answered {counted(len(alone), 'input')}.")
    others = " and of ".join(named(trusted, own, cell.plan) for trusted in opinions.trusted)
    cell.passed(f"The target's Python gives the logits, prompt ids and decoded text of {others}.")


def _opinions(cell: Cell) -> Opinions:
    try:
        cell.load()
    except Outcome as outcome:
        # A device that fails to load the model says nothing of the software, so go on. A cell
        # that is skipped or undecided must not get a pass.
        if outcome.verdict is not Verdict.FAIL:
            raise
    try:
        return cell.references.opinions()
    except OwnAnswerUnavailable as why:
        cell.does_not_apply(str(why))
    except WorkerError as error:
        raise no_reference(error) from None
