"""Read the log-probabilities of one step, in the shapes that servers give them."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from ...protocol.records import Settings
from ...protocol.verdicts import Cause

_BY_ID = re.compile(r"token_id:(\d+)")  # vLLM's `return_tokens_as_token_ids`
_IMPOSSIBLE = -9999.0  # JSON has no -inf: vLLM writes this, and llama.cpp the lowest float
Top = list[tuple["int | str", float]]  # a token's id or its spelling; in the server's order
_LEAST_TOTAL = 0.95  # of the probabilities, where all other tokens are called impossible
_MOST_TOTAL = 1.5  # a server that takes its log-sum-exp in bf16 can be a quarter over
_MOST_SCORE = 0.01
_FEWEST_TO_DIFFER = 5  # rounding can tie a few


class Flaw(NamedTuple):
    """Why some scores are not the log-probabilities of any model."""

    what: str
    cause: Cause

    def said(self, where: str) -> str:
        return f"the log-probabilities {where} {self.what}"


def flaw_in(top: Top) -> Flaw | None:
    scores = [score for _, score in top]
    if not all(score < math.inf for score in scores):
        return Flaw("hold NaN or infinity", Cause.NON_FINITE)
    if impossible := sum(score <= _IMPOSSIBLE for score in scores):
        what = f"are -infinity for {impossible} of the {len(top)} likeliest tokens"
        return Flaw(what, Cause.NON_FINITE)
    if (highest := max(scores, default=0)) > _MOST_SCORE:
        return Flaw(f"reach {highest:.2g}, though none can be above 0", Cause.MISMATCH)
    if len(scores) >= _FEWEST_TO_DIFFER and len(set(scores)) == 1:
        return Flaw(f"are {highest:.2g} for all {len(top)} tokens", Cause.MISMATCH)
    if (total := _total(top)) > _MOST_TOTAL:
        return Flaw(f"give probabilities that add up to {total:.2g}, not to 1", Cause.MISMATCH)
    return None


def _total(top: Top) -> float:
    return sum(math.exp(min(score, 0)) for _, score in top)


def tops_of(choice: Settings) -> list[Top]:
    """One for each step that the server shows."""
    given = choice.get("logprobs") or {}
    try:
        if given.get("content"):  # the shape of the chat API, which llama.cpp uses throughout
            steps = [
                [
                    (each.get("id", each.get("token")), each["logprob"])
                    for each in step["top_logprobs"]
                ]
                for step in given["content"]
            ]
        else:
            steps = [list(step.items()) for step in given["top_logprobs"]]
        return list(map(_top, steps))
    except (LookupError, TypeError, AttributeError, ValueError):
        return []


def _top(pairs: list[tuple[Any, Any]]) -> Top:
    # A null is NaN or -inf. One NaN spoils a whole softmax, so beside numbers it is -inf.
    null = math.nan if all(value is None for _, value in pairs) else -math.inf
    top = [(_key(key), null if value is None else float(value)) for key, value in pairs]
    possible = [(key, value) for key, value in top if not value <= _IMPOSSIBLE]
    # A sampler rules tokens out, and leaves the others all the probability. Else it is a flaw.
    return possible if _total(possible) >= _LEAST_TOTAL else top


def _key(key: int | str) -> int | str:
    return int(found[1]) if isinstance(key, str) and (found := _BY_ID.fullmatch(key)) else key
