"""Read the log-probabilities of one step, in the shapes that servers give them."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import Any

import numpy as np

from ..tokenizing import text_after
from .base import Engine

_BY_ID = re.compile(r"token_id:(\d+)")  # vLLM's `return_tokens_as_token_ids`
Top = list[tuple["int | str", float]]  # a token's id or its spelling; the likeliest first


def top_of(choice: dict[str, Any]) -> Top:
    """Empty where the server gave none."""
    given = choice.get("logprobs") or {}
    try:
        if given.get("content"):  # the shape of the chat API, which llama.cpp uses throughout
            entries = given["content"][0]["top_logprobs"]
            pairs = [(each.get("id", each.get("token")), each["logprob"]) for each in entries]
        else:
            pairs = list(given["top_logprobs"][0].items())
        top = [(_key(key), math.nan if value is None else float(value)) for key, value in pairs]
    except (LookupError, TypeError, AttributeError, ValueError):
        return []
    return sorted(top, key=lambda pair: -pair[1])


def _key(key: int | str) -> int | str:
    return int(found[1]) if isinstance(key, str) and (found := _BY_ID.fullmatch(key)) else key


def trace_of(engine: Engine, path: dict[str, Any], tops: list[Top], width: int) -> dict[str, Any]:
    """The scores of the reference's best `width` tokens; NaN for one that cannot be told apart."""
    rows, best = [], []
    for step, top in enumerate(tops):
        ranked = path["watched"][step].tolist()
        if isinstance(top[0][0], str):
            keys = _spellings(engine, path["prompt"] + path["tokens"][:step], ranked, top)
        else:
            keys = list(ranked)
        scores, least = dict(top[::-1]), top[-1][1]
        # One that the server leaves out is no likelier than the last that it shows.
        rows.append([math.nan if key is None else scores.get(key, least) for key in keys[:width]])
        best.append(_token(top[0][0], ranked, keys))
    return {
        "logits": np.array(rows),
        "tail": np.zeros(len(tops)),
        "best": np.array(best),
        "invalid": np.array([sum(math.isnan(value) for _, value in top) for top in tops]),
        "masked": np.zeros(len(tops), dtype=int),
    }


def _token(key: int | str, ranked: list[int], keys: list[Any]) -> int:
    """-1 if it is none of the ranked ones."""
    if isinstance(key, int):
        return key
    return next((ranked[keys.index(each)] for each in (key, None) if each in keys), -1)


def _spellings(engine: Engine, before: list[int], ranked: list[int], top: Top) -> list[Any]:
    """Each token as this server spells it: as text, or as the vocabulary's own piece."""
    tokenizer, shown = engine.tokenizer, {key for key, _ in top}
    alone = engine.spell([[token] for token in ranked])
    in_context = [text_after(tokenizer, before[-8:], [token]) for token in ranked]
    ways = [
        [text or bare for text, bare in zip(in_context, alone)],
        alone,
        tokenizer.convert_ids_to_tokens(ranked),
    ]
    spelt = max(ways, key=lambda way: len(shown.intersection(way)))
    counts = Counter(spelt)
    return [text if text and counts[text] == 1 and "\ufffd" not in text else None for text in spelt]
