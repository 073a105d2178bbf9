"""The `quality` check."""

from dataclasses import replace

import pytest

from conformance import shipped
from conformance.catalogue import Cost
from conformance.execution.cell.cell import Cell
from conformance.oracle.quality import Loss, Scored, measure_loss
from conformance.references.service import Reference
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.results.wording.loss import loss_in_sentences, nats
from conformance.worker.protocol.quality import Passages, ScorePassage, TruePassages
from conformance.worker.protocol.verdicts import Blame, Cause, Evidence

POSITIONS = 1024
PASSAGE = 258  # tokens, of which the last 128 are scored: llama-perplexity's chunk of this size


def _request(lengths: list[int]) -> TruePassages:
    return TruePassages(shipped.fixture("quality")["text"], PASSAGE, POSITIONS)


@pytest.mark.conformance_check(
    "quality",
    order=113,
    reference="quality",
    request=_request,
    cost=lambda lengths: Cost(tokens=4 * POSITIONS, passes=16),  # with the float parent's
    quantised_only=True,
)
def test_quality(conformance_cell: Cell) -> None:
    """The device adds no more to the quantised weights' loss than rounding explains."""
    cell, state = conformance_cell, conformance_cell.state
    reference = _reference(cell)
    parents = reference.reply_as(Passages).parents
    scored = [
        Scored(path, cell.ask(ScorePassage(path.request())), parents[at] if parents else None)
        for at, path in enumerate(reference.paths)
    ]
    loss = measure_loss(scored)
    state.kl, state.top1_agreement, state.quality = loss.kl, loss.top1_agreement, loss.quality
    _state_gaps(cell, scored)
    cell.judge(*loss.findings, evidence=Evidence.LOGITS)
    said = loss_in_sentences(loss.kl, loss.top1_agreement, loss.quality)
    if (most := cell.plan.model.max_kl) is not None:
        _hold_to(most, cell, loss, said)
    cell.passed(" ".join([*said, *_not_measured(cell, loss), _on_the_device(loss)]))


def _reference(cell: Cell) -> Reference:
    """A store that an earlier release filled serves every other check, so this one steps aside."""
    try:
        return cell.reference("quality")
    except Outcome as outcome:
        if outcome.cause == Cause.NO_REFERENCE and cell.plan.model.max_kl is None:
            raise replace(outcome, verdict=Verdict.SKIP, blame=None) from None
        if outcome.verdict is Verdict.SKIP and cell.plan.model.max_kl is not None:
            raise _cannot_hold(f"No KL was measured: {outcome.reason}.") from None
        raise


def _state_gaps(cell: Cell, scored: list[Scored]) -> None:
    for gap in (gap for each in scored for gap in each.device.gaps):
        cell.leaves_gap(gap)
    if not cell.is_text_only:
        cell.leaves_gap(
            "The model is not a plain text decoder. It was made to continue a text, so its loss "
            "on its own task was not measured."
        )


def _not_measured(cell: Cell, loss: Loss) -> list[str]:
    if cell.references.is_its_own_truth:
        return ["The loss was not measured: name the float parent in `reference.source`."]
    said = [] if loss.kl is not None else ["No KL was measured: the engine shows no scores."]
    if why := cell.references.why_coarse:
        said.append(f"The weights' loss cannot be told from the device's: {why}.")
    return said


def _on_the_device(loss: Loss) -> str:
    quality = loss.quality
    if quality and quality.added_kl is not None and quality.added_kl_limit is not None:
        added, limit = nats(quality.added_kl), nats(quality.added_kl_limit)
        return f"The device adds a KL of {added}, where rounding allows {limit}."
    return "The device is as near the reference as rounding allows."


def _hold_to(most: float, cell: Cell, loss: Loss, said: list[str]) -> None:
    if loss.kl is None:
        cell.state.tolerance_used = None
        raise _cannot_hold(_not_measured(cell, loss)[0])
    cell.state.tolerance_used = max(cell.state.tolerance_used or 0.0, loss.kl / most)
    if loss.kl > most:
        message = " ".join([f"The model loses more than its `max_kl` of {most:g} allows.", *said])
        blame = Blame.UNKNOWN if cell.references.why_coarse else _whose_loss(cell, loss, most)
        raise Outcome(Verdict.FAIL, Stage.COMPARE, message, Cause.QUALITY_LOSS, blame)
    if loss.quality and loss.quality.is_lower_bound:
        cell.leaves_gap("Only a lower bound of the KL was held to `max_kl`.")


def _whose_loss(cell: Cell, loss: Loss, most: float) -> Blame:
    came_quantised = cell.id.dtype == "native" or cell.plan.model.artifact or cell.is_engine
    is_the_weights = loss.quality and (loss.quality.file_kl or 0) > most
    return Blame.MODEL if came_quantised and is_the_weights else Blame.STACK


def _cannot_hold(why: str) -> Outcome:
    message = f"The model sets `max_kl`, which cannot be checked. {why}"
    advice = "Remove `max_kl`, or give this target a model of its own that does not set it."
    return Outcome(
        Verdict.ERROR, Stage.COMPARE, message, Cause.NO_EVIDENCE, Blame.UNKNOWN, advice=advice
    )
