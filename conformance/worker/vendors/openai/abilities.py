"""Find out, by asking, which settings a server takes and what evidence it gives."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

from ...protocol.records import Settings
from ...protocol.replies import EngineKind, ReplyAbilities, Wanted
from ...protocol.verdicts import Evidence
from ..engines.http import RequestRejected, ServerError
from ..engines.tops import Flaw, Top, flaw_in
from .api import Api, OllamaApi, Reply
from .dialects import NO_PARSER, OPTIONAL_FIELDS, Dialect, LlamaDialect

_TEXT, _LONGER_TEXT = "The capital of France is", "Once upon a time, in a town by the sea, lived a"
# What can change a greedy choice. Servers fill these in from the checkpoint or their own defaults.
_NEUTRAL = {
    "repetition_penalty": 1.0,  # vLLM and SGLang
    "repeat_penalty": 1.0,  # llama.cpp and Ollama
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "typical_p": 1.0,
    "dry_multiplier": 0.0,
    "xtc_probability": 0.0,
}
_FEWEST_LOGPROBS = 10  # we judge half as many, so that rounding cannot push one off the list
_IDS = {"return_tokens_as_token_ids": True}
# From the most informative to the least. llama.cpp has no cap; vLLM's is 20.
_WAYS_TO_ASK: list[Settings] = [
    {"logprobs": count, **ids} for ids in (_IDS, {}) for count in (128, 20, _FEWEST_LOGPROBS)
]
_OWNERS = {
    "llamacpp": EngineKind.LLAMA_SERVER,
    "vllm": EngineKind.VLLM,
    "sglang": EngineKind.SGLANG,
}
_SHORTEST_TEMPLATE = 3  # a token or two more is a BOS or an EOS


@dataclass(frozen=True)
class Abilities:
    """The best evidence that a server gives, and how to ask for it."""

    evidence: Evidence
    why: str
    dialect: Dialect
    replies: ReplyAbilities | None = None  # None if it returns no token ids
    steering: Settings = field(default_factory=dict)  # makes one step end on a whole character
    width: int = 0  # how many scores of a step are judged
    wraps_prompts: bool = False
    flaw: Flaw | None = None  # what was wrong with the first scores that it gave


def neutral_api(api: Api) -> Api:
    """The API that gives plain greedy decoding, as far as this server has one."""
    plain = api.complete(_TEXT, 1)  # an error here is the cell's fault, not a missing feature
    if plain.is_ollama:
        native = OllamaApi(api.client.above("/v1"), api.model)
        native.settings.update(repeat_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0)
        try:
            native.complete(_TEXT, 1)
        except RequestRejected:  # a gateway may pass on /v1 alone
            pass
        else:
            return native
    api.settings.update(_taken(api, _NEUTRAL))
    return api


def _taken(api: Api, fields: Settings) -> Settings:
    """A strict server rejects other servers' fields, so then each is tried alone."""
    if _if_taken(api, _TEXT, **fields):
        return fields
    return {key: value for key, value in fields.items() if _if_taken(api, _TEXT, **{key: value})}


def kind_of(models: list[Settings]) -> EngineKind:
    """Servers name themselves as the owner of the models that they list."""
    return _OWNERS.get(str(models[0].get("owned_by")) if models else "", EngineKind.OTHER)


def abilities_of(api: Api, kind: EngineKind, tokenizer: Any) -> Abilities:
    if isinstance(api, OllamaApi):
        why = "with text alone, through Ollama's own routes"
        return Abilities(Evidence.TEXT, why, Dialect(api, kind, set()))
    ids = [int(token) for token in tokenizer(_TEXT)["input_ids"]]
    to_ids = _if_taken(api, ids)
    dialect = _dialect(api, kind, ids)
    if not (to_ids and to_ids.prompt_length == len(ids)) and _wraps_prompts(api, tokenizer):
        why = "but puts every prompt in its chat template, so only `chat` can be judged"
        return Abilities(Evidence.TEXT, why, dialect, wraps_prompts=True)
    if not to_ids:
        return Abilities(Evidence.TEXT, "with text alone: it takes no token ids", dialect)
    replies = dialect.can if dialect.ask(Wanted(ids, 1)).tokens else None
    # llama.cpp loses the scores of a step that ends inside a character, so steer to a letter.
    letter = {"logit_bias": {str(tokenizer.encode("a", add_special_tokens=False)[-1]): 100}}
    steering = letter if kind is EngineKind.LLAMA_SERVER else {}
    for asking in _WAYS_TO_ASK:
        reply = _if_taken(api, ids, **asking, **steering)
        if not reply or not ((flaw := flaw_in(top := reply.top)) or len(top) >= _FEWEST_LOGPROBS):
            continue
        dialect.asking = asking
        if replies and isinstance(top[0][0], int):
            replies = replace(replies, most_scores=asking["logprobs"] if flaw else len(top))
        if flaw:
            why = f"but its log-probabilities {flaw.what}"
            return Abilities(Evidence.LOGITS, why, dialect, replies, flaw=flaw)
        why = f"with the log-probabilities of {len(top)} tokens a step"
        steering = steering or _if_unscored(api, ids, asking, letter, top)
        return Abilities(Evidence.LOGITS, why, dialect, replies, steering, len(top) // 2)
    why = "with tokens alone: its log-probabilities are refused, missing or too few"
    return Abilities(Evidence.TOKENS, why, dialect, replies)


def _dialect(api: Api, kind: EngineKind, ids: list[int]) -> Dialect:
    if kind is EngineKind.LLAMA_SERVER:
        with contextlib.suppress(RequestRejected, ServerError):  # a build may not take the parser
            return LlamaDialect(api, ids, NO_PARSER)
        with contextlib.suppress(RequestRejected):  # a gateway may hide the route
            return LlamaDialect(api, ids, {})
    return Dialect(api, kind, set(_taken(api, OPTIONAL_FIELDS)))


def _if_taken(api: Api, prompt: str | list[int], **more: Any) -> Reply | None:
    """None if unsupported. A 5xx can mean that too, unless the same request then succeeds."""
    try:
        return api.complete(prompt, 1, **more)
    except RequestRejected:
        return None
    except ServerError:
        api.complete(_TEXT, 1)  # raises if it is down altogether
        try:
            api.complete(prompt, 1, **more)
        except (RequestRejected, ServerError):
            return None
        raise


def _wraps_prompts(api: Api, tokenizer: Any) -> bool:
    """A template adds the same number of tokens to any prompt; another tokenizer would not."""
    texts = (_TEXT, _LONGER_TEXT)
    replies = [api.complete(text, 8) for text in texts]
    if all(reply.prompt_length for reply in replies):
        lengths = [len(tokenizer(text)["input_ids"]) for text in texts]
        added = [reply.prompt_length - length for reply, length in zip(replies, lengths)]
        return min(added) >= _SHORTEST_TEMPLATE and max(added) - min(added) <= 1
    try:  # with no count to go by: does it answer a prompt as it answers a user?
        answers = [api.chat([{"role": "user", "content": text}], 8).text for text in texts]
    except (RequestRejected, ServerError):  # as for a model with no template
        return False
    return answers == [reply.text for reply in replies] and answers[0] != answers[1]


def _if_unscored(api: Api, ids: list[int], asking: Settings, bias: Settings, top: Top) -> Settings:
    """The bias, if the server leaves it out of the scores that it reports."""
    reply = _if_taken(api, ids, **asking, **bias)
    if not reply or len(reply.top) < len(top) or flaw_in(reply.top):
        return {}
    before, after = (sorted(score for _, score in each)[-2] for each in (top, reply.top))
    return bias if abs(after - before) < 1 else {}
