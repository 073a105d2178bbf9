"""An engine's top scores along a passage of the text on which `quality` is measured."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...protocol.decoding import ForcedPath, Observed
from .base import Engine
from .logprobs import scores_along
from .tops import Top


def first_steps(path: ForcedPath, steps: int) -> ForcedPath:
    return replace(path, tokens=path.tokens[:steps], watched=path.watched[:steps])


def best_of(top: Top, count: int) -> Top:
    """A prompt's scores also hold that of the prompt's own token, however low it is."""
    return top if len(top) <= count else sorted(top, key=lambda pair: -pair[1])[:count]


def scored(engine: Engine, path: ForcedPath, tops: list[Top], width: int, asked: int) -> Observed:
    """The trace's tail covers the tokens that were shown and are not among its logits."""
    found = scores_along(engine, first_steps(path, len(tops)), tops, width, asked)
    if found.complaint:
        return found
    shown = np.array([np.exp([score for _, score in top]).sum() for top in tops])
    others = shown - np.nansum(np.exp(found.trace.logits), axis=1)
    tail = np.log(np.maximum(others, np.finfo(float).tiny))
    return replace(found, trace=replace(found.trace, tail=tail))
