"""Read a whole request for an engine in the worker's process, and put its reply as a server's."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...checks.plain_replies import prompt_ids
from ...protocol.exchanges import NOT_IMPLEMENTED, ApiRequest, Exchange, Usage


class Job(NamedTuple):
    """What every engine needs of a request. The reply is greedy."""

    request: ApiRequest
    prompt: list[int]
    bias: dict[int, float]

    @classmethod
    def of(cls, request: ApiRequest, tokenizer: Any) -> Job:
        bias = request.body.get("logit_bias") or {}
        prompt = prompt_ids(tokenizer, request)
        return cls(request, prompt, {int(token): float(by) for token, by in bias.items()})

    def answered(self, text: str, finish_reason: str, tokens: int) -> Exchange:
        usage = Usage(len(self.prompt), tokens)
        return Exchange(self.request, content=text, finish_reasons=[finish_reason], usage=usage)


def refusal(request: ApiRequest, engine: str, lacks: tuple[str, ...]) -> Exchange | None:
    """The answer to a request that sets one of the fields that the engine `lacks`."""
    field = next(filter(request.body.get, lacks), None)
    return Exchange(request, NOT_IMPLEMENTED, f"{engine} takes no `{field}`.") if field else None
