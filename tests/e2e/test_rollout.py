"""`rollout` and `sample` on the real llama-server, behind a proxy that plants faults."""

import itertools

import pytest

from benchmarks.servers.proxy import Fault, proxy
from conformance.checks import test_rollout as rollout
from conformance.checks import test_sample as sample
from tests.support.llama import llama_server, needs_llama_server, tiny_checkpoint, tiny_gguf
from tests.support.running import run_matrix

pytestmark = needs_llama_server
SLOW = pytest.mark.slow


def is_for(check, call):
    return call.path == "/completion" and call.asked["n_predict"] == check.STEPS


def continued(call, tokens, prompt=None):
    """The server's own reply after these tokens, so that nothing but they is wrong."""
    left = call.body["n_predict"] - len(tokens)
    body = {**call.body, "prompt": (prompt or call.body["prompt"]) + tokens, "n_predict": left}
    return tokens + (call.ask(body)["tokens"] if left else [])


class RareWrongTokens(Fault):
    """One greedy token in 1,000 and one sampled token in 200."""

    def __init__(self):
        self._counts = {rollout: itertools.count(1), sample: itertools.count(1)}

    def reply(self, call, reply):
        for check, period in ((rollout, 1000), (sample, 200)):
            if is_for(check, call) and not call.body["n_probs"]:
                for step in range(check.STEPS):
                    if next(self._counts[check]) % period == 0:
                        reply["tokens"] = continued(call, [*reply["tokens"][:step], 500 + step])
        return reply


class LateAmnesiaAndNoTopP(Fault):
    """After its 16th token a reply with no scores loses the first token of its prompt."""

    def request(self, call):
        if is_for(sample, call):
            call.body["top_p"] = 1.0

    def reply(self, call, reply):
        if is_for(rollout, call) and not call.body["n_probs"]:
            reply["tokens"] = continued(call, reply["tokens"][:16], call.body["prompt"][1:])
        return reply


class LateSkewAndWarmth(Fault):
    """After a reply's 200th token its scores are 2% too large. Temperatures are 1.4 too high."""

    def request(self, call):
        if is_for(sample, call):
            call.body["temperature"] *= 1.4

    def reply(self, call, reply):
        for step in reply.get("completion_probabilities", [])[200:]:
            for each in step["top_logprobs"]:
                each["logprob"] *= 1.02
        return reply


FAULTS = [
    (RareWrongTokens, "the device chose token", "outside their allowed set"),
    pytest.param(LateAmnesiaAndNoTopP, "the device chose token", "top_p 0.", marks=SLOW),
    pytest.param(LateSkewAndWarmth, "logit error", "spread too widely", marks=SLOW),
]


def matrix(url, dtype="fp16", checks=("rollout", "sample")):
    return (
        f'checks = {list(checks)}\n[models.tiny]\nsource = "{tiny_checkpoint()}"\n'
        f'[targets.llama]\ndevice = "cpu"\nstack = "openai"\ndtypes = ["{dtype}"]\n'
        f'options = {{ url = "{url}" }}\n'
    )


@pytest.fixture(scope="module")
def url():
    with llama_server(tiny_gguf()) as url:
        yield url


def test_a_healthy_server_is_green_and_says_what_could_be_seen(url, tmp_path):
    finished = run_matrix(tmp_path, matrix(url))
    long, sampled = (finished.case(check=check) for check in ("rollout", "sample"))
    assert (long["verdict"], long["evidence"], long["gaps"]) == ("pass", "logits", []), long
    assert long["steps_judged"] > 4096
    assert "one random token in 1,405" in long["message"]
    assert sampled["verdict"] == "pass", sampled
    assert "2,048 tokens from 10 samplers" in sampled["message"]


@pytest.mark.parametrize(("fault", "rollout_says", "sample_says"), FAULTS)
def test_each_fault_is_red(url, fault, rollout_says, sample_says, tmp_path):
    with proxy(url, fault()) as served:
        finished = run_matrix(tmp_path, matrix(served.url))
    for check, words in (("rollout", rollout_says), ("sample", sample_says)):
        case = finished.case(check=check)
        assert (case["verdict"], case["cause"]) == ("fail", "mismatch"), case
        assert words in case["message"]


def test_with_only_stored_references_the_case_says_why_it_was_not_judged(url, tmp_path):
    cache = tmp_path / "cache"
    text = matrix(url, checks=["sample"])
    only_stored = "--conformance-references=require"
    case = run_matrix(tmp_path, text, only_stored, env={"CONFORMANCE_CACHE": str(cache)}).case()
    assert case["verdict"] == "skip"
    assert "cannot be computed ahead" in case["message"]


@SLOW
def test_replies_are_cut_to_a_short_context_and_the_result_says_so(tmp_path):
    with llama_server(tiny_gguf(), "-c", "1024") as url:  # for four slots
        case = run_matrix(tmp_path, matrix(url, checks=["rollout"])).case()
    assert case["verdict"] == "pass", case
    assert "because the context holds 256 tokens" in case["message"]


@SLOW
def test_a_context_that_the_slots_share_is_no_fault(tmp_path):
    with llama_server(tiny_gguf(), "-c", "768", "--kv-unified") as url:
        case = run_matrix(tmp_path, matrix(url, checks=["rollout"])).case()
    assert case["verdict"] == "pass", case
    assert "may not fit together in its context of 768" in " ".join(case["gaps"])


@SLOW
@pytest.mark.parametrize(("kind", "dtype"), [("Q8_0", "int8"), ("Q4_K_M", "int4")])
def test_a_healthy_quantised_server_is_green(kind, dtype, tmp_path):
    with llama_server(tiny_gguf(kind)) as url:
        finished = run_matrix(tmp_path, matrix(url, dtype))
    assert finished.not_passed() == []
    assert finished.case(check="rollout")["evidence"] == "logits"
