"""How each kind of server is asked for a free reply to a prompt of ids."""

from __future__ import annotations

import json
from typing import Any

from ...protocol.records import Settings
from ...protocol.replies import EngineKind, FreeReply, ReplyAbilities, SamplerStage, Wanted
from ..engines.http import unusable
from ..engines.replies import Written, new_salt
from ..engines.samplers import PENALTIES, SGLANG, VLLM
from ..engines.tops import Top, tops_of
from .api import Api, Reply, counts_in, prompt_mismatch

_KNOWN = {EngineKind.VLLM: VLLM, EngineKind.SGLANG: SGLANG}
_UNKNOWN = ReplyAbilities([SamplerStage.TEMPERATURE], may_stop=True)
# Each is sent only to a server that takes it. Most servers ignore a field that they do not know.
OPTIONAL_FIELDS: Settings = {
    "return_token_ids": True,
    "return_spec_tokens_details": True,  # SGLang
    "ignore_eos": True,
    "cache_salt": "salt",  # vLLM and SGLang
    "cache_prompt": False,  # llama.cpp
    "top_k": -1,  # these two turn off cuts that a server of an unknown kind may make by default
    "min_p": 0.0,
}


class Dialect:
    """OpenAI's route for completions, with the fields that vLLM and SGLang have added."""

    def __init__(self, api: Api, kind: EngineKind, takes: set[str]) -> None:
        self.api = api
        self.takes = takes
        self.can = _KNOWN.get(kind, _UNKNOWN)
        self.asking: Settings = {}  # the fields that ask for as many scores as it gives

    @property
    def most_asked(self) -> int:
        return int(self.asking.get("logprobs", 0))

    def write(self, wanted: Wanted, is_streamed: bool = False) -> Written:
        reply = self.ask(wanted, stream=True) if is_streamed else self.ask(wanted)
        tokens, tops = reply.tokens or [], reply.tops
        if len(tops) not in (len(tokens), reply.length or wanted.steps):
            tops = []  # some are lost, so the others' steps are unknown
        counts = reply.cached, reply.drafted, reply.accepted
        said = FreeReply(tokens, None, *counts, prompt_mismatch(reply, wanted.prompt))
        return Written(said, tops, reply.stopped, has_ids=reply.tokens is not None)

    def ask(self, wanted: Wanted, stream: bool = False, **more: Any) -> Reply:
        send = self.api.streamed if stream else self.api.complete
        return send(wanted.prompt, wanted.steps, **{**self.fields(wanted), **more})

    def fields(self, wanted: Wanted) -> Settings:
        """For OpenAI's route, besides the prompt and the budget."""
        optional = {
            **OPTIONAL_FIELDS,
            "ignore_eos": not wanted.stops,
            "cache_salt": None if wanted.use_cache else new_salt(),
            "cache_prompt": None if wanted.use_cache else False,
        }
        fields = {key: value for key, value in optional.items() if key in self.takes}
        if wanted.scores and self.asking:
            fields.update(self.asking, logprobs=min(wanted.scores, self.most_asked))
        if (sampler := wanted.sampler) and self.can is _UNKNOWN:
            fields.update(temperature=sampler.temperature, top_p=1.0, seed=wanted.seed)
        elif sampler:
            fields.update(vars(sampler), top_k=sampler.top_k or -1, seed=wanted.seed)
        return {key: value for key, value in fields.items() if value is not None}

    def reply_fields(self, wanted: Wanted) -> Settings:
        """For the route on which whole replies are asked for."""
        return self.fields(wanted)


# llama-server parses even a plain completion, and answers 500 if that is not valid UTF-8. We need
# only the ids, so we hand it a parser that reads nothing.
NO_PARSER = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}
_LLAMA_NEUTRAL = {"top_n_sigma": -1.0, "dynatemp_range": 0.0, "mirostat": 0, "min_keep": 0}
_LLAMA_STAGES = {  # in its default order
    "penalties": PENALTIES,
    "top_k": [SamplerStage.TOP_K],
    "top_p": [SamplerStage.TOP_P],
    "min_p": [SamplerStage.MIN_P],
    "temperature": [SamplerStage.TEMPERATURE],
}


class LlamaDialect(Dialect):
    """llama-server's own route, which alone returns every token's id."""

    def __init__(self, api: Api, probe: list[int], parser: Settings) -> None:
        super().__init__(api, EngineKind.LLAMA_SERVER, {"ignore_eos", "cache_prompt"})
        self._client, self._parser = api.client.above("/v1"), parser
        used = self._send(Wanted(probe, 1), {}).get("generation_settings") or {}
        # A sampler that the server's flags leave out keeps its place, so that its absence is seen.
        named = [name for name in used.get("samplers", []) if name in _LLAMA_STAGES]
        order = named if set(named) == set(_LLAMA_STAGES) else list(_LLAMA_STAGES)
        stages = [stage for name in order for stage in _LLAMA_STAGES[name]]
        # JSON writes a bias of -infinity as null.
        banned = [each["token"] for each in used.get("logit_bias", []) if each["bias"] is None]
        self.can = ReplyAbilities(stages, PENALTIES, banned=banned)

    def ask(self, wanted: Wanted, stream: bool = False, **more: Any) -> Reply:
        if stream:  # on the route that users stream from, since its own route's events lose ids too
            return super().ask(wanted, stream, **more, **self._parser)
        reply = self._send(wanted, more)
        try:
            tokens = [int(token) for token in reply["tokens"]]
            shown = reply.get("completion_probabilities") or []
            tops = tops_of({"logprobs": {"content": shown}})
            return Reply(
                text=str(reply["content"]),
                stopped=reply.get("stop_type") != "limit",
                prompt_length=int(reply.get("tokens_evaluated") or 0),
                tops=_by_step(tokens, [each["id"] for each in shown], tops),
                tokens=tokens,
                **counts_in(reply),
            )
        except (LookupError, TypeError, ValueError, AttributeError):
            raise unusable("to /completion holds no token ids") from None

    def reply_fields(self, wanted: Wanted) -> Settings:
        fields = {"return_tokens": True, "ignore_eos": not wanted.stops, **self._parser}
        fields["n_probs"] = min(wanted.scores, self.most_asked)
        if not wanted.use_cache:
            fields["cache_prompt"] = False
        if wanted.sampler:
            fields.update(_LLAMA_NEUTRAL, **vars(wanted.sampler))
            fields["repeat_penalty"] = fields.pop("repetition_penalty")
            fields["repeat_last_n"] = len(wanted.prompt) + wanted.steps
            fields["seed"] = -1 if wanted.seed is None else wanted.seed
        return fields

    def _send(self, wanted: Wanted, more: Settings) -> Settings:
        body = {"model": self.api.model, "prompt": wanted.prompt, "n_predict": wanted.steps}
        settings = {**self.api.settings, **self.reply_fields(wanted), **more}
        return self._client.ask("/completion", {**body, **settings})


def _by_step(tokens: list[int], scored: list[int], tops: list[Top]) -> list[Top]:
    """llama-server leaves out the steps that end inside a character, so find the others' places.

    Where the same token stands at several steps that an entry could belong to, none gets it.
    """
    early = _places(tokens, scored)
    late = [len(tokens) - 1 - at for at in reversed(_places(tokens[::-1], scored[::-1]))]
    found = {at: top for at, other, top in zip(early, late, tops) if at == other}
    return [found.get(step, []) if len(early) == len(scored) else [] for step in range(len(tokens))]


def _places(tokens: list[int], scored: list[int]) -> list[int]:
    places: list[int] = []
    for step, token in enumerate(tokens):
        if scored[len(places) : len(places) + 1] == [token]:
            places.append(step)
    return places
