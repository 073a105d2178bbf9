"""Find the paths whose truth one pass can give together. Each function measures that it does."""

from __future__ import annotations

import torch

from ..model.kinds import takes
from ..model.limits import rope_switch
from ..model.loaded import LoadedModel
from ..model.routing import routes
from ..model.traces import agree
from ..protocol.loading import ModelKind
from .proposals import MOST_STEPS, MOST_TOKENS, Decoded, at_an_edge, propose
from .text_tree import TextTree

Prompts = dict[str, list[int]]


def may_share_batches(loaded: LoadedModel) -> bool:
    """A streamed model shares its passes in another way, and LongRoPE follows the longest row."""
    return loaded.inputs.kind is ModelKind.TEXT and not (loaded.stream or rope_switch(loaded))


def _may_share_a_pass(loaded: LoadedModel) -> bool:
    """A router may weigh all the tokens of a pass, and its choices are recorded for each path."""
    return may_share_batches(loaded) and not routes(loaded.text_config.to_dict())


def may_take_branches(loaded: LoadedModel) -> bool:
    return _may_share_a_pass(loaded) and takes(loaded.model, "position_ids")


def along_the_longest(
    loaded: LoadedModel, prompts: Prompts, longest: str, proposed: Decoded
) -> dict[str, Decoded]:
    """The longest path, and those whose greedy reply is the longest prompt's own next tokens.

    The longest and the shortest of them are also decoded with a cache, and so is any at an edge.
    That shows a wrong cache, and a model that changes with the length.
    """
    text, steps = prompts[longest], len(proposed.tokens)
    guesses = {
        name: text[len(ids) : len(ids) + steps]
        for name, ids in prompts.items()
        if len(ids) + steps <= len(text) and ids == text[: len(ids)]
    }
    if not (steps and guesses and _may_share_a_pass(loaded)):
        return {}
    found = _in_one_pass(loaded, prompts, {**guesses, longest: proposed.tokens})
    if not (found and _confirms(found[longest], proposed)):
        return {}
    following = [name for name in guesses if _best(found[name]) == guesses[name]]
    following.sort(key=lambda name: len(prompts[name]))
    edges = at_an_edge(loaded, prompts, steps)
    for name in following:
        if name == following[0] or name in edges:
            (decoded,) = propose(loaded, name, [prompts[name]], steps)
            if not _confirms(found[name], decoded):
                return {longest: found[longest]}
    return {name: found[name] for name in (*following, longest)}


def is_a_small_tree(loaded: LoadedModel, prompts: Prompts, steps: int) -> bool:
    """Whether one pass with branches fits the memory, and saves at least half of the tokens."""
    size = len(TextTree((ids, [0]) for ids in prompts.values())) + len(prompts) * (steps - 1)
    return (
        may_take_branches(loaded)
        and len(prompts) * steps <= MOST_STEPS
        and size <= min(MOST_TOKENS, sum(map(len, prompts.values())) / 2)
    )


def as_a_tree(
    loaded: LoadedModel, prompts: Prompts, proposed: dict[str, Decoded]
) -> dict[str, Decoded]:
    """All the paths, if each has the scores that cached decoding gave it. Otherwise none."""
    if not all(each.tokens for each in proposed.values()):
        return {}
    found = _in_one_pass(loaded, prompts, {name: each.tokens for name, each in proposed.items()})
    return found if all(_confirms(found[name], proposed[name]) for name in found) else {}


def _in_one_pass(loaded: LoadedModel, prompts: Prompts, replies: Prompts) -> dict[str, Decoded]:
    try:
        scores = TextTree((prompts[name], reply) for name, reply in replies.items()).scores(loaded)
    except Exception:  # the model takes no such arguments, so each path gets a pass of its own
        return {}
    return {name: Decoded(replies[name], list(rows)) for name, rows in zip(replies, scores)}


def _best(path: Decoded) -> list[int]:
    return [int(row.argmax()) for row in path.scores]


def _confirms(truth: Decoded, proposed: Decoded) -> bool:
    is_same_reply = truth.tokens == proposed.tokens
    return is_same_reply and agree(torch.stack(truth.scores), torch.stack(proposed.scores))
