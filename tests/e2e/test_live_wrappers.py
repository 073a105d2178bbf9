"""A live model is judged through its wrappers, and in the modes in which it was handed in."""

import json
import shutil

import pytest
import torch
import transformers

import conformance
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.serving.live.checkpoint import compared_weights
from conformance.worker.serving.live.session import Session
from conformance.worker.serving.live.state import keeping_the_model
from conformance.worker.serving.live.wrappers import Wrapped
from tests.support.live import case_of, changes, checkpoint_in, load, state_of, verdicts
from tests.support.running import SUPPORT

QUICK = ["load", "placement", "decode"]
ALL_PASS = dict.fromkeys(QUICK, "pass")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint_in(tmp_path_factory.getbasetemp())


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class WithForward(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **keywords):
        return self.inner(*arguments, **keywords)


class WithBorrowedGenerate(WithForward):
    def __init__(self, inner):
        super().__init__(inner)
        self.generate = inner.generate


class WithGenerate(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.calls = inner, []

    def generate(self, ids, **keywords):
        self.calls.append(ids)
        return self.inner.generate(ids, **keywords)


def generated(handed):
    wrapped = Wrapped(handed)
    with wrapped.through_wrappers():
        return wrapped.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, do_sample=False)


@pytest.mark.parametrize("wrap", [WithForward, WithBorrowedGenerate, torch.nn.DataParallel])
def test_each_pass_enters_by_a_wrapper_that_has_no_generate(folder, wrap):
    model, passes = load(folder), []
    handed = wrap(model)
    handed.register_forward_hook(lambda *_: passes.append("outer"))
    model.register_forward_hook(lambda *_: passes.append("inner"))
    tokens = generated(handed)
    assert passes == ["inner", "outer"] * 2
    assert tokens.equal(generated(model))


def test_a_wrappers_own_generate_is_called(folder):
    handed = WithGenerate(load(folder))
    assert generated(handed).shape == (1, 5)
    assert len(handed.calls) == 1


def test_a_compiled_part_is_seen_wherever_it_is(folder):
    whole, forward, block = load(folder), load(folder), load(folder)
    forward.forward = torch.compile(forward.forward, backend="eager")
    block.model.layers[0].compile(backend="eager")
    assert not Wrapped(whole).is_compiled
    for handed in (torch.compile(whole, backend="eager"), forward, block):
        assert Wrapped(handed).is_compiled


def test_the_dtype_is_that_of_the_blocks_or_of_autocast(folder):
    def dtype_of(model):
        return Session(model).facts(None, None, False).dtype

    with torch.autocast("cpu", torch.bfloat16):
        assert dtype_of(load(folder)) == "bf16"
    mixed = load(folder)
    mixed.model.layers.half()
    assert dtype_of(mixed) == "fp16"


@pytest.mark.parametrize("written", [lambda weight: weight, lambda weight: weight.data])
def test_a_model_that_repacks_its_weights_keeps_its_note_of_that(folder, written):
    model = load(folder).train()
    settings = model.generation_config
    with keeping_the_model(model, model), torch.no_grad():
        written(model.lm_head.weight).mul_(2)
        model.lm_head.is_packed = True
    assert model.lm_head.is_packed
    assert model.training and model.generation_config is settings


def test_a_wrappers_generation_settings_are_neutral_too_and_come_back(folder):
    handed = WithForward(load(folder))
    settings = handed.generation_config = transformers.GenerationConfig(repetition_penalty=1.2)
    with keeping_the_model(handed, handed.inner):
        assert handed.generation_config.repetition_penalty != 1.2
    assert handed.generation_config is settings


def test_reordered_weights_are_not_called_equal(folder):
    model = load(folder)
    embeddings = model.model.embed_tokens.weight.data
    embeddings[[3, 4]] = embeddings[[4, 3]]
    compared, others = compared_weights(model, ModelFiles(str(folder)), set())
    assert (compared.changed, others) == ([], ["model.embed_tokens.weight"])


@pytest.mark.slow
def test_a_compiled_model_runs_its_graphs(folder):
    def wrong(graph, inputs):
        return lambda *arguments: [
            each * 1.1 if torch.is_tensor(each) and each.is_floating_point() else each
            for each in graph(*arguments)
        ]

    for backend, verdict in (("eager", "pass"), (wrong, "fail")):
        torch._dynamo.reset()
        compiled = torch.compile(load(folder), backend=backend)
        report = conformance.check(compiled, checks=[*QUICK, "layers"])
        assert verdicts(report) == {**ALL_PASS, "decode": verdict, "layers": "skip"}, report
    torch._dynamo.reset()


@pytest.mark.slow
def test_an_adapter_is_red_until_it_is_named(folder, tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(load(folder), lora)
    before = state_of(model)
    report = conformance.check(model, checks=QUICK, out=tmp_path.with_name("unsaved"))
    assert changes(before, state_of(model)) == []
    assert verdicts(report) == {**ALL_PASS, "decode": "fail"}
    assert "Save the adapter" in case_of(report, "decode").advice
    model.save_pretrained("adapter")
    assert verdicts(conformance.check(model, source="adapter", checks=QUICK)) == ALL_PASS
    merged = conformance.check(model.merge_and_unload(), source="adapter", checks=QUICK)
    assert verdicts(merged) == {**ALL_PASS, "load": "skip"}


@pytest.mark.slow
def test_an_offloaded_model(folder):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(["model.layers.1", "model.norm", "model.rotary_emb"], "cpu")
    places |= dict.fromkeys(["model.embed_tokens", "model.layers.0", "lm_head"], "disk")
    model = load(folder, device_map=places, offload_folder="offloaded")
    report = conformance.check(model, checks=[*QUICK, "sample"])
    assert verdicts(report) == {**ALL_PASS, "sample": "pass"}, report
    assert "offloaded" in case_of(report, "placement").gaps[0]


@pytest.mark.slow
def test_autocast_and_a_default_dtype_reach_the_model_alone(folder):
    model = load(folder)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            before = state_of(model)
            report = conformance.check(model, checks=[*QUICK, "operators"], out="../autocast")
            assert changes(before, state_of(model)) == []
    finally:
        torch.set_default_dtype(torch.float32)
    assert verdicts(report) == {**ALL_PASS, "operators": "pass"}, report
    assert report.cases[0].dtype == "bf16"


@pytest.mark.slow
def test_a_model_that_was_quantised_in_memory(folder):
    ao = pytest.importorskip("torchao.quantization")
    model = load(folder)
    ao.quantize_(model, ao.Int8WeightOnlyConfig(), lambda _, name: name.endswith("up_proj"))
    report = conformance.check(model, checks=[*QUICK, "weights"])
    assert verdicts(report) == {**ALL_PASS, "weights": "pass"}, report
    assert report.cases[0].dtype == "int8"


@pytest.mark.slow
def test_remote_code_is_trusted_only_where_the_caller_has_run_it(folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "own")
    shutil.copy(SUPPORT / "remote_model" / "modeling_parley.py", own)
    classes = {"AutoConfig": "ParleyConfig", "AutoModelForCausalLM": "ParleyForCausalLM"}
    config = json.loads((own / "config.json").read_text())
    config["auto_map"] = {auto: f"modeling_parley.{name}" for auto, name in classes.items()}
    (own / "config.json").write_text(json.dumps({**config, "model_type": "parley"}))
    model = load(own, trust_remote_code=True)
    assert verdicts(conformance.check(model, checks=QUICK)) == ALL_PASS
    other = shutil.copytree(own, tmp_path / "other")
    assert not Session(model).facts(str(other), None, False).trust_remote_code
