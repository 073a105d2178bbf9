"""Decode along a path whose prompt arrives in pieces, as it does in a chat or on a server."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, Callable
from unittest import mock

import torch
import transformers

from ..model.generation import (
    FORBIDDEN,
    Forcer,
    call_generate,
    force,
    ignoring_eos,
    observed,
    takes_a_mask,
)
from ..model.kinds import takes
from ..model.loaded import LoadedModel
from ..model.traces import agree, on_host, top_tokens
from ..protocol.decoding import ForcedPath, Observed
from ..protocol.frames import Inapplicable
from ..protocol.handlers import handles_with_model
from ..protocol.pieces import NOT_IMPLEMENTED, CacheReuse, ForceInPieces, TryPieces
from ..reference.truth import Prompt, in_one_pass

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release and by model
_FIRST_REPLY = 4
_LEAST_CHUNK = 16
_DRAFTS, _WRONG_DRAFT_EVERY = 4, 5
_PIECES = (1, 1, 3, 1, 8, 2)  # tokens in each call of forward(); the pattern repeats
_OTHER_SUFFIX = [5, 6, 7, 8, 9]


@handles_with_model(ForceInPieces)
def force_in_pieces(
    loaded: LoadedModel, paths: list[ForcedPath], way: CacheReuse
) -> list[Observed]:
    """Chunked prefill takes the paths as one batch. The other ways take them one at a time."""
    with ignoring_eos(loaded):
        if way is CacheReuse.CHUNKS:
            return _in_chunks(loaded, paths)
        return [_ONE_ROW[way](loaded, path) for path in paths]


@handles_with_model(TryPieces)
def try_pieces(
    loaded: LoadedModel, prompts: list[list[int]], tokens: list[list[int]], delivery: CacheReuse
) -> str | None:
    truths = [in_one_pass(loaded, Prompt(ids), due) for ids, due in zip(prompts, tokens)]
    paths = list(map(ForcedPath, prompts, tokens, map(top_tokens, truths)))
    try:
        found = force_in_pieces(loaded, paths, delivery)
    except Inapplicable:
        return None
    except NotImplementedError:
        return NOT_IMPLEMENTED
    except Exception as error:
        return f"raises {type(error).__name__}"
    for path, truth, seen in zip(paths, truths, found):
        top = truth.gather(1, torch.tensor(path.watched))
        if not agree(top, torch.tensor(seen.trace.logits)):
            return "is wrong"
    return None


def _in_chunks(loaded: LoadedModel, paths: list[ForcedPath]) -> list[Observed]:
    if not hasattr(transformers.GenerationConfig(), "prefill_chunk_size"):
        raise Inapplicable("this release of transformers has no chunked prefill")
    if _cache_name(loaded) == "cache_params":
        raise Inapplicable("this release of transformers cannot chunk this kind of cache")
    if len(paths) > 1 and not takes_a_mask(loaded.model):
        return [seen for path in paths for seen in _in_chunks(loaded, [path])]
    lengths = [len(path.prompt) for path in paths]
    pads = max(lengths) - min(lengths)
    size = min(max(_LEAST_CHUNK, pads + 2), max(lengths) - 1)  # no row's chunk is all padding
    with mock.patch.object(loaded.model.generation_config, "prefill_chunk_size", size):
        return force(loaded, paths)


def _cache_name(loaded: LoadedModel) -> str:
    name = next((name for name in _CACHE_NAMES if takes(loaded.model, name)), None)
    if name is None:
        raise Inapplicable("the model takes no cache")
    return name


def _cache_in(output: Any, name: str) -> Any:
    cache = next(filter(_is_given, (output.get(each) for each in (name, *_CACHE_NAMES))), None)
    if cache is None:
        raise Inapplicable("the model does not return its cache")
    return cache


def _is_given(value: Any) -> bool:
    return value is not None  # an empty cache is false


def _first_turn(loaded: LoadedModel, path: ForcedPath, length: int, steps: int) -> Any:
    """The cache after a reply that is the prompt's next tokens.

    It is stopped early, so that a static cache has room for the whole path.
    """

    def is_done(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([len(forcer.steps) >= steps], device=ids.device)

    name, forcer = _cache_name(loaded), Forcer([path.prompt[length : length + steps]])
    output = call_generate(
        loaded,
        [path.prompt[:length]],
        forcer,
        max_new_tokens=len(path.prompt) + len(path.tokens) + len(_OTHER_SUFFIX) - length,
        stopping_criteria=transformers.StoppingCriteriaList([is_done]),
        return_dict_in_generate=True,
    )
    return _cache_in(output, name)


@contextlib.contextmanager
def _own_cache(loaded: LoadedModel) -> Iterator[None]:
    """generate() refuses a cache while its settings name a kind of cache."""
    settings = loaded.model.generation_config
    with mock.patch.object(settings, "cache_implementation", None, create=True):
        yield


def _on_cache(loaded: LoadedModel, path: ForcedPath, cache: Any) -> Observed:
    forcer, given = Forcer([path.tokens]), {_cache_name(loaded): cache}
    with _own_cache(loaded):
        output = call_generate(
            loaded, [path.prompt], forcer, max_new_tokens=len(path.tokens), **given
        )
    return observed(path, forcer.row(0), output[0].tolist(), len(path.prompt))


def _second_turn(loaded: LoadedModel, path: ForcedPath) -> Observed:
    return _on_cache(loaded, path, _first_turn(loaded, path, len(path.prompt) // 2, _FIRST_REPLY))


def _copied_prefix(loaded: LoadedModel, path: ForcedPath) -> Observed:
    length = 2 * len(path.prompt) // 3
    shared = _first_turn(loaded, path, length, 1)
    other = ForcedPath(path.prompt[:length] + _OTHER_SUFFIX, path.tokens[:2], path.watched[:2])
    _on_cache(loaded, other, copy.deepcopy(shared))
    return _on_cache(loaded, path, copy.deepcopy(shared))


def _embeddings(loaded: LoadedModel, path: ForcedPath) -> Observed:
    model, forcer = loaded.model, Forcer([path.tokens])
    if not all(
        takes(model, "inputs_embeds", m) for m in ("forward", "prepare_inputs_for_generation")
    ):
        raise Inapplicable("the model takes no inputs_embeds")
    with torch.no_grad():
        embedded = model.get_input_embeddings()(loaded.tensor([path.prompt]))
    # generate() reads the embeddings, and only counts the ids beside them.
    decoys = [[path.prompt[0]] * len(path.prompt)]
    output = call_generate(
        loaded, decoys, forcer, max_new_tokens=len(path.tokens), inputs_embeds=embedded
    )
    sequence = path.prompt + output[0, len(path.prompt) :].tolist()
    return observed(path, forcer.row(0), sequence, len(path.prompt))


class _Verifier:
    """Forces a path by position, and has the assistant draft a wrong token now and then."""

    def __init__(self, path: ForcedPath) -> None:
        self.is_drafting = False
        self.scores: dict[int, torch.Tensor] = {}
        self._path = path

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        reply, tokens = input_ids[0, len(self._path.prompt) :].tolist(), self._path.tokens
        step = min(len(reply), len(tokens) - 1)
        token = tokens[step]
        if self.is_drafting and step % _WRONG_DRAFT_EVERY == 2:
            token = next(other for other in _OTHER_SUFFIX if other != token)
        elif not self.is_drafting and reply == tokens[:step]:
            self.scores.setdefault(step, on_host(scores)[0])
        forced = torch.full(scores.shape, FORBIDDEN)
        forced[0, token] = 0.0
        return forced.to(scores.dtype).to(scores.device)


def _cut_back(loaded: LoadedModel, path: ForcedPath) -> Observed:
    """With the model as its own assistant."""
    model, verifier = loaded.model, _Verifier(path)
    if getattr(model.generation_config, "cache_implementation", None) not in (None, "dynamic"):
        raise Inapplicable("the suite tests it only with a dynamic cache")
    cache = _first_turn(loaded, path, 2, 1)
    if getattr(model, "_is_stateful", False) or not getattr(cache, "is_croppable", True):
        raise Inapplicable("this model's cache cannot be rolled back")
    assistant = copy.copy(model)
    settings = assistant.generation_config = copy.deepcopy(model.generation_config)
    settings.num_assistant_tokens, settings.num_assistant_tokens_schedule = _DRAFTS, "constant"
    settings.assistant_confidence_threshold = 0.0

    def draft(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(verifier, "is_drafting", True):
            return type(model).generate(assistant, *args, **kwargs)

    assistant.generate = draft
    output = call_generate(
        loaded, [path.prompt], verifier, max_new_tokens=len(path.tokens), assistant_model=assistant
    )
    scores = [verifier.scores[step] for step in sorted(verifier.scores)]
    return observed(path, scores, output[0].tolist(), len(path.prompt))


@torch.no_grad()
def _through_forward(loaded: LoadedModel, path: ForcedPath) -> Observed:
    name, whole, at = _cache_name(loaded), path.prompt + path.tokens[:-1], len(path.prompt) // 2
    scores: list[torch.Tensor] = []

    def call(ids: list[int], cache: Any) -> Any:
        with loaded.stack.computing():
            output = loaded.model(
                input_ids=loaded.tensor([ids]), use_cache=True, return_dict=True, **{name: cache}
            )
        scores.extend(on_host(output.logits[0]))
        return _cache_in(output, name)

    is_declared = getattr(loaded.model.generation_config, "cache_implementation", None)
    cache = _first_turn(loaded, path, at, 1) if is_declared else call(whole[:at], None)
    for length in (len(path.prompt) - at, *_PIECES * len(path.tokens)):
        if at < len(whole):
            cache, at = call(whole[at : at + length], cache), at + length
    return observed(path, scores[-len(path.tokens) :], whole + path.tokens[-1:], len(path.prompt))


_ONE_ROW: dict[CacheReuse, Callable[[LoadedModel, ForcedPath], Observed]] = {
    CacheReuse.SECOND_TURN: _second_turn,
    CacheReuse.CUT_BACK: _cut_back,
    CacheReuse.COPIED_PREFIX: _copied_prefix,
    CacheReuse.EMBEDDINGS: _embeddings,
    CacheReuse.FORWARD: _through_forward,
}
