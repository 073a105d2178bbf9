"""Judge forced decoding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from conformance.oracle.choices import Choices, judge_choices
from conformance.oracle.partial import narrowed
from conformance.oracle.tolerance import (
    FLIP_TAIL_FACTOR,
    FLIPPING_SHARE_OF_STEPS,
    Tolerance,
    after_unseen_flips,
    first_non_finite,
    spread,
    step_errors,
    tail_errors,
    tolerance,
    unfit_dtype,
)
from conformance.oracle.trace import Expected, Finding, Judged, worst
from conformance.results.visible_faults import FaultKind, VisibleFault
from conformance.worker.protocol.decoding import Observed, Trace
from conformance.worker.protocol.records import Floats
from conformance.worker.protocol.verdicts import Blame, Cause, Evidence

# Over fewer steps the median is noisier than its limit allows for; the worst-step guard remains.
_STEPS_FOR_A_MEDIAN = 16
_OUTSIDER_ERRORS = 10  # noise cannot close a gap of this many times a step's error


def judge_forced(expected: Expected, observed: Observed, *, steps: int | None = None) -> Finding:
    """Judge the first `steps` steps of a path (default: all) against the reference."""
    if observed.evidence != Evidence.LOGITS or observed.complaint:
        return judge_choices(expected, observed, steps)
    tokens, whole = expected.tokens[:steps], expected
    if unusable := unusable_scores(expected, observed, steps):
        return unusable
    if observed.is_partial:
        expected, observed = narrowed(expected, observed)
    trace, truth = observed.trace, expected.trace.first(len(tokens))
    finding, allowed = within_tolerance(
        expected, observed.is_routing_held, partial(_compare, expected.name, observed, truth)
    )
    unjudged = {*observed.unseen, *np.flatnonzero(allowed.unstable[: len(tokens)])}
    why = "at the others, the engine shows too few scores, or rounding alone changes them too much"
    judged = Judged(expected.name, len(tokens) - len(unjudged), len(tokens), why_not_all=why)
    if not finding.problem:
        outsider = _outsider(whole, trace, step_errors(trace, truth))
        finding = outsider or _wrong_departure(whole, observed) or finding
    if not finding.problem and expected.is_coarse:
        finding = worst([finding, best := _best_tokens(whole, trace)])
        if best.judged and best.judged.count < judged.count and len(tokens) >= _STEPS_FOR_A_MEDIAN:
            judged = best.judged
    if finding.problem and not expected.cache_agrees:
        also = "Stock transformers' cached decoding in fp32 on the CPU is wrong too."
        finding = replace(finding, problem=f"{finding.problem} {also}", blame=Blame.TRANSFORMERS)
    visible = () if finding.problem else _visible_error(expected, observed, truth)
    finding = replace(finding, judged=judged, visible_faults=visible)
    return _with_detail(finding, expected, trace, truth, allowed)


def _visible_error(
    expected: Expected, observed: Observed, truth: Trace
) -> tuple[VisibleFault, ...]:
    """The error at every step that fails the widest limits, even if it undoes the device's own."""
    is_held = observed.is_routing_held
    allowed = (None if is_held else after_unseen_flips(expected)) or tolerance(expected, is_held)
    errors = step_errors(observed.trace, truth)
    if not len(own := np.delete(errors, observed.unseen)):
        return ()
    size = np.delete(_step_limits(errors, allowed) + errors, observed.unseen).min()
    if allowed.may_flip.any():  # the fault decides which steps are excused
        size = max(size, allowed.flip + own.max())
    if len(own) >= _STEPS_FOR_A_MEDIAN:
        size = min(size, allowed.median + np.quantile(own, 0.5, method="higher"))
    fault = VisibleFault(
        kind=FaultKind.LOGIT_ERROR,
        size=size,
        spread=spread(truth),
        is_floor=expected.control is None,
    )
    return (fault,)


def unusable_scores(expected: Expected, observed: Observed, steps: int | None) -> Finding | None:
    """Why the scores of the first `steps` steps cannot be compared with the reference's."""
    tokens = expected.tokens[:steps]
    if unfit := unfit_dtype(expected):
        return unfit
    if broken := _broken_protocol(expected, observed, tokens):
        return Finding(f"On {expected.name}, {broken}.")
    if observed.is_partial:
        expected, observed = narrowed(expected, observed)
    trace, truth = observed.trace, expected.trace.first(len(tokens))
    if (step := first_non_finite(trace, truth)) is None:
        return None
    problem = f"On {expected.name}, the scores at step {step + 1} contain NaN or infinity."
    finding = Finding(problem, cause=Cause.NON_FINITE)
    return _with_detail(finding, expected, trace, truth, tolerance(expected))


def judge_drift(expected: Expected, first: Observed, later: Observed) -> Finding:
    """Two answers to one request may differ by rounding, as kernels need not be deterministic."""
    if later.evidence != Evidence.LOGITS:
        return Finding()  # each token was already compared with the reference's
    if later.is_partial:
        (_, first), (expected, later) = narrowed(expected, first), narrowed(expected, later)
    name = f"{expected.name}, compared with its own first answer"
    is_held = first.is_routing_held and later.is_routing_held
    return within_tolerance(expected, is_held, partial(_compare, name, later, first.trace))[0]


def within_tolerance(
    expected: Expected, is_routing_held: bool, judge: Callable[[Tolerance], Finding]
) -> tuple[Finding, Tolerance]:
    """Judge with the usual limits, and then with wider ones if an expert may have flipped unseen.

    A pass that needs the wider limits has coarse evidence, since the flip may have been a fault.
    """
    allowed = tolerance(expected, is_routing_held)
    finding = judge(allowed)
    if not finding.problem and allowed.may_flip.any():
        is_excused = judge(replace(allowed, may_flip=np.zeros_like(allowed.may_flip))).problem
        return (replace(finding, evidence=Evidence.COARSE) if is_excused else finding), allowed
    wider = after_unseen_flips(expected) if finding.problem and not is_routing_held else None
    if wider and not (second := judge(wider)).problem:
        return replace(second, evidence=Evidence.COARSE), wider
    return finding, allowed


def _wrong_departure(expected: Expected, observed: Observed) -> Finding | None:
    """The scores of such a step may come from another request, so they say nothing of its token."""
    if not observed.departures:
        return None
    choices = Choices(expected)
    return next(filter(None, (choices.objection(*each) for each in observed.departures)), None)


def _best_tokens(expected: Expected, trace: Trace) -> Finding:
    """Judge the best tokens too: a coarse limit can be so wide that flat scores would pass."""
    choices = Choices(expected)
    for step, token in enumerate(trace.best.tolist()):
        if objection := choices.objection(step, token):
            return objection
    return choices.conclusion(len(trace))


def _with_detail(
    finding: Finding, expected: Expected, trace: Trace, truth: Trace, allowed: Tolerance
) -> Finding:
    if not finding.problem:
        return finding
    steps, control = len(truth), expected.control
    with np.errstate(invalid="ignore"):
        errors = step_errors(trace, truth)
    detail = expected.detail(
        truth.best.tolist(),
        trace.best.tolist(),
        forced=True,
        errors=np.where(trace.invalid > 0, np.nan, errors).tolist(),
        control=[] if control is None else step_errors(control.first(steps), truth).tolist(),
        limits=_step_limits(errors, allowed).tolist(),
        median_limit=allowed.median if steps >= _STEPS_FOR_A_MEDIAN else None,
    )
    return replace(finding, detail=detail)


def _broken_protocol(expected: Expected, observed: Observed, tokens: list[int]) -> str | None:
    if observed.prompt != expected.prompt:
        return "the prompt's token ids differ from the reference's"
    if observed.calls != len(tokens):
        return f"generate() ran {observed.calls} steps, but {len(tokens)} were requested"
    if observed.tokens != tokens:
        return "generate() did not return the tokens that had the highest scores"
    rows, most = observed.trace.logits.shape, expected.watched.shape[1]
    is_whole = len(rows) == 2 and (0 < rows[1] <= most if observed.is_partial else rows[1] == most)
    if not is_whole or any(len(values) != len(tokens) for values in vars(observed.trace).values()):
        return "the scores of some steps are missing"
    return None


def _outsider(expected: Expected, trace: Trace, errors: Floats) -> Finding | None:
    """Catch an unwatched token that rises to the top, which hardly moves the tail's sum."""
    steps, top = len(trace), trace.logits.shape[1]
    outside = ~(expected.watched[:steps, :top] == trace.best[:, None]).any(axis=1)
    lead = expected.trace.logits[:steps, 0] - expected.trace.logits[:steps, top - 1]
    unexplained = outside & (lead > _OUTSIDER_ERRORS * errors)
    if not unexplained.any():
        return None
    step = int(unexplained.argmax())
    return Finding(
        f"On {expected.name}, the device's highest score at step {step + 1} is for "
        f"{expected.spelt(trace.best[step])}, which is not among the reference's top {top}."
    )


def _compare(name: str, observed: Observed, truth: Trace, allowed: Tolerance) -> Finding:
    def finding(what: str, error: float, limit: float) -> Finding:
        used = float(error / limit)
        times = f"{used:,.1f} times the {limit:.2g} allowed"
        problem = f"On {name}, {what} is {error:.2g}, which is {times}."
        return Finding(problem if used > 1 else None, used)

    def guard(what: str, errors: Floats, limits: Floats) -> Finding:
        step = int((errors / limits).argmax())
        return finding(f"{what} at step {step + 1}", errors[step], limits[step])

    errors, tails = step_errors(observed.trace, truth), tail_errors(observed.trace, truth)
    limits = _step_limits(errors, allowed)
    # A flip or an unstable step disturbs all logits alike, so it explains a like error in the tail.
    tail_limits = np.maximum(allowed.tail, (limits > allowed.step) * FLIP_TAIL_FACTOR * errors)
    findings = [
        guard("the logit error", errors, limits),
        guard("the error in the unlikely tokens' log-sum-exp", tails, tail_limits),
    ]
    if len(seen := np.delete(errors, observed.unseen)) >= _STEPS_FOR_A_MEDIAN:
        findings.append(finding("the median logit error", float(np.median(seen)), allowed.median))
    return worst(findings)


def _step_limits(errors: Floats, allowed: Tolerance) -> Floats:
    """The worst few of the steps at which a router is close to a tie are taken to be flips."""
    limits: Floats = np.maximum(allowed.step, allowed.unstable[: len(errors)])
    candidates = np.flatnonzero(allowed.may_flip[: len(errors)])
    count = int(np.ceil(FLIPPING_SHARE_OF_STEPS * len(errors)))
    limits[candidates[np.argsort(-errors[candidates])[:count]]] = allowed.flip
    return limits
