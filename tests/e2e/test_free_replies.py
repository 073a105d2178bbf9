"""Free replies of the real llama-server: ids, scores, samplers and counts."""

import numpy as np
import pytest

from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.decoding import ForcedPath
from conformance.worker.protocol.replies import EngineSampler, Wanted
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.serving import loading
from tests.support.free_replies import (
    PROMPT,
    assert_samplers_act,
    assert_scores_are_true,
    true_logprobs,
)
from tests.support.llama import llama_server, needs_llama_server, tiny_checkpoint, tiny_gguf

pytestmark = needs_llama_server


def files():
    folder = str(tiny_checkpoint(splits_characters=True))
    return ModelFiles(folder, folder)


def connect(url):
    options = {"url": url, "model": None, "api_key": None}
    return loading.load(files(), "fp16", StackSpec("openai", "cpu", options))


@pytest.fixture(scope="module")
def url():
    with llama_server(tiny_gguf(splits_characters=True)) as url:
        yield url


@pytest.fixture(scope="module")
def engine(url):
    return connect(url)


@pytest.fixture(scope="module")
def model():
    return loading.load_for_reference(files(), "fp32").model


def test_the_report_names_the_server_and_its_sampler(engine):
    report = engine.report()
    assert report.engine == "llama-server"
    assert report.replies.sampler[-4:] == ["top_k", "top_p", "min_p", "temperature"]
    assert engine.tokenizer.eos_token_id in report.replies.banned


def test_scores_stay_at_their_steps_in_a_reply_that_is_no_valid_text(engine, model):
    (reply,) = engine.free_replies([Wanted(PROMPT, 200, EngineSampler(2.0), seed=1, scores=10)])
    assert (reply.complaint, len(reply.tokens)) == (None, 200)
    assert "\ufffd" in engine.tokenizer.decode(reply.tokens)
    shown = reply.scores.ids[:, 0] >= 0
    assert 100 < shown.sum() < 200
    assert_scores_are_true(reply, model, 0.1)


def test_only_the_samplers_that_are_asked_for_act(engine, model):
    assert_samplers_act(engine, model, 0.1)


def test_penalties_count_the_whole_prompt(engine):
    (plain,) = engine.free_replies([Wanted(PROMPT, 32)])
    prompt = plain.tokens + PROMPT * 2  # further back than the server looks by default
    free, penalised = engine.free_replies(
        [Wanted(prompt, 200, EngineSampler(0.0, presence_penalty=each)) for each in (0.0, 50.0)]
    )
    assert set(free.tokens) & set(plain.tokens)
    assert not set(penalised.tokens) & set(prompt)
    assert "presence_penalty" in engine.report().replies.penalises_prompt


def test_forcing_gets_the_scores_of_steps_that_end_inside_a_character(engine, model):
    (free,) = engine.free_replies([Wanted(PROMPT, 64, scores=2)])
    lost = (free.scores.ids[:, 0] < 0).sum()
    truth = true_logprobs(model, free.tokens)
    watched = np.argsort(-truth)[:, :10]
    (seen,) = engine.force([ForcedPath(PROMPT, free.tokens, watched)])
    assert 0 < lost <= seen.first_tokens < 32
    assert np.abs(seen.trace.logits - np.take_along_axis(truth, watched, 1)).max() < 0.1


def test_the_prefix_cache_is_counted_and_can_be_left_out(engine):
    cached = [
        engine.free_replies([Wanted(PROMPT, 2, use_cache=use_cache)])[0].cached
        for use_cache in (True, True, False)
    ]
    assert cached[1:] == [len(PROMPT) - 1, 0]
