"""The routes on which a server shows its tokenizer and the prompts of its chat template."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import cached_property
from typing import Any

from ....checks.spelling import true_spelling
from ....model.tokenizing import decode_exactly
from ....protocol.decoding import ForcedPath
from ....protocol.exchanges import CHAT, COMPLETIONS, ApiRequest, Exchange
from ....protocol.frames import Refusal
from ....protocol.records import Settings
from ....protocol.templates import ChatPrompt, ScoredChat, ShownPrompt
from ....protocol.tokenizer import Spelling
from ...engines.base import Engine
from ...engines.http import Client, RequestRejected, ServerError, unusable
from ...engines.logprobs import scores_along
from ...engines.tops import tops_of
from .. import exchanges
from ..api import Api, OllamaApi

_RENDERED_FIELDS = ("messages", "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort")
_CHAT_LOGPROBS = 20  # the most that OpenAI's API allows
# A gateway may answer an unknown route with a page, or with 403.
_NO_ROUTE = (RequestRejected, ServerError, Refusal)


class TextRoutes:
    """llama-server has routes of its own. SGLang's tokenizer has those of vLLM."""

    def __init__(self, engine: Engine, client: Client, api: Api, is_llama: bool) -> None:
        self._engine, self._client, self._api, self._is_llama = engine, client, api, is_llama

    def spell(self, strings: list[str], as_prompt: bool, takes_prompts: bool) -> Spelling:
        """A tokenizer splits at a special token first, so each string is encoded on its own."""
        tokenizer = self._engine.tokenizer
        text = (tokenizer.eos_token or "\n").join(strings)
        found, own_ids = true_spelling(tokenizer, text)
        if self._has_tokenizer:
            encoding = self._encoding(text)
            found = replace(found, ids=self._ids(encoding), encoded_by=encoding)
            decoding = self._request("/detokenize", tokens=own_ids)
            with contextlib.suppress(RequestRejected):
                reply = self._ask(decoding)
                decoded = reply.get("content", reply.get("prompt", reply.get("text")))
                found = replace(found, decoded=decoded, decoded_by=decoding)
        if takes_prompts and (as_prompt or not self._has_tokenizer):
            if isinstance(self._api, OllamaApi):  # its /completions adds the chat template
                return replace(found, count=self._api.complete(text, 1).prompt_length or None)
            answer = self._one_step(ApiRequest("the text", COMPLETIONS, {"prompt": text}))
            count = answer.usage.prompt_tokens if answer.usage else None
            found = replace(found, count=count or None, counted_by=answer.request)
        return found

    def show_prompt(self, request: ApiRequest) -> ShownPrompt:
        shown = ShownPrompt(self._one_step(request))
        if shown.answer.error or not self._has_tokenizer:
            return shown
        body = {key: value for key, value in request.body.items() if key in _RENDERED_FIELDS}
        asked = self._request("/apply-template" if self._is_llama else "/tokenize", **body)
        asked = replace(asked, name=request.name, private=request.private)
        with contextlib.suppress(*_NO_ROUTE):
            text = tokenizing = None
            if self._is_llama:
                text = str(self._ask(asked).get("prompt"))
                tokenizing = replace(self._encoding(text), name=asked.name, private=asked.private)
            ids = self._ids(tokenizing or asked)
            prompt = ChatPrompt(ids, decode_exactly(self._engine.tokenizer, ids))
            return ShownPrompt(shown.answer, prompt, asked, text, tokenizing)
        return shown

    def score_chat(self, request: ApiRequest, path: ForcedPath) -> ScoredChat | None:
        usual = {"model": self._api.model, **self._api.settings, "max_tokens": 1}
        asked = request.whole().having(**usual, logprobs=True, top_logprobs=_CHAT_LOGPROBS)
        try:
            tops = tops_of(self._client.ask(CHAT, asked.body)["choices"][0])[:1]
        except (RequestRejected, ServerError, LookupError):
            return None
        if not tops or len(tops[0]) < _CHAT_LOGPROBS:
            return None
        step = scores_along(self._engine, path, tops, _CHAT_LOGPROBS // 2, _CHAT_LOGPROBS)
        return ScoredChat(asked, step)

    def _one_step(self, request: ApiRequest) -> Exchange:
        limit = "max_completion_tokens" if "max_completion_tokens" in request.body else "max_tokens"
        asked = request.whole().having(**{limit: 1})
        if self._is_llama:  # it answers 500 to a reply that is part of a character
            letter = self._engine.tokenizer.encode("a", add_special_tokens=False)[-1]
            asked = asked.having(logit_bias={str(letter): 100})
        api = self._api
        return exchanges.send(self._client, api.model, api.settings, [asked], False)[0]

    @cached_property
    def _has_tokenizer(self) -> bool:
        with contextlib.suppress(*_NO_ROUTE):
            return bool(self._ids(self._encoding("a")))
        return False

    def _encoding(self, text: str) -> ApiRequest:
        if self._is_llama:
            return self._request("/tokenize", content=text, add_special=True)
        return self._request("/tokenize", prompt=text)

    def _request(self, route: str, **body: Any) -> ApiRequest:
        return ApiRequest("the text", route, {"model": self._api.model, **body}, is_above_v1=True)

    def _ask(self, request: ApiRequest) -> Settings:
        return self._client.above("/v1").ask(request.route, request.body)

    def _ids(self, request: ApiRequest) -> list[int]:
        ids = self._ask(request).get("tokens")
        if not (isinstance(ids, list) and all(type(each) is int and each >= 0 for each in ids)):
            raise unusable(f"to {request.route} holds no token ids")
        return ids
