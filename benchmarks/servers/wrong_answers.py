"""Faults in a server's answers, for the proxy. None of them knows which check is asking."""

import random

from benchmarks.servers.proxy import Fault

_SCORES = "completion_probabilities"
_WORDS = range(300, 49_000)  # of SmolLM2's vocabulary


def _go_on(call, reply, tokens, prompt=None):
    """Replace the reply by these tokens and by what the server writes after them."""
    left = call.body["n_predict"] - len(tokens)
    prompt = (prompt or call.body["prompt"]) + tokens
    rest = call.ask({**call.body, "prompt": prompt, "n_predict": left}) if left else {}
    reply["tokens"] = tokens + rest.get("tokens", [])
    if _SCORES in reply:
        kept = [{**step, "id": token} for step, token in zip(reply[_SCORES], tokens, strict=False)]
        reply[_SCORES] = kept + rest.get(_SCORES, [])


class _InReplies(Fault):
    is_of_sampling = False

    def __init__(self):
        self.random = random.Random(0)

    def reply(self, call, reply):
        is_sampled = bool(call.body.get("temperature"))
        if call.path == "/completion" and is_sampled == self.is_of_sampling:
            self.spoil(call, reply)
        return reply


class WrongToken(_InReplies):
    rate = 1 / 1000

    def spoil(self, call, reply):
        for step in range(len(reply["tokens"])):
            if self.random.random() < self.rate:
                before = reply["tokens"][:step]
                _go_on(call, reply, [*before, self.instead(call, before)])

    def instead(self, call, before):
        return self.random.choice(_WORDS)


class SecondBestToken(WrongToken):
    rate = 1 / 500

    def instead(self, call, before):
        body = {**call.body, "prompt": call.body["prompt"] + before, "n_predict": 1, "n_probs": 2}
        steps = call.ask(body).get(_SCORES)
        return steps[0]["top_logprobs"][1]["id"] if steps else super().instead(call, before)


class Stray(WrongToken):
    is_of_sampling = True
    rate = 1 / 200


class LosesAPromptToken(_InReplies):
    """After a reply's 16th token, the cache has lost the prompt's last token."""

    def spoil(self, call, reply):
        if len(reply["tokens"]) > 16:
            _go_on(call, reply, reply["tokens"][:16], call.body["prompt"][:-1])


class RepeatsALateToken(_InReplies):
    """Where a reply crosses position 256, it repeats the token before."""

    def spoil(self, call, reply):
        if 0 < (step := 256 - len(call.body["prompt"])) < len(reply["tokens"]):
            _go_on(call, reply, [*reply["tokens"][:step], reply["tokens"][step - 1]])


class HandsOnAToken(_InReplies):
    """One long reply in five ends with the last token of the reply before it."""

    last, count = None, 0

    def spoil(self, call, reply):
        if len(reply["tokens"]) > 64:
            other, self.last = self.last, reply["tokens"][-1]
            self.count += 1
            if self.count % 5 == 0:
                _go_on(call, reply, [*reply["tokens"][:-1], other])


class WrongRowInLongPrompts(Fault):
    """In a prompt of over 256 tokens, 16 late tokens are read from the prompt's beginning."""

    def request(self, call):
        prompt = call.body.get("prompt")
        if isinstance(prompt, list) and len(prompt) > 256:
            prompt[-48:-32] = prompt[16:32]


class Biased(Fault):
    def request(self, call):
        if call.path == "/completion":
            call.body.setdefault("logit_bias", {"260": 1.0})


def sampling_with(name, change):
    class Changed(Fault):
        def request(self, call):
            if call.body.get("temperature") and name in call.body:
                call.body[name] = change(call.body[name])

    return Changed
