"""Beam search along the reference's own tree of hypotheses.

Holding the device to that tree keeps every step comparable and the reference computable
in advance, while the device still ranks the beams, reorders its cache and adds up the scores.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..model.generation import FORBIDDEN, call_generate, ignoring_eos, observed
from ..model.loaded import LoadedModel
from ..model.routing import RoutingHolder
from ..model.traces import on_host
from ..protocol.beams import BeamTrees, ForceBeams, ObservedBeam, TrueBeams
from ..protocol.channel import Countdown
from ..protocol.decoding import ForcedPath
from ..protocol.handlers import handles_with_model
from ..protocol.truth import TruePath
from ..reference.proposals import Decoded
from ..reference.shared_passes import for_each, room_for
from ..reference.shared_text import may_take_branches
from ..reference.text_tree import TextTree
from ..reference.truth import (
    Prompt,
    confirmed_path,
    encode,
    last_scores,
    true_path,
    why_no_plain_text,
)

Prefix = tuple[int, ...]


@handles_with_model(TrueBeams)
def true_beams(
    loaded: LoadedModel, prompts: dict[str, str], prompt_length: int, beams: int, steps: int
) -> BeamTrees:
    if why := why_no_plain_text(loaded):
        return BeamTrees([], why)
    encoded = {name: encode(loaded, text, steps) for name, text in prompts.items()}
    # Equal lengths avoid padding, which the `batch` check covers.
    length = min(prompt_length, *map(len, encoded.values()))

    starts = {name: Prompt(ids[:length]) for name, ids in encoded.items()}

    def alone(own: LoadedModel, name: str) -> _Search:
        with room_for(own, beams * (length + steps)):
            return _search_alone(own, _Search(name, starts[name], beams), steps)

    found = _search_together(loaded, [_Search(*each, beams) for each in starts.items()], steps)
    found = found or for_each(loaded, alone, starts)
    return BeamTrees([p for each in found for p in each.paths], trees=[each.tree for each in found])


class _Search:
    """The beams of one prompt, and the hypotheses that were kept on the way."""

    def __init__(self, name: str, prompt: Prompt, beams: int) -> None:
        self.name, self.prompt, self._beams = name, prompt, beams
        self.alive: dict[Prefix, float] = {(): 0.0}
        self.tree: list[list[int]] = []
        self.paths: list[TruePath] = []
        self._scores_after: dict[Prefix, torch.Tensor] = {}

    def advance(self, scores: torch.Tensor) -> None:
        """`scores` has a row for each hypothesis that is alive."""
        prefixes = list(self.alive)
        self._scores_after.update(zip(prefixes, scores))
        totals = scores.log_softmax(1) + torch.tensor(list(self.alive.values()))[:, None]
        best = totals.flatten().topk(self._beams)
        self.alive = {}
        for total, index in zip(best.values.tolist(), best.indices.tolist()):
            row, token = divmod(index, scores.shape[1])
            self.alive[(*prefixes[row], token)] = total
        self.tree += [list(prefix) for prefix in self.alive]

    def results(self) -> Iterator[tuple[str, Decoded]]:
        for rank, beam in enumerate(self.alive, 1):
            stepwise = [self._scores_after[beam[:step]] for step in range(len(beam))]
            yield f"beam {rank} of '{self.name}'", Decoded(list(beam), stepwise)


def _search_alone(loaded: LoadedModel, search: _Search, steps: int) -> _Search:
    countdown = Countdown(f"beams of prompt '{search.name}'", steps)
    for _ in range(steps):
        search.advance(last_scores(loaded, search.prompt, list(map(list, search.alive)), 1)[:, 0])
        countdown.advance()
    search.paths = [
        true_path(loaded, name, search.prompt, *beam) for name, beam in search.results()
    ]
    return search


def _search_together(loaded: LoadedModel, searches: list[_Search], steps: int) -> list[_Search]:
    """With one pass a step for all hypotheses. Empty unless a plain pass confirms every beam."""
    if not may_take_branches(loaded):
        return []
    countdown = Countdown("beams", steps)
    for _ in range(steps):
        texts = [[*each.prompt.ids, *prefix] for each in searches for prefix in each.alive]
        try:
            scores = torch.cat(TextTree((text, [0]) for text in texts).scores(loaded))
        except Exception:  # the model takes no such mask
            return []
        for search, rows in zip(searches, scores.split([len(each.alive) for each in searches])):
            search.advance(rows)
        countdown.advance()
    for search in searches:
        for name, beam in search.results():
            if not (path := confirmed_path(loaded, name, search.prompt, beam)):
                return []
            search.paths.append(path)
    return searches


class _TreeKeeper:
    """A logits processor that leaves the scores of a tree's branches and forbids all others."""

    def __init__(self, trees: list[list[list[int]]], beams: int, width: int) -> None:
        self.beams = beams
        self.width = width
        self.calls = 0
        self.scores_after: dict[tuple[int, Prefix], torch.Tensor] = {}
        self.branches: dict[tuple[int, Prefix], list[int]] = {}
        for prompt, tree in enumerate(trees):
            for node in tree:
                self.branches.setdefault((prompt, tuple(node[:-1])), []).append(node[-1])

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        copied = on_host(scores)
        kept = torch.full_like(copied, FORBIDDEN)
        prefixes = input_ids.cpu()[:, self.width : self.width + self.calls]
        for row, prefix in enumerate(prefixes.tolist()):
            node = (row // self.beams, tuple(prefix))
            self.scores_after.setdefault(node, copied[row])
            tokens = self.branches.get(node, [])
            kept[row, tokens] = copied[row, tokens].nan_to_num(0.0, 0.0, 0.0)
        self.calls += 1
        return kept.to(scores.dtype).to(scores.device)


@handles_with_model(ForceBeams)
def force_beams(
    loaded: LoadedModel, paths: list[ForcedPath], trees: list[list[list[int]]]
) -> list[ObservedBeam | None]:
    beams = len(paths) // len(trees)
    prompts = [path.prompt for path in paths[::beams]]
    width, steps = len(prompts[0]), len(paths[0].tokens)
    keeper, routing = _TreeKeeper(trees, beams, width), RoutingHolder(paths)
    with ignoring_eos(loaded), routing.watching(loaded):
        output = call_generate(
            loaded,
            prompts,
            keeper,
            max_new_tokens=steps,
            num_beams=beams,
            num_return_sequences=beams,
            length_penalty=0.0,  # transformers has changed which length it divides by
            output_scores=True,
            return_dict_in_generate=True,
        )
    returned = {
        (row // beams, tuple(sequence)): (row % beams, score)
        for row, (sequence, score) in enumerate(
            zip(output.sequences.tolist(), output.sequences_scores.tolist())
        )
    }
    results: list[ObservedBeam | None] = []
    for index, path in enumerate(paths):
        prompt, sequence = index // beams, path.prompt + path.tokens
        found = returned.get((prompt, tuple(sequence)))
        if found is None:
            results.append(None)
            continue
        nodes = [(prompt, tuple(path.tokens[:step])) for step in range(steps)]
        scores = [keeper.scores_after[node] for node in nodes if node in keeper.scores_after]
        seen = observed(path, scores, sequence, width, routing.has_held(index))
        results.append(ObservedBeam(seen, *found))
    return results
