"""The reference and the control: forward passes on the CPU with no cache and no padding."""

from __future__ import annotations

import math
import traceback
from typing import NamedTuple

import numpy as np
import torch

from ..model.generation import Recorder, call_generate, generate, ignoring_eos
from ..model.kinds import takes
from ..model.limits import max_positions, rope_switch
from ..model.loaded import LoadedModel
from ..model.routing import recording_routing, smallest_margins
from ..model.tokenizing import text_after
from ..model.traces import on_host, summarise, top_tokens
from ..protocol.channel import Countdown, progress
from ..protocol.decoding import Complete, Trace
from ..protocol.dtypes import fp32_floor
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
from .quantisation.simulate_quantisation import rounding_activations
from .shared_passes import for_each, require_room, room_for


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
    for step in range(steps):
        progress(f"one pass for each prefix, {step + 1} of {steps}")
        scores.append(last_scores(loaded, prompt, [tokens[:step]], 1)[0, 0])
        if step == len(tokens):
            tokens.append(int(scores[-1].argmax()))
    return tokens, torch.stack(scores)


def agree(scores: torch.Tensor, others: torch.Tensor) -> bool:
    """Whether two fp32 computations differ by no more than the oracle's floor at any step."""
    if scores.shape != others.shape:
        return False
    watched = torch.tensor(top_tokens(scores))
    top = scores.gather(1, watched)
    difference = (top - others.gather(1, watched)).std(1)
    floors = map(fp32_floor, top.std(1).tolist(), top.abs().mean(1).tolist())
    return bool((difference <= torch.tensor(list(floors))).all())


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
    routing = None
    is_one_pass = cache_agrees = False
    if tokens:
        with recording_routing(loaded, len(prompt.ids) + len(tokens) - 1) as routing:
            scores = in_one_pass(loaded, prompt, tokens)
        decoded = torch.stack(stepwise)
        is_one_pass = cache_agrees = agree(scores, decoded)
    if not is_one_pass:
        steps = greedy_steps or len(tokens)
        chosen, scores = _prefix_by_prefix(loaded, prompt, [] if greedy_steps else tokens, steps)
        cache_agrees = chosen == tokens and agree(scores, decoded)
        tokens = chosen
        with recording_routing(loaded, len(prompt.ids) + steps - 1) as routing:
            in_one_pass(loaded, prompt, tokens)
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
        in_one_pass=is_one_pass,
        cache_agrees=cache_agrees,
    )


class _Proposer(Recorder):
    """Records the steps of cached decoding, and tells how far it has come."""

    def __init__(self, name: str, steps: int) -> None:
        super().__init__()
        self._name, self._total = name, steps

    def steer(self, step: int, scores: torch.Tensor) -> torch.Tensor:
        if not step:  # the prefill says little of the time that a step takes
            self._countdown = Countdown(self._name, self._total)
        else:
            self._countdown.advance()
        return scores


def greedy_path(loaded: LoadedModel, name: str, prompt: Prompt, steps: int) -> TruePath:
    ids, medium = prompt
    with room_for(loaded, len(ids) + steps):
        progress(name)
        recorder = _Proposer(name, steps)
        try:
            with ignoring_eos(loaded):
                output = call_generate(loaded, [ids], recorder, [medium], max_new_tokens=steps)
            tokens = output[0, len(ids) :].tolist()
        except Exception:  # cached decoding only proposes the tokens: the truth stands without it
            traceback.print_exc()
            tokens = []
        if not len(tokens) == len(recorder.steps) == steps:
            tokens = []
        return true_path(loaded, name, prompt, tokens, recorder.row(0), greedy_steps=steps)


def greedy_paths(loaded: LoadedModel, prompts: dict[str, Prompt], steps: int) -> list[TruePath]:
    require_room(loaded, max((len(each.ids) for each in prompts.values()), default=0) + steps)
    return for_each(loaded, lambda own, name: greedy_path(own, name, prompts[name], steps), prompts)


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
    with rounding_activations(loaded, kv_cache):
        return for_each(loaded, _control_along, paths)


def _control_along(loaded: LoadedModel, path: TruePath) -> Trace:
    prompt, tokens = Prompt(path.prompt, path.medium), path.tokens
    with room_for(loaded, len(prompt.ids) + len(tokens)), approximating(loaded):
        progress(path.name)
        if path.in_one_pass:
            scores = in_one_pass(loaded, prompt, tokens)
        else:
            _, scores = _prefix_by_prefix(loaded, prompt, tokens, len(tokens))
    return summarise(scores, path.watched)
