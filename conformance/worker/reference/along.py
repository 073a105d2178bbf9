"""The reference along tokens that an engine chose: one forward pass for each reply."""

from __future__ import annotations

import numpy as np

from ..model.loaded import LoadedModel
from ..model.routing import recording_routing, smallest_margins
from ..model.traces import top_tokens
from ..protocol.handlers import handles_with_model
from ..protocol.truth import TrueAlong, TruePath, Truth
from .shared_passes import room_for
from .truth import Prompt, finite_trace, in_one_pass

_NAME = "an engine's reply"


@handles_with_model(TrueAlong)
def true_along(loaded: LoadedModel, prompt: list[int], tokens: list[int]) -> Truth:
    positions = len(prompt) + len(tokens) - 1
    with room_for(loaded, positions + 1), recording_routing(loaded, positions) as routing:
        scores = in_one_pass(loaded, Prompt(prompt), tokens)
    watched, given = top_tokens(scores), np.array(tokens)
    is_missing = ~(watched == given[:, None]).any(axis=1)
    watched[is_missing, -1] = given[is_missing]
    path = TruePath(
        name=_NAME,
        prompt=prompt,
        tokens=tokens,
        watched=watched.astype(np.int32),  # half the size in the store
        trace=finite_trace(scores, watched, _NAME),
        # No engine can be held to a router's choices, so only their margins are kept.
        routing_margins=None if routing is None else smallest_margins(routing, len(tokens)),
        is_given=True,
    )
    return Truth([path])
