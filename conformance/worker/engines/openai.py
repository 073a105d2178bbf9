"""A model behind an OpenAI-compatible server, judged on the strongest evidence that it gives."""

from __future__ import annotations

import contextlib
from typing import Any

from ..channel import Refusal
from ..chat import Messages, conversation
from ..stacks.base import Stack
from .alignment import aligned, token_spelt
from .base import Engine, choices
from .http import Client, RequestRejected, ServerError, unusable
from .logprobs import Top, top_of, trace_of

_GREEDY = {"temperature": 0, "stream": False}
_FEWEST_LOGPROBS = 10  # we judge half as many, so that rounding cannot push one off the list
_IDS = {"return_tokens_as_token_ids": True}
# From the most telling to the least. llama.cpp has no cap; vLLM's is 20.
_WAYS_TO_ASK: list[dict[str, Any]] = [
    {"logprobs": count, **ids} for ids in (_IDS, {}) for count in (128, 20, _FEWEST_LOGPROBS)
]


class Server(Engine):
    def __init__(self, stack: Stack, files: dict[str, Any]) -> None:
        super().__init__(stack, files)
        self._client = Client(stack.options["url"], stack.options["api_key"])
        self._model = stack.options["model"] or self._only_model()
        self._asking: dict[str, Any] = {}
        self._width = 0
        self._evidence, self._why = self._strongest_evidence()

    def report(self) -> dict[str, Any]:
        summary = f"The server answers, {self._why}."
        return {**super().report(), "summary": summary, "asking": self._asking}

    def _only_model(self) -> str:
        try:
            served = [str(each["id"]) for each in self._client.ask("/models")["data"]]
        except (RequestRejected, LookupError, TypeError):
            served = []
        if len(served) != 1:
            raise Refusal(
                f"The server lists {', '.join(served[:5]) or 'no model'}: name one in "
                "`options.model`, and check that `url` ends where the API begins, as in /v1."
            )
        return served[0]

    def _strongest_evidence(self) -> tuple[str, str]:
        text = "The capital of France is"
        ids = [int(token) for token in self.tokenizer(text)["input_ids"]]
        self._complete(text, 1)  # a fault here is the cell's, and no limit of the API
        try:
            self._complete(ids, 1)
        except (RequestRejected, ServerError):
            return "text", "with text alone: it takes no token ids"
        for asking in _WAYS_TO_ASK:
            with contextlib.suppress(RequestRejected, ServerError):
                top = top_of(self._complete(ids, 1, **asking)[0])
                if len(top) < _FEWEST_LOGPROBS:
                    continue
                self._asking, self._width = (
                    {**asking, **self._bias(ids, asking, top)},
                    len(top) // 2,
                )
                return "logits", f"with the log-probabilities of {len(top)} tokens a step"
        return "tokens", "with tokens alone: its log-probabilities are missing, empty or too few"

    def _bias(self, ids: list[int], asking: dict[str, Any], top: Top) -> dict[str, Any]:
        """llama.cpp loses the scores of a step that ends inside a character, so steer to a letter.

        Only where that leaves the scores as they are.
        """
        letter = self.tokenizer.encode("a", add_special_tokens=False)[-1]
        bias = {"logit_bias": {str(letter): 100}}
        with contextlib.suppress(RequestRejected, ServerError):
            steered = top_of(self._complete(ids, 1, **asking, **bias)[0])
            if len(steered) >= len(top) and abs(steered[1][1] - top[1][1]) < 1:
                return bias
        return {}

    def _complete(self, prompt: Any, steps: int, **more: Any) -> tuple[dict[str, Any], int]:
        return self._ask("/completions", prompt=prompt, max_tokens=steps, **more)

    def _ask(self, route: str, **body: Any) -> tuple[dict[str, Any], int]:
        """The first choice, with its `text`, and the prompt's length if the server tells."""
        reply = self._client.ask(route, {"model": self._model, **_GREEDY, **body})
        try:
            choice = dict(reply["choices"][0])
            said = choice["message"]["content"] if "messages" in body else choice["text"]
            length = int((reply.get("usage") or {}).get("prompt_tokens") or 0)
        except (LookupError, TypeError, ValueError, AttributeError):
            raise unusable(f"to {route} holds no choice with a text") from None
        return {**choice, "text": str(said or "")}, length

    def complete(self, text: str, max_new_tokens: int) -> str:
        return str(self._complete(text, max_new_tokens)[0]["text"])

    def force(self, paths: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [self._force(path) for path in paths]

    def _force(self, path: dict[str, Any]) -> dict[str, Any]:
        if self._evidence == "text":
            return self.follow(path)
        prompt, tokens = path["prompt"], path["tokens"]
        steps = [
            self._complete(prompt + tokens[:at], 1, **self._asking)[0] for at in range(len(tokens))
        ]
        if self._evidence == "tokens":
            chosen = [
                token_spelt(self, path, at, step["text"], _has_stopped(step))
                for at, step in enumerate(steps)
            ]
            return choices(path, chosen, "tokens")
        tops = [top_of(step) for step in steps]
        for at, top in enumerate(tops):
            if len(top) < self._width:
                raise unusable(f"at step {at + 1} has {len(top) or 'no'} log-probabilities")
        width = min(self._width, path["watched"].shape[1])
        trace = trace_of(self, path, tops, width)
        return {**choices(path, tokens, "logits"), "trace": trace, "is_partial": True}

    def follow(self, path: dict[str, Any]) -> dict[str, Any]:
        prompt = self.text_of(path["prompt"]) if self._evidence == "text" else path["prompt"]
        return self._read(path, *self._complete(prompt, len(path["tokens"])))

    def force_chat(
        self, paths: list[dict[str, Any]], earlier: Messages, queries: list[str], replies: list[str]
    ) -> dict[str, Any]:
        """Through the chat route, where there is one: only that shows the server's template."""
        turns = []
        for number, path in enumerate(paths):
            messages = conversation(earlier, queries, replies[:number])
            try:
                said = self._ask(
                    "/chat/completions", messages=messages, max_tokens=len(path["tokens"])
                )
            except RequestRejected as rejected:
                if rejected.status not in (404, 405):
                    raise
                turns.append(self._force(path))
            else:
                turns.append(self._read(path, *said))
        return {"turns": turns}

    def _read(self, path: dict[str, Any], choice: dict[str, Any], length: int) -> dict[str, Any]:
        if length and length != len(path["prompt"]):
            complaint = (
                f"the server made {length} tokens of the prompt where the reference has "
                f"{len(path['prompt'])}, so its tokenizer or its chat template is another"
            )
            return choices(path, [], "text", complaint=complaint)
        return aligned(self, path, choice["text"], _has_stopped(choice))


def _has_stopped(choice: dict[str, Any]) -> bool:
    return choice.get("finish_reason") != "length"
