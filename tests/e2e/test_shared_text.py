"""Paths share batches and passes only where that gives each the answer that it has alone."""

from dataclasses import replace

import pytest
import torch
import transformers

from conformance.worker.checks import beam, sample
from conformance.worker.protocol.sampling import Sampler
from conformance.worker.reference import truth
from conformance.worker.reference.truth import Prompt
from conformance.worker.serving import loading
from tests.support.checkpoints import small_checkpoint

STEPS = 4
TEXT = list(range(300, 400))
BRANCHES = {str(n): Prompt(TEXT[:n]) for n in (1, 30, 63, 64, 65, 100)}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 16},  # which a mask of ours would replace
    "bloom": {},  # it takes no positions
    "lfm2": {},  # its convolutions ignore a mask
    "mixtral": {},
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    built = {}

    def loaded(name, dtype="fp32"):
        if name not in built:
            built[name] = small_checkpoint(tmp_path_factory.mktemp(name), name, **MODELS[name])
        return loading.load_for_reference(built[name], dtype)

    return loaded


def tokens_of_each_pass(loaded):
    counts = []
    embedding = loaded.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, given: counts.append(given[0].numel()))
    return counts


def own_text(loaded):
    """Prefixes of a text that the model wrote, and so continues as it goes on."""
    text = TEXT[:8] + truth.greedy_path(loaded, "", Prompt(TEXT[:8]), 40).tokens
    return {str(n): Prompt(text[:n]) for n in (4, 8, 14, 30, 48)}


def assert_as_alone(loaded, paths):
    for path in paths:
        alone = truth.greedy_path(loaded, path.name, Prompt(path.prompt), STEPS)
        assert path.tokens == alone.tokens
        assert (path.in_one_pass, path.cache_agrees) == (alone.in_one_pass, alone.cache_agrees)
        assert path.trace.logits == pytest.approx(alone.trace.logits, abs=1e-4)
        assert (path.routing is None) == (alone.routing is None)


@pytest.mark.parametrize("name", MODELS)
def test_branches_share_a_pass_only_in_a_model_that_obeys_their_mask(load, name):
    loaded = load(name)
    paths = truth.greedy_paths(loaded, BRANCHES, STEPS)
    assert_as_alone(loaded, paths)
    assert {path.shares_a_pass for path in paths} == {name == "llama" or None}


@pytest.mark.parametrize(("name", "count"), [("llama", 8 + 6), ("lfm2", 8 + 1 + 2 * 8 + 6)])
def test_beams_that_are_searched_together_are_those_of_each_prompt(load, monkeypatch, name, count):
    loaded, texts = load(name), {"a": "The best way to cross", "b": "To make a good loaf"}
    passes = tokens_of_each_pass(loaded)
    together = beam.true_beams(loaded, texts, 6, 3, 8)
    assert count <= len(passes) < count + 3
    monkeypatch.setattr(beam, "may_take_branches", lambda loaded: False)
    alone = beam.true_beams(loaded, texts, 6, 3, 8)
    assert together.trees == alone.trees
    assert all(path.in_one_pass and path.cache_agrees for path in together.paths)


@pytest.mark.parametrize(("name", "decoded"), [("llama", 3), ("mistral", 4)])
def test_replies_that_follow_the_text_are_read_off_one_pass(load, name, decoded):
    """Only the first prompt leaves the text. The third crosses Mistral's window."""
    loaded = load(name)
    prompts, passes = own_text(loaded), tokens_of_each_pass(loaded)
    paths = truth.greedy_paths(loaded, prompts, STEPS)
    assert len(passes) == decoded * STEPS + 2
    assert [path.shares_a_pass for path in paths] == [None, True, True, True, True]
    assert_as_alone(loaded, paths)


def test_a_model_that_changes_with_the_length_of_its_prompt_shares_no_pass(load):
    loaded = load("llama")
    prompts, factor = own_text(loaded), []

    def by_the_prompt(module, given, output):
        if output.shape[1] > 1:
            factor[:] = [1.002 if output.shape[1] > 40 else 1.0]
        return output * factor[0]

    loaded.model.model.norm.register_forward_hook(by_the_prompt)
    paths = truth.greedy_paths(loaded, prompts, STEPS)
    assert not any(path.shares_a_pass for path in paths)
    assert_as_alone(loaded, paths)


@pytest.mark.parametrize(
    ("wrong_at", "spoilt"), [(range(20, 99), ["30", "48"]), ([16], ["14"]), ([5], ["4"])]
)
def test_a_cache_that_is_wrong_at_some_lengths_is_found(load, monkeypatch, wrong_at, spoilt):
    loaded = load("llama")
    loaded.model.config.window_size = 16
    prompts, update = own_text(loaded), transformers.DynamicCache.update

    def halving(self, *args, **settings):
        keys, values = update(self, *args, **settings)
        return keys / 2 if keys.shape[-2] in wrong_at else keys, values

    monkeypatch.setattr(transformers.DynamicCache, "update", halving)
    paths = truth.greedy_paths(loaded, prompts, STEPS)
    assert [path.name for path in paths if not path.cache_agrees] == spoilt
    assert_as_alone(loaded, paths)


def test_a_model_that_attends_to_pads_is_decoded_alone(load):
    loaded = load("llama")
    loaded.model.register_forward_pre_hook(
        lambda _, args, given: (args, {**given, "attention_mask": None}), with_kwargs=True
    )
    paths = truth.greedy_paths(loaded, BRANCHES, STEPS)
    assert all(path.cache_agrees and not path.shares_a_pass for path in paths)
    assert_as_alone(loaded, paths)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("shape", ["branches", "one text"])
def test_a_shared_control_errs_as_much_as_those_of_single_paths(load, shape, dtype):
    loaded, rounding = load("llama"), load("llama", dtype)
    paths = truth.greedy_paths(loaded, BRANCHES if shape == "branches" else own_text(loaded), STEPS)

    def error(paths):
        pairs = zip(paths, truth.control(rounding, paths), strict=True)
        return sum((control.logits - path.trace.logits).std() for path, control in pairs)

    passes = tokens_of_each_pass(rounding)
    shared = error(paths)
    assert len(passes) == (1 if shape == "branches" else 2)
    assert 0.9 < shared / error([replace(path, shares_a_pass=None) for path in paths]) < 1.1


@pytest.mark.parametrize(("shows_layers", "model_steps"), [(True, 4), (False, 12)])
def test_the_sampler_gets_new_scores_at_each_step_without_the_model(
    load, monkeypatch, shows_layers, model_steps
):
    loaded, batches, multinomial = load("llama"), [], torch.multinomial
    loaded.stack.shows_layers, passes = shows_layers, tokens_of_each_pass(loaded)
    monkeypatch.setattr(
        torch, "multinomial", lambda p, **how: batches.append(len(p)) or multinomial(p, **how)
    )
    draws = sample.sample(loaded, "Rain", 8, 12, 1, Sampler(1.5, 8, 1.0), model_steps=4)
    assert (len(passes), batches) == (model_steps, [8] * 12)
    assert len(set(draws.logits[:, 4:, 0].flat)) == 8 * 8
    assert (draws.ids[..., :8] == draws.tokens[..., None]).any(-1).all()
