"""Long prompts whose decoding crosses lengths at which a model or a kernel changes behaviour."""

from __future__ import annotations

import itertools

from ..model.limits import max_positions, named_boundaries
from ..model.loading import LoadedModel
from ..protocol import LongContinuations
from .truth import encode, greedy_paths

_STEPS_BEFORE = 8  # most steps lie past the boundary, so that the median sees a fault there
_PREFILL_PAST = 40


def true_long_continuations(
    loaded: LoadedModel, text: str, lengths: list[int], longest_named: int, steps: int
) -> LongContinuations:
    limit = max_positions(loaded) or max(lengths) + longest_named
    named = named_boundaries(loaded.text_config.to_dict())
    boundaries = dict.fromkeys(lengths, "")
    boundaries.update(
        {at: what for at, what in named.items() if at <= longest_named or at in lengths}
    )

    prompt_lengths: dict[int, str] = {}
    for boundary, what in sorted(boundaries.items()):
        length = max(boundary - _STEPS_BEFORE, (boundary + 1) // 2)
        if length + steps <= limit:
            prompt_lengths[length] = f"the steps across {what + ' at ' if what else ''}{boundary}"
        elif not what and limit > steps:
            prompt_lengths[limit - steps] = f"the steps up to the model's limit of {limit}"
    # Each prompt also starts beyond the boundaries below its own. The last needs one more.
    past = max(boundaries) + _PREFILL_PAST
    if past + steps <= limit:
        prompt_lengths[past] = f"a prompt of {past} tokens"

    ids = encode(loaded, text, 0)
    filler = loaded.tokenizer.encode(text, add_special_tokens=False)
    prompts = {
        name: list(itertools.islice(itertools.chain(ids, itertools.cycle(filler)), length))
        for length, name in sorted(prompt_lengths.items())
    }
    paths = greedy_paths(loaded, prompts, steps)
    untested = sorted(at for at in named if at not in boundaries and at + steps <= limit)
    skip = None if paths else f"the model allows only {limit} positions"
    return LongContinuations(paths, skip, untested)
