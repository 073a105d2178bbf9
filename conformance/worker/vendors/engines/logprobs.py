"""Match an engine's log-probabilities, by id or by spelling, with the reference's best tokens."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np

from ...model.tokenizing import text_after
from ...protocol.decoding import ForcedPath, Observed, Trace
from ...protocol.verdicts import Evidence
from .base import Engine, complaining
from .http import unusable
from .tops import Flaw, Top, flaw_in


def flawed(path: ForcedPath, flaw: Flaw, where: str) -> Observed:
    return complaining(path, Evidence.LOGITS, flaw.said(where), flaw.cause)


def scores_along(
    engine: Engine, path: ForcedPath, tops: list[Top], width: int, asked: int
) -> Observed:
    """The scores of the reference's best `width` tokens; NaN for one that cannot be told apart."""
    rows, best = [], []
    for step, top in enumerate(tops):
        if flaw := flaw_in(top):
            return flawed(path, flaw, f"at step {step + 1}")
        if len(top) < width:
            raise unusable(f"at step {step + 1} has {len(top) or 'no'} log-probabilities")
        keys = ranked = path.watched[step].tolist()
        unknown: set[int | str] = set()
        if isinstance(top[0][0], str):
            keys = _spellings(engine, path.prompt + path.tokens[:step], ranked, top)
            unknown = _overwritten(engine, top, asked) | _ambiguous(keys)
        scores = dict(sorted(top, key=lambda pair: pair[1]))
        least = min(scores.values())  # a token that the server leaves out scores at most this
        rows.append([math.nan if key in unknown else scores.get(key, least) for key in keys])
        best.append(_token(max(scores, key=scores.__getitem__), ranked, keys))
    logits = np.array(rows)[:, :width]
    trace = Trace(
        logits=logits,
        tail=np.zeros(len(tops)),
        best=np.array(best),
        invalid=np.zeros(len(tops), dtype=int),
        masked=np.zeros(len(tops), dtype=int),
    )
    return Observed(path.prompt, path.tokens, len(tops), trace, is_partial=True)


def choice_in(engine: Engine, before: list[int], ranked: list[int], top: Top) -> int:
    """The token that greedy decoding took; -1 if a tie or its spelling leaves that open."""
    if len(top) < 2:
        return -1
    (key, best), (_, second) = sorted(top, key=lambda pair: -pair[1])[:2]
    if not best > second or isinstance(key, int):
        return key if isinstance(key, int) and best > second else -1
    keys = _spellings(engine, before, ranked, top)
    return -1 if key in _ambiguous(keys) or key not in keys else ranked[keys.index(key)]


def _token(key: int | str, ranked: list[int], keys: list[Any]) -> int:
    """The token's id, or -1 if it is not ranked. Servers spell parts of characters differently."""
    if isinstance(key, int):
        return key
    if key in keys:
        return ranked[keys.index(key)]
    parts = [token for token, text in zip(ranked, keys) if _is_no_text(text)]
    return parts[0] if parts and (_is_no_text(key) or "\\x" in key) else -1


def _is_no_text(spelling: str) -> bool:
    return not spelling or "\ufffd" in spelling


def _ambiguous(spellings: list[str]) -> set[int | str]:
    return {text for text, count in Counter(spellings).items() if count > 1 or _is_no_text(text)}


def _overwritten(engine: Engine, top: Top, asked: int) -> set[int | str]:
    """Tokens whose score a less likely one of the same text overwrote, as in SGLang's map.

    An overwritten entry keeps its place in the map, so it stands before entries with higher scores.
    """
    lost, scores = asked - len(top), [score for _, score in top]
    if lost <= 0:
        return set()
    early = {key for at, (key, score) in enumerate(top) if score < max(scores[at:])}
    # With more out of place than are lost, the map is in some other order.
    return early if len(early) <= lost else set(engine.shared_spellings)


def _spellings(engine: Engine, before: list[int], ranked: list[int], top: Top) -> list[str]:
    """Each token as this server spells it: as text, or as the vocabulary's own piece."""
    tokenizer, shown = engine.tokenizer, {key for key, _ in top}
    alone = engine.decode_ids([[token] for token in ranked])
    in_context = [text_after(tokenizer, before[-8:], [token]) for token in ranked]
    pieces = [each or "" for each in tokenizer.convert_ids_to_tokens(ranked)]
    ways = [[text or bare for text, bare in zip(in_context, alone)], alone, pieces]
    return max(ways, key=lambda way: len(shown.intersection(way)))
