"""Judge long greedy replies after the fact. docs/rollout.md gives the reasons."""

from dataclasses import replace

import numpy as np

from conformance.oracle.choices import Choices
from conformance.oracle.forced import judge_forced
from conformance.oracle.free_paths import FreePath, least_rate, without
from conformance.oracle.stretches import stretch
from conformance.oracle.tolerance import (
    MEDIAN_FACTOR,
    after_unseen_flips,
    first_non_finite,
    tolerance,
    unfit_dtype,
)
from conformance.oracle.trace import Expected, Finding, Judged, worst
from conformance.results.visible_faults import FaultKind, VisibleFault
from conformance.worker.protocol.decoding import Observed, Trace
from conformance.worker.protocol.records import Floats
from conformance.worker.protocol.replies import FreeReply, TopScores
from conformance.worker.protocol.verdicts import Evidence

WINDOW = 32  # the steps for which the usual limits are made
_MOST_WITHOUT_SCORES = 0.1
_RESAMPLES, _LOWEST_SHARE = 10_000, 0.001


def judge_tokens(replies: list[FreePath], banned: list[int]) -> Finding:
    """Each token is the best one or in a near-tie with it, and such ties are not too common."""
    paths = [without(each.path, banned) for each in replies]
    parts = [_choices(window) for path in paths for window in _windows(path)]
    return _together([*parts, _mean_margin(paths)], "the greedy replies", "step")


def judge_scores(replies: list[FreePath], banned: list[int]) -> Finding:
    """The scores meet the usual rule in each window, and each token is the best by its scores."""
    parts = []
    for _, reply, path in replies:
        assert reply.scores
        parts.append(_agreement(path, reply.scores, banned))
        for start, window in zip(range(0, len(path.tokens), WINDOW), _windows(path), strict=True):
            steps = slice(start, start + WINDOW)
            shown = TopScores(reply.scores.ids[steps], reply.scores.logprobs[steps])
            parts.append(judge_forced(window, _observed(window, shown)))
    found = _together(parts, "the replies with scores", "scored step")
    # An engine may show no scores for drafted tokens, which `judge_tokens` judges all the same.
    return replace(found, judged=None) if any(each.reply.drafted for each in replies) else found


def why_scores_lack(replies: list[FreeReply]) -> str | None:
    """A gap, if steps came without scores: under speculation, or more than split characters do."""
    scored = [(reply.scores.ids[:, 0], reply.drafted) for reply in replies if reply.scores]
    steps = sum(len(best) for best, _ in scored)
    missing = sum(int((best < 0).sum()) for best, _ in scored)
    in_drafts = any(drafted and (best < 0).any() for best, drafted in scored)
    if not in_drafts and missing <= _MOST_WITHOUT_SCORES * steps:
        return None
    return (
        f"{'Under speculation, the' if in_drafts else 'The'} engine left out the top scores at "
        f"{missing:,} of {steps:,} steps that asked for them. Only the tokens were judged there."
    )


def clear_steps(replies: list[FreePath], banned: list[int]) -> int:
    """The number of steps at which even the second-best token would fail."""
    steps = 0
    for path in (without(each.path, banned) for each in replies):
        allowed = after_unseen_flips(path) or tolerance(path)
        lead = path.trace.logits[:, 0] - path.trace.logits[:, 1]
        limits = np.where(allowed.may_flip, allowed.near_tie_at_a_flip, allowed.near_ties)
        steps += int((lead > limits).sum())
    return steps


def visible_rates(
    judged: int, replies: list[FreePath], banned: list[int]
) -> tuple[VisibleFault, ...]:
    """Of random tokens, at the steps that were `judged`, and of second-best ones."""
    second_best = least_rate(FaultKind.SECOND_BEST_TOKENS, clear_steps(replies, banned))
    if any(each.path.is_coarse for each in replies):  # then only the mean gap may have been judged
        return second_best
    return least_rate(FaultKind.RANDOM_TOKENS, judged) + second_best


def _windows(path: Expected) -> list[Expected]:
    return [
        replace(stretch(path, start, WINDOW), name=_after(path.name, start))
        for start in range(0, len(path.tokens), WINDOW)
    ]


def _after(name: str, tokens: int) -> str:
    return f"{name} after its first {tokens} tokens" if tokens else name


def _together(parts: list[Finding], subject: str, unit: str) -> Finding:
    """One count for all, since a window that shows little takes nothing from the others."""
    counts = [each.judged for each in parts if each.judged]
    why = next((each.why_not_all for each in counts if each.count < each.due), None)
    judged = Judged(subject, sum(c.count for c in counts), sum(c.due for c in counts), unit, why)
    found = worst([Finding(), *parts])
    if found.problem and (others := sum(bool(each.problem) for each in parts) - 1):
        found = replace(found, problem=f"{found.problem} {others} more of its tests fail too.")
    is_coarse = any(each.evidence is Evidence.COARSE for each in parts)
    return replace(found, judged=judged, evidence=Evidence.COARSE if is_coarse else None)


def _choices(window: Expected) -> Finding:
    if unfit := unfit_dtype(window):
        return unfit
    choices = Choices(window)
    for step, token in enumerate(window.tokens):
        if objection := choices.objection(step, token):
            best = window.trace.best[: step + 1].tolist()
            detail = window.detail(window.tokens[:step] + best[-1:], window.tokens, step=step)
            return replace(objection, detail=detail.with_gaps(choices.shown))
    return choices.conclusion(len(window.tokens))


def _mean_margin(paths: list[Expected]) -> Finding:
    """Compare with the worst device that is allowed. Replies are resampled whole, as they loop."""
    sums = np.array(
        [
            _margins(path, path.control)
            for path in paths
            if path.control and first_non_finite(path.control, path.trace) is None
        ]
    )
    if not len(sums):  # with no control, the limit of a single step leaves no room
        return Finding()
    picks = np.random.default_rng(0).integers(len(sums), size=(_RESAMPLES, len(sums)))
    device, allowed = sums[picks].sum(axis=1).T
    used = float(np.quantile(device / allowed, _LOWEST_SHARE))
    means = sums.sum(axis=0) / sum(len(path.tokens) for path in paths)
    problem = (
        f"The device chooses the lesser token of a near-tie too often. Over {len(sums)} greedy "
        f"replies, the reference scores its tokens {means[0]:.2g} below the best on average; "
        f"rounding explains at most {means[1]:.2g}."
    )
    return Finding(problem if used > 1 else None, used)


def _margins(path: Expected, control: Trace) -> tuple[float, float]:
    """The sum of how far the chosen tokens trail the best ones, and the most that it may be."""
    allowed, truth = after_unseen_flips(path) or tolerance(path), path.trace.logits
    steady = ~allowed.may_flip & (allowed.unstable == 0)

    def total(logits: Floats) -> float:
        chosen = np.take_along_axis(truth, logits.argmax(axis=1)[:, None], 1)[:, 0]
        return float((truth[:, 0] - chosen)[steady].sum())

    error = MEDIAN_FACTOR * (control.logits - truth)
    # Near-ties may be so few that the control loses none, so allow one more.
    most = (total(truth + error) + total(truth - error)) / 2 + allowed.median
    return total(path.watched == np.c_[path.tokens]), most


def _agreement(path: Expected, scores: TopScores, banned: list[int]) -> Finding:
    is_chosen = scores.ids == np.c_[path.tokens]
    could_be = (scores.ids >= 0) & (is_chosen | ~np.isin(scores.ids, banned))
    logprobs = np.where(could_be, scores.logprobs, -np.inf)
    is_outranked = np.where(is_chosen, logprobs, -np.inf).max(axis=1) < logprobs.max(axis=1)
    if not is_outranked.any():
        return Finding()
    step = int(is_outranked.argmax())
    return Finding(
        f"On {path.name}, at step {step + 1} the engine returned token {path.tokens[step]}, but "
        f"its own scores of that step put token {scores.ids[step, logprobs[step].argmax()]} first."
    )


def _observed(window: Expected, scores: TopScores) -> Observed:
    """Half as many scores are judged as were shown, so that rounding pushes none off the list."""
    watched = window.watched[:, : scores.ids.shape[1] // 2]
    matches = watched[:, :, None] == scores.ids[:, None, :]
    found = np.take_along_axis(scores.logprobs, matches.argmax(axis=2), 1)
    # A token that is not shown scores at most the last one. That is NaN if the list is cut short.
    logits = np.where(matches.any(axis=2), found, scores.logprobs[:, -1:])
    best = np.where(scores.ids[:, 0] < 0, window.trace.best, scores.ids[:, 0])
    none = np.zeros(len(logits), dtype=int)
    trace = Trace(logits, np.zeros(len(logits)), best, none, none)
    return Observed(window.prompt, window.tokens, len(logits), trace, is_partial=True)
