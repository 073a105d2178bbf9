"""Judge free greedy generation, which shows only tokens."""

from collections.abc import Callable
from dataclasses import replace

from conformance.oracle.choices import Choices
from conformance.oracle.tolerance import unfit_dtype
from conformance.oracle.trace import Exhibit, Expected, Finding

_MOST_DEPARTURES = 5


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
    choices, start = Choices(expected), 0
    for _ in range(_MOST_DEPARTURES):
        prompt, rest = expected.prompt + expected.tokens[:start], expected.tokens[start:]
        sequence = generate(prompt, len(rest))
        exhibit = Exhibit.of(expected, expected.tokens, sequence[len(expected.prompt) :])
        if (stopping := judge_stopping(prompt, sequence, len(rest), eos)).problem:
            return replace(stopping, exhibit=exhibit)
        pairs = enumerate(zip(sequence[len(prompt) :], rest, strict=False), start)
        step, token = next(((at, got) for at, (got, due) in pairs if got != due), (-1, -1))
        if step < 0:
            break
        if objection := choices.objection(step, token):
            return replace(objection, exhibit=exhibit)
        start = step + 1
        if start == len(expected.tokens):
            break
    return Finding(tolerance_used=choices.used)
