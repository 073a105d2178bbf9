"""Judge sampled tokens against the scores that the sampler was given."""

import numpy as np

from conformance.oracle.evidence import is_flat
from conformance.oracle.free_paths import least_rate
from conformance.oracle.trace import Finding, Judged
from conformance.results.visible_faults import FaultKind
from conformance.worker.protocol.records import Floats
from conformance.worker.protocol.sampling import Draws, Sampler
from conformance.worker.protocol.verdicts import Cause

FALSE_ALARM_RATE = 1e-6  # of each test of the distribution
_LEAST_SLACK = 1e-4


def judge_draws(draws: Draws, sampler: Sampler, due: int) -> Finding:
    """`due` is the number of tokens that were asked for."""
    if not draws.finite:
        return Finding("The scores to sample from hold NaN or infinity.", cause=Cause.NON_FINITE)
    if draws.tokens.shape != draws.ids.shape[:2]:
        return Finding("While sampling, generate() did not return one token for each step it ran.")
    if (count := draws.tokens.size) != due:
        return Finding(f"While sampling, generate() returned {count} tokens instead of {due}.")
    # Among equal scores every token is allowed, also one that was not recorded.
    telling = ~is_flat(draws.logits.reshape(due, -1))
    count = int(telling.sum())
    judged = Judged(f"sampling with {sampler}", count, due, why_not_all="the scores are all equal")
    if not count:
        return Finding(judged=judged)
    logits = draws.logits.reshape(due, -1)[telling].astype(np.float64) / sampler.temperature
    is_drawn = (draws.ids.reshape(due, -1) == draws.tokens.reshape(due, 1))[telling]
    drawn = np.where(is_drawn, logits, -np.inf).max(axis=1, keepdims=True)

    # By value, not by id: which of two tied tokens survives a cut is the sort's choice.
    slack = max(_LEAST_SLACK, 4 * draws.rounding)
    widest = _probabilities(logits, sampler.top_k, sampler.top_p + slack)
    lowest = np.where(widest > 0, logits, np.inf).min(axis=1, keepdims=True)
    if outside := int((drawn < lowest - 2 * draws.rounding * np.abs(lowest)).sum()):
        return Finding(
            f"With {sampler}, {outside} of {count} sampled tokens lie outside the allowed set: "
            "top-k or top-p should have removed them."
        )

    # Each draw's position in its own distribution is uniform and independent of the others, so
    # the Dvoretzky-Kiefer-Wolfowitz inequality bounds the chance of a false alarm.
    chances = _probabilities(logits, sampler.top_k, sampler.top_p)
    above = (chances * (logits > drawn)).sum(axis=1)
    within = (chances * (logits == drawn)).sum(axis=1)
    positions = np.sort(above + within * np.random.default_rng(0).random(count))
    distance = float(np.abs(positions - (np.arange(count) + 0.5) / count).max() + 0.5 / count)
    limit = float(np.sqrt(np.log(2 / FALSE_ALARM_RATE) / (2 * count)))
    problem = (
        f"With {sampler}, the {count} sampled tokens do not follow their distribution. The "
        f"Kolmogorov-Smirnov distance is {distance:.2g}; chance explains at most {limit:.2g}."
    )
    visible, used = least_rate(FaultKind.STRAY_DRAWS, count), distance / limit
    return Finding(problem if used > 1 else None, used, judged=judged, visible_faults=visible)


def judge_seed(first: Draws, second: Draws) -> Finding:
    """Non-deterministic kernels may change a rare draw, but equal scores must give equal tokens."""
    if first.tokens.shape != second.tokens.shape:
        return Finding("Two calls of generate() with the same seed gave different token counts.")
    differs = first.tokens != second.tokens
    rows = np.flatnonzero(differs.any(axis=1))
    steps = differs[rows].argmax(axis=1)
    same_scores = (first.logits[rows, steps] == second.logits[rows, steps]).all(axis=1)
    if same_scores.any() or len(rows) > len(differs) / 2:
        return Finding(
            f"{len(rows)} of {len(differs)} samples differ between two calls with the same seed."
        )
    return Finding()


def _probabilities(logits: Floats, top_k: int, top_p: float) -> Floats:
    kth = logits[:, min(top_k, logits.shape[1]) - 1, None]
    weights = np.exp(logits - logits[:, :1]) * (logits >= kth)
    weights /= weights.sum(axis=1, keepdims=True)
    weights *= (weights.cumsum(axis=1) - weights < top_p) | (top_p >= 1)
    chances: Floats = weights / weights.sum(axis=1, keepdims=True)
    return chances
