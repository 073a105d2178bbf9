"""The reference along given tokens, such as an engine's reply or a text, in one forward pass."""

from __future__ import annotations

import numpy as np
import torch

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
    with room_for(loaded, len(prompt) + len(tokens)):
        return Truth([path_along(loaded, _NAME, Prompt(prompt), tokens, is_given=True)[0]])


def path_along(
    loaded: LoadedModel, name: str, prompt: Prompt, tokens: list[int], is_given: bool = False
) -> tuple[TruePath, torch.Tensor]:
    """Also returns all scores. Tokens that a device chose (`is_given`) are always watched."""
    with recording_routing(loaded, len(prompt.ids) + len(tokens) - 1) as routing:
        scores = in_one_pass(loaded, prompt, tokens)
    watched, given = top_tokens(scores), np.array(tokens)
    if is_given:
        is_missing = ~(watched == given[:, None]).any(axis=1)
        watched[is_missing, -1] = given[is_missing]
    path = TruePath(
        name=name,
        prompt=prompt.ids,
        tokens=tokens,
        watched=watched.astype(np.int32),  # half the size in the store
        trace=finite_trace(scores, watched, name),
        # No device is held to a router's choices here, so only their margins are kept.
        routing_margins=None if routing is None else smallest_margins(routing, len(tokens)),
        is_given=is_given or None,
    )
    return path, scores
