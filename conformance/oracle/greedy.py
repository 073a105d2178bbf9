"""Judge free greedy generation, which shows only tokens."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance.oracle.tolerance import tolerance, unfit_dtype
from conformance.oracle.trace import Exhibit, Expected, Finding

_MOST_DEPARTURES = 5
_MOST_FLIPS = 2


def judge_stopping(prompt: list[int], sequence: list[int], budget: int, eos: list[int]) -> Finding:
    """The prompt comes back, and the reply ends at its first EOS or else at `budget` tokens."""
    if sequence[: len(prompt)] != prompt:
        return Finding("generate() did not return the prompt ahead of its reply.")
    reply = sequence[len(prompt) :]
    ends = [at + 1 for at, token in enumerate(reply) if token in eos]
    if len(reply) > budget or (not ends and len(reply) < budget):
        return Finding(f"generate() gave {len(reply)} tokens for max_new_tokens={budget}.")
    if ends and ends[0] < len(reply):
        return Finding(f"generate() went on for {len(reply) - ends[0]} tokens after EOS.")
    return Finding()


def judge_greedy(
    expected: Expected, eos: list[int], generate: Callable[[list[int], int], list[int]]
) -> Finding:
    """`generate(prompt, max_new_tokens)` may leave the reference's path only at a near-tie.

    After such a tie it is put back on the path, so that the later steps are judged too.
    """
    if unfit := unfit_dtype(expected):
        return unfit
    allowed = tolerance(expected)
    start, flips, used = 0, 0, 0.0
    for _ in range(_MOST_DEPARTURES):
        prompt, rest = expected.prompt + expected.tokens[:start], expected.tokens[start:]
        sequence = generate(prompt, len(rest))
        exhibit = Exhibit(expected.name, expected.tokens, sequence[len(expected.prompt) :])
        if (stopping := judge_stopping(prompt, sequence, len(rest), eos)).problem:
            return replace(stopping, exhibit=exhibit)
        pairs = enumerate(zip(sequence[len(prompt) :], rest, strict=False), start)
        step, token = next(((at, got) for at, (got, due) in pairs if got != due), (-1, -1))
        if step < 0:
            break
        gap = _gap(expected, step, token)
        if gap > allowed.near_tie and allowed.may_flip[step] and flips < _MOST_FLIPS:
            flips += 1
        elif gap > allowed.near_tie:
            departure = _departure(expected, step, token, gap, allowed.near_tie)
            return replace(departure, exhibit=exhibit)
        else:
            used = max(used, gap / allowed.near_tie)
        start = step + 1
        if start == len(expected.tokens):
            break
    return Finding(tolerance_used=used)


def _gap(expected: Expected, step: int, token: int) -> float:
    logits = expected.trace.logits[step]
    rank = np.flatnonzero(expected.watched[step] == token)
    return float(logits[0] - logits[rank[0]]) if len(rank) else np.inf


def _departure(expected: Expected, step: int, token: int, gap: float, limit: float) -> Finding:
    where = (
        f"On {expected.name}, step {step + 1} gave token {token} where the reference gives "
        f"{expected.tokens[step]}"
    )
    blame = None if expected.cache_agrees else "transformers"
    if not np.isfinite(gap):
        top = expected.watched.shape[1]
        return Finding(f"{where} and does not rank it in the top {top}.", blame=blame)
    problem = (
        f"{where}, with a lead of {gap:.2g}, {gap / limit:,.1f} times a near-tie's {limit:.2g}."
    )
    return Finding(problem, gap / limit, blame=blame)
