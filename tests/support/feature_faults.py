"""Faults behind the proxy that show only with a serving feature, after those of vllm-gaudi.

The proxy runs as the target's command, so `sys.argv` ends with the server's flags.
"""

import os
import sys

from benchmarks.servers.proxy import Fault


def _with_wrong_rows(prompt):
    """As if one chunk's keys and values had been written over the next one's."""
    return prompt[:64] + prompt[32:64] + prompt[96:]


class OnlyWithFeatures(Fault):
    """One fault for each feature. With none of them on, the server is healthy."""

    def __init__(self):
        self._last_token = 5

    def request(self, call):
        prompt = call.body.get("prompt")
        if "--ubatch-size" in sys.argv and isinstance(prompt, list) and len(prompt) > 256:
            call.body["prompt"] = _with_wrong_rows(prompt)  # for long prompts only

    def reply(self, call, reply):
        if call.path != "/completion" or len(reply["tokens"]) < 8:
            return reply
        timings, tokens = reply["timings"], reply["tokens"]
        is_reused = timings["cache_n"] > len(call.body["prompt"]) / 2 > 128
        if "--cache-prompt" in sys.argv and is_reused:  # a reused reply is stale
            stale = {**call.body, "prompt": _with_wrong_rows(call.body["prompt"])}
            return {**call.ask({**stale, "cache_prompt": False}), "timings": timings}
        if timings.get("draft_n_accepted") and not call.body["n_probs"]:  # to the next request
            tokens[-1], self._last_token = self._last_token, tokens[-1]
        if os.environ.get("GRAPHS") and not call.body["n_probs"]:  # padding over a live row
            tokens[4] = 5
        if "--cache-type-k" in sys.argv:  # a wrong scale
            for step in reply.get("completion_probabilities", []):
                for each in (step, *step["top_logprobs"]):
                    each["logprob"] *= 1.25
        return reply


class Always(Fault):
    """Wrong whatever is on."""

    def request(self, call):
        if isinstance(prompt := call.body.get("prompt"), list) and len(prompt) > 96:
            call.body["prompt"] = _with_wrong_rows(prompt)
