"""Have a server score a passage: as one prompt if it can, else with a request for each token."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from ...protocol.decoding import ForcedPath, Observed
from ...protocol.replies import EngineKind, Wanted
from ...protocol.verdicts import Evidence
from ..engines.base import Engine, choices, complaining
from ..engines.http import RequestRejected, unusable
from ..engines.passages import best_of, first_steps, scored
from ..engines.tops import Top
from .abilities import Abilities
from .api import Reply, prompt_mismatch

_UNCACHED_STEPS = 16  # of a passage, where each one costs a whole prefill
_FEW = (
    f"Only the first {_UNCACHED_STEPS} positions of each passage were scored, because the server "
    "gives no scores of a prompt and reports no use of a prefix cache."
)


def score_passage(
    engine: Engine, can: Abilities, path: ForcedPath, force: Callable[[ForcedPath], Observed]
) -> Observed:
    if can.flaw or not (can.evidence == Evidence.LOGITS or can.replies):
        found = force(first_steps(path, _UNCACHED_STEPS))
        return replace(found, gaps=[_FEW, *found.gaps])
    asked = can.dialect.asking.get("logprobs", 0)
    if asked and engine.engine_kind is EngineKind.VLLM and (tops := _of_prompt(can, path, asked)):
        return scored(engine, path, tops, can.width, asked)
    replies: list[Reply] = []
    for step in range(len(path.tokens)):
        prompt = path.prompt + path.tokens[:step]
        if step == _UNCACHED_STEPS and not _caches(engine, replies[-1], prompt):
            break
        wanted = Wanted(prompt, 1, scores=asked, stops=True)
        replies.append(can.dialect.ask(wanted, **can.steering))
        if complaint := prompt_mismatch(replies[-1], prompt):
            return complaining(path, Evidence.TOKENS, complaint)
    if asked:
        found = scored(engine, path, [reply.top for reply in replies], can.width, asked)
    else:  # some servers leave out the token that ends a turn
        found = choices(path, [(each.tokens or [-1])[0] for each in replies], Evidence.TOKENS)
        found = replace(found, unseen=[at for at, each in enumerate(replies) if not each.tokens])
    return replace(found, gaps=[_FEW] * (len(replies) < len(path.tokens)))


def _caches(engine: Engine, reply: Reply, prompt: list[int]) -> bool:
    if reply.cached is None:  # these cache by default, but report it only if a flag says so
        return engine.engine_kind in (EngineKind.VLLM, EngineKind.SGLANG)
    return 2 * reply.cached > len(prompt)


def _of_prompt(can: Abilities, path: ForcedPath, asked: int) -> list[Top]:
    """From vLLM's `prompt_logprobs`. Empty if this build refuses or ignores that field."""
    api, ids = can.dialect.api, path.prompt + path.tokens
    body = {"model": api.model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": asked}
    try:
        reply = api.client.ask("/completions", {**body, **api.settings})
    except RequestRejected:
        return []
    try:
        if not (given := reply["choices"][0].get("prompt_logprobs")):
            return []
        if len(given) != len(ids):
            raise unusable(f"scores {len(given)} tokens of a prompt of {len(ids)}")
        return [
            best_of([(int(token), float(each["logprob"])) for token, each in top.items()], asked)
            for top in given[len(path.prompt) :]
        ]
    except (LookupError, TypeError, ValueError, AttributeError):
        raise unusable("holds `prompt_logprobs` that are not scores by token id") from None
