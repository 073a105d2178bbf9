"""The reference and the control: forward passes on the CPU with no cache and no padding."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from ..model.generation import generate, ignoring_eos
from ..model.kinds import takes
from ..model.limits import max_positions, rope_switch
from ..model.loaded import LoadedModel
from ..model.routing import recording_routing, routes, smallest_margins
from ..model.tokenizing import text_after
from ..model.traces import agree, on_host, summarise, top_tokens
from ..protocol.channel import Countdown, progress
from ..protocol.decoding import Complete, RouterChoices, Trace
from ..protocol.frames import Refusal
from ..protocol.handlers import handles_with_model
from ..protocol.media import Medium
from ..protocol.truth import (
    Continuations,
    Control,
    Sequence,
    TrueAfter,
    TrueContinuations,
    TruePath,
    Truth,
    TryOut,
)
from ..protocol.verdicts import Blame, Cause
from .approximations import approximating
from .proposals import Decoded, propose, propose_in_batches
from .quantisation.simulate_quantisation import rounding_activations
from .shared_passes import for_each, require_room, room_for
from .shared_text import along_the_longest, as_a_tree, is_a_small_tree, may_share_batches
from .text_tree import TextTree


class Prompt(NamedTuple):
    """What a model is given."""

    ids: list[int]
    medium: Medium | None = None


def encode(loaded: LoadedModel, text: str, steps: int) -> list[int]:
    """The ids of `text`, cut so that `steps` more tokens fit the model."""
    ids = [int(token) for token in loaded.tokenizer(text)["input_ids"]]
    if not ids:
        raise Refusal(
            "The tokenizer turns text into no tokens, so its files are probably missing: set "
            "`tokenizer` on the model.",
            cause=Cause.TOKENIZER_CONTRACT,
            blame=Blame.MODEL,
        )
    limit = max_positions(loaded)
    return ids if limit is None else ids[: max(1, limit - steps)]


def prompt_of(loaded: LoadedModel, text: str, steps: int, given: Medium | None = None) -> Prompt:
    """With an image or an audio, if the model takes one."""
    medium = loaded.inputs.medium_for(text, given)
    ids = encode(loaded, text, steps)
    whole = loaded.inputs.prompt(ids, medium)
    if len(whole) > len(ids) and len(whole) + steps > (max_positions(loaded) or math.inf):
        whole = loaded.inputs.prompt(encode(loaded, text, steps + len(whole) - len(ids)), medium)
    return Prompt(whole, medium)


def last_scores(
    loaded: LoadedModel, prompt: Prompt, replies: list[list[int]], count: int
) -> torch.Tensor:
    """The scores at the last `count` positions after each reply, from one forward pass."""
    model, inputs = loaded.model, loaded.inputs
    arguments = {k: loaded.tensor(v) for k, v in inputs.for_forward(prompt.ids, replies).items()}
    ids = next(iter(arguments.values()))
    arguments.update(
        inputs.besides_ids(model, ids, [prompt.medium] * len(ids) if prompt.medium else [])
    )
    if "input_ids" in arguments and takes(model, "attention_mask"):
        arguments["attention_mask"] = torch.ones_like(ids)
    if takes(model, "logits_to_keep"):
        arguments["logits_to_keep"] = count
    with torch.no_grad():
        output = model(use_cache=False, return_dict=True, **arguments)
    return on_host(output.logits[:, -count:])


def in_one_pass(loaded: LoadedModel, prompt: Prompt, tokens: list[int]) -> torch.Tensor:
    return last_scores(loaded, prompt, [tokens[:-1]], len(tokens))[0]


def _prefix_by_prefix(
    loaded: LoadedModel, prompt: Prompt, tokens: list[int], steps: int
) -> tuple[list[int], torch.Tensor]:
    """Follows `tokens`, and past their end the best token, for `steps` steps."""
    tokens, scores = list(tokens), []
    countdown = Countdown("one pass for each prefix", steps)
    for step in range(steps):
        scores.append(last_scores(loaded, prompt, [tokens[:step]], 1)[0, 0])
        if step == len(tokens):
            tokens.append(int(scores[-1].argmax()))
        countdown.advance()
    return tokens, torch.stack(scores)


def finite_trace(scores: torch.Tensor, watched: np.ndarray, name: str) -> Trace:
    trace = summarise(scores, watched)
    if trace.invalid.any() or not np.isfinite(trace.logits).all():
        raise Refusal(
            f"The model's own scores on {name} are not finite in fp32 on the CPU, so it has no "
            "true answer: check the checkpoint.",
            cause=Cause.NON_FINITE,
            blame=Blame.MODEL,
        )
    return trace


def true_path(
    loaded: LoadedModel,
    name: str,
    prompt: Prompt,
    tokens: list[int],
    stepwise: list[torch.Tensor],
    greedy_steps: int = 0,
) -> TruePath:
    """The truth along `tokens`, which a decoder chose while seeing the scores `stepwise`.

    One pass gives every step. Where it disagrees with the decoder, either the model is not the
    same at every length or its cache is at fault, and one pass for each prefix settles it. With
    `greedy_steps`, that also chooses the tokens anew.
    """
    if path := confirmed_path(loaded, name, prompt, Decoded(tokens, stepwise)):
        return path
    steps = greedy_steps or len(tokens)
    chosen, scores = _prefix_by_prefix(loaded, prompt, [] if greedy_steps else tokens, steps)
    routing = None
    if routes(loaded.text_config.to_dict()):
        with recording_routing(loaded, len(prompt.ids) + steps - 1) as routing:
            in_one_pass(loaded, prompt, chosen)
    cache_agrees = chosen == tokens and agree(scores, torch.stack(stepwise))
    path = _path(name, prompt, chosen, scores, routing)
    return replace(path, in_one_pass=False, cache_agrees=cache_agrees)


def confirmed_path(
    loaded: LoadedModel, name: str, prompt: Prompt, decoded: Decoded
) -> TruePath | None:
    """The truth from one pass, if that pass gives the decoder's scores."""
    if not (tokens := decoded.tokens):
        return None
    with recording_routing(loaded, len(prompt.ids) + len(tokens) - 1) as routing:
        scores = in_one_pass(loaded, prompt, tokens)
    is_confirmed = agree(scores, torch.stack(decoded.scores))
    return _path(name, prompt, tokens, scores, routing) if is_confirmed else None


def _path(
    name: str,
    prompt: Prompt,
    tokens: list[int],
    scores: torch.Tensor,
    routing: list[RouterChoices] | None = None,
) -> TruePath:
    watched = top_tokens(scores)
    return TruePath(
        name=name,
        prompt=prompt.ids,
        medium=prompt.medium,
        tokens=tokens,
        watched=watched,
        trace=finite_trace(scores, watched, name),
        routing_margins=None if routing is None else smallest_margins(routing, len(tokens)),
        routing=routing,
    )


def greedy_path(loaded: LoadedModel, name: str, prompt: Prompt, steps: int) -> TruePath:
    with room_for(loaded, len(prompt.ids) + steps):
        (proposed,) = propose(loaded, name, [prompt.ids], steps, prompt.medium)
        return true_path(loaded, name, prompt, *proposed, greedy_steps=steps)


def greedy_paths(loaded: LoadedModel, prompts: dict[str, Prompt], steps: int) -> list[TruePath]:
    require_room(loaded, max((len(each.ids) for each in prompts.values()), default=0) + steps)
    found: dict[str, TruePath] = {}
    if (
        len(prompts) > 1
        and may_share_batches(loaded)
        and not any(p.medium for p in prompts.values())
    ):
        found = _with_shared_work(loaded, {name: each.ids for name, each in prompts.items()}, steps)
    rest = [name for name in prompts if name not in found]
    alone = for_each(loaded, lambda own, name: greedy_path(own, name, prompts[name], steps), rest)
    found.update(zip(rest, alone))
    return [found[name] for name in prompts]


def _with_shared_work(
    loaded: LoadedModel, prompts: dict[str, list[int]], steps: int
) -> dict[str, TruePath]:
    """The paths for which shared batches and passes are seen to be right.

    The longest is decoded alone, and gets a plain pass. Unless those agree, nothing is shared.
    """

    def of_one_pass(shared: dict[str, Decoded]) -> dict[str, TruePath]:
        return {
            name: replace(
                _path(name, Prompt(prompts[name]), tokens, torch.stack(scores)),
                shares_a_pass=len(shared) > 1 or None,
            )
            for name, (tokens, scores) in shared.items()
        }

    longest = max(prompts, key=lambda name: len(prompts[name]))
    (first,) = propose(loaded, longest, [prompts[longest]], steps)
    is_tree = is_a_small_tree(loaded, prompts, steps)
    found: dict[str, TruePath] = {}
    if not is_tree:
        found = of_one_pass(along_the_longest(loaded, prompts, longest, first))
    if not found:
        found = {longest: true_path(loaded, longest, Prompt(prompts[longest]), *first, steps)}
    if not found[longest].in_one_pass:
        return found

    rest = {name: ids for name, ids in prompts.items() if name not in found}
    proposed: Iterable[tuple[str, Decoded]] = propose_in_batches(loaded, rest, steps)
    if is_tree:
        proposed = list(proposed)
        if shared := as_a_tree(loaded, prompts, {longest: first, **dict(proposed)}):
            return of_one_pass(shared)
    for name, decoded in proposed:
        if path := confirmed_path(loaded, name, Prompt(prompts[name]), decoded):
            found[name] = path
    return found


@handles_with_model(TrueContinuations)
def true_continuations(
    loaded: LoadedModel, prompts: dict[str, str], steps: int, medium: Medium | None = None
) -> Continuations:
    named = {f"prompt '{k}'": prompt_of(loaded, text, steps, medium) for k, text in prompts.items()}
    paths = greedy_paths(loaded, named, steps)
    return Continuations(paths=paths, eos=loaded.eos_ids, rope_switch=rope_switch(loaded))


@handles_with_model(TrueAfter)
def true_after(loaded: LoadedModel, prompts: dict[str, list[int]], steps: int) -> Truth:
    return Truth(greedy_paths(loaded, {name: Prompt(ids) for name, ids in prompts.items()}, steps))


def why_no_plain_text(loaded: LoadedModel) -> str | None:
    """For the checks that feed a decoder text of their own length."""
    kind = loaded.inputs.kind
    return f"the check is for decoder-only models, not {kind} ones" if kind.has_encoder else None


@handles_with_model(Complete)
def complete(loaded: LoadedModel, text: str, max_new_tokens: int) -> str:
    prompt, medium = prompt_of(loaded, text, max_new_tokens)
    sequence = generate(loaded, prompt, max_new_tokens, medium=medium)
    return text_after(loaded.tokenizer, prompt, sequence[len(prompt) :])


@handles_with_model(TryOut)
def try_out(loaded: LoadedModel) -> Sequence:
    with ignoring_eos(loaded):
        return Sequence(tokens=generate(loaded, [5, 6, 7, 8], max_new_tokens=3))


@handles_with_model(Control)
def control(loaded: LoadedModel, paths: list[TruePath], kv_cache: str | None = None) -> list[Trace]:
    sharing = [path for path in paths if path.shares_a_pass]
    others = [path for path in paths if not path.shares_a_pass]
    with rounding_activations(loaded, kv_cache):
        shared = iter(_shared_control(loaded, sharing) if sharing else ())
        alone = iter(for_each(loaded, _control_along, others))
    return [next(shared if path.shares_a_pass else alone) for path in paths]


def _shared_control(loaded: LoadedModel, paths: list[TruePath]) -> list[Trace]:
    tree = TextTree((path.prompt, path.tokens) for path in paths)
    with room_for(loaded, len(tree)), approximating(loaded):
        progress(f"{len(paths)} prompts in one pass")
        scores = tree.scores(loaded)
    return [summarise(rows, path.watched) for rows, path in zip(scores, paths)]


def _control_along(loaded: LoadedModel, path: TruePath) -> Trace:
    prompt, tokens = Prompt(path.prompt, path.medium), path.tokens
    with room_for(loaded, len(prompt.ids) + len(tokens)), approximating(loaded):
        progress(path.name)
        if path.in_one_pass:
            scores = in_one_pass(loaded, prompt, tokens)
        else:
            _, scores = _prefix_by_prefix(loaded, prompt, tokens, len(tokens))
    return summarise(scores, path.watched)
