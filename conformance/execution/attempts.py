"""Try a check once, and decide a case that was tried more than once."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from conformance.diagnosis.live import for_a_live_model
from conformance.execution.cell.cell import Cell, CheckState
from conformance.oracle.contract.exchanges import unsupported_in
from conformance.oracle.evidence import steps_judged, why_partial, why_undecided
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.results.wording.phrases import counted, some_of
from conformance.worker.protocol.verdicts import Blame, Cause


@dataclass
class TriedCheck:
    """One attempt at a check: its outcome, and the card and the worker that it ran on."""

    outcome: Outcome
    state: CheckState
    card: str | None = None
    after: list[str] = field(default_factory=list)  # the cells that its worker ran before
    had_sick_card: bool = False


def outcome_of(cell: Cell, ask: Callable[[], None]) -> Outcome:
    """Run the check. Every pass is made here, so that each meets the oracle's evidence rule."""
    outcome = _without_remarks(cell, ask)
    if cell.plan.target.declaration.is_live:
        outcome = for_a_live_model(outcome, cell.loaded.live_weights)
    if outcome.verdict is Verdict.SKIP or not cell.state.remarks:
        return outcome
    sentences = [f"{outcome.message.removesuffix('.')}.", *cell.state.remarks]
    return replace(outcome, message=" ".join(sentences))


def _without_remarks(cell: Cell, ask: Callable[[], None]) -> Outcome:
    try:
        ask()
    except Outcome as outcome:
        return outcome
    except Exception as error:
        said = "" if cell.plan.has_private_prompts else f": {error}"
        message = f"llm-conformance itself raised {type(error).__name__}{said}; please report it."
        log = traceback.format_exc()
        return Outcome(Verdict.ERROR, Stage.COMPARE, message, Cause.UNKNOWN, Blame.SUITE, log)
    state = cell.state
    if refused := unsupported_in(state.findings):
        sentence = f"Not supported: {some_of([each.what for each in refused])}."
        if not any(finding.judged for finding in state.findings):
            message = f"{sentence} {refused[0].reason}"
            return Outcome(Verdict.SKIP, state.stage, message, Cause.NOT_SUPPORTED)
        if cell.plan.target.declaration.is_server:
            cell.leaves_gap(sentence)
        else:  # a library need not offer what a server does
            state.remarks.append(sentence)
    if why := why_undecided(state.findings):
        state.tolerance_used = None
        return Outcome(Verdict.ERROR, state.stage, why, Cause.NO_EVIDENCE, Blame.UNKNOWN)
    if gap := why_partial(state.findings):
        cell.leaves_gap(gap)
    summary = state.summary
    if steps := steps_judged(state.findings):
        summary = f"{summary.removesuffix('.')} ({counted(steps, 'step')} judged)."
    return Outcome(Verdict.PASS, state.stage, summary)


def decide(tries: list[TriedCheck]) -> tuple[TriedCheck, str | None]:
    """The attempt that decides the case, and a note on the others."""
    last = tries[-1]
    if len(tries) == 1:
        return last, None
    first = tries[-2]
    failure = first.outcome
    if first.had_sick_card:
        why = f"{first.card} was found sick after the first try"
        return last, f"The case was run again, because {why}. That try said: {failure.message}"
    if last.outcome.verdict is Verdict.FAIL:
        return last, None
    if last.outcome.verdict is not Verdict.PASS:
        note = "A second try in a new worker decided nothing, so the first try's failure stands."
        return first, f"{note} The second try said: {last.outcome.message}"
    earlier = some_of(first.after[::-1])
    if (failure.stage, failure.cause) == (Stage.LOAD, Cause.DEVICE_LOST):
        why = f"the device was lost after {earlier}"
        return last, f"The case was run again, because {why}. The first try said: {failure.message}"
    message = (
        f"The case failed ({failure.cause}) in a worker that had run {earlier}, and passed in a "
        f"new worker. The failure was: {failure.message}"
    )
    outcome = replace(failure, message=message, cause=Cause.INTERMITTENT, advice=None)
    return replace(first, outcome=outcome), None
