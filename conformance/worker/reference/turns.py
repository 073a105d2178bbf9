"""The reference's whole replies, which end at an end token and not after a number of steps."""

from __future__ import annotations

import math

import torch

from ..model.generation import Recorder, call_generate
from ..model.limits import max_positions
from ..model.loaded import LoadedModel
from ..protocol.channel import progress
from ..protocol.handlers import handles_with_model
from ..protocol.templates import TrueTurns
from ..protocol.truth import Continuations, TruePath
from .shared_passes import for_each, require_room, room_for
from .truth import Prompt, true_path


class _Reporter(Recorder):
    """Shows at each step that the worker is alive."""

    def steer(self, step: int, scores: torch.Tensor) -> torch.Tensor:
        progress(f"a whole reply, step {step + 1}")
        return scores


@handles_with_model(TrueTurns)
def true_turns(
    loaded: LoadedModel, prompts: dict[str, list[int]], most_steps: int
) -> Continuations:
    """A prompt that leaves the reply no room in the model's context gets no path."""

    def turn(own: LoadedModel, name: str) -> TruePath:
        ids, recorder = prompts[name], _Reporter()
        with room_for(own, len(ids) + most_steps):
            output = call_generate(
                own, [ids], recorder, max_new_tokens=most_steps, eos_token_id=own.eos_ids
            )
            tokens = output[0, len(ids) :].tolist()
            return true_path(own, name, Prompt(ids), tokens, recorder.row(0))

    room = (max_positions(loaded) or math.inf) - most_steps
    fitting = [name for name, ids in prompts.items() if len(ids) <= room]
    require_room(loaded, max((len(prompts[name]) for name in fitting), default=0) + most_steps)
    return Continuations(paths=for_each(loaded, turn, fitting), eos=loaded.eos_ids)
