"""Free replies and forcing on vLLM, in the worker's process and as a server."""

import numpy as np
import pytest

from benchmarks.servers.proxy import Fault, proxy
from conformance.explain.engine_scripts import _of_scores
from conformance.explain.script_header import stack_template
from conformance.oracle.forced import judge_forced
from conformance.oracle.tolerance import expected_from
from conformance.worker.protocol.engines import ServerActivity
from conformance.worker.protocol.replies import Wanted
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.reference import truth
from conformance.worker.serving import loading
from tests.stacks.test_vllm import vllm_server
from tests.support.checkpoints import small_checkpoint
from tests.support.free_replies import assert_samplers_act

ENGINE = {"enforce_eager": True, "max_model_len": 1024, "kv_cache_memory_bytes": 200_000_000}
PROMPT = list(range(300, 600))  # several blocks of the cache


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("vllm") / "mini", num_key_value_heads=2)


@pytest.fixture(scope="module")
def reference(files):
    return loading.load_for_reference(files, "fp32")


@pytest.fixture(scope="module")
def path(reference):
    return expected_from(truth.true_continuations(reference, {"day": "Good day to"}, 32).paths[0])


@pytest.fixture(scope="module", params=["vllm", "openai"])
def engine(request, files, tmp_path_factory):
    if request.param == "vllm":
        yield loading.load(files, "fp32", StackSpec("vllm", "cpu", {"engine": ENGINE}))
        return
    log = tmp_path_factory.mktemp("server") / "log"
    with vllm_server(files, log, "--dtype", "float32", "--enable-prompt-tokens-details") as url:
        options = {"url": url, "model": None, "api_key": None}
        yield loading.load(files, "fp32", StackSpec("openai", "cpu", options))


def test_replies_have_ids_and_scores_and_follow_their_samplers(engine, reference):
    assert engine.report().engine == "vllm"
    assert_samplers_act(engine, reference.model, 0.01)


def test_the_prefix_cache_is_counted_and_can_be_left_out(engine):
    _, cached, salted = (
        engine.free_replies([Wanted(PROMPT, 2, use_cache=use_cache)])[0].cached
        for use_cache in (True, True, False)
    )
    assert cached > len(PROMPT) // 2
    assert salted == 0


def test_a_path_is_followed_in_one_reply(engine, path):
    answers = engine.force([path.request()])
    assert answers[0].cached == 0
    activities = set(ServerActivity)
    if not engine.report().dialect:
        activities.remove(ServerActivity.STREAMED)
    for activity in activities:
        answers += engine.force_on_busy_server([path.request()], activity)
    assert [judge_forced(path, answer).problem for answer in answers] == [None] * len(answers)
    assert {answer.first_tokens for answer in answers} == {1}


class WrongAfterSixteenTokens(Fault):
    def reply(self, call, reply):
        for choice in reply.get("choices", []):
            for top in choice["logprobs"]["top_logprobs"][16:]:
                top.update({token: 1.2 * score for token, score in top.items()})
        return reply


def test_the_script_shows_a_fault_after_the_sixteenth_token(engine, path, monkeypatch):
    dialect = engine.report().dialect
    values = {
        **_of_scores(path, np.arange(32.0)),
        **(vars(dialect) if dialect else {"folder": "", "trust_remote_code": False}),
        "options": engine.stack.options,
        "evidence": "logits",
        "prompt": path.prompt,
        "spelt": engine.decode_ids([[token] for token in path.tokens]),
    }
    source = stack_template("openai" if dialect else "vllm").render(values)

    def status():
        with pytest.raises(SystemExit) as ended:
            exec(source, {})
        return ended.value.code

    monkeypatch.setattr("sys.argv", ["script"])
    if dialect:
        with proxy(engine.stack.options["url"], WrongAfterSixteenTokens()) as faulty:
            assert status() == 0
            monkeypatch.setattr("sys.argv", ["script", faulty.url])
            assert status() == 1
        return
    monkeypatch.setattr("vllm.LLM", lambda *_, **__: engine._llm)  # a start takes a minute
    assert status() == 0
    generate = engine._llm.generate

    def faulty_generate(*arguments, **more):
        results = generate(*arguments, **more)
        for step in results[0].outputs[0].logprobs[16:]:
            for each in step.values():
                each.logprob *= 1.2
        return results

    monkeypatch.setattr(engine._llm, "generate", faulty_generate)
    assert status() == 1
    assert judge_forced(path, *engine.force([path.request()])).problem
