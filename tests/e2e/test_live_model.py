"""`conformance.check(model)` judges the very object, and leaves it and the process alone."""

import os
import random
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import conformance
from conformance.cli import main
from conformance.diagnosis.rules import advice_for, advice_on_live_models
from conformance.results.folder import read_run
from conformance.worker.protocol.verdicts import Cause
from tests.support.live import case_of, changes, checkpoint_in, load, state_of, verdicts
from tests.support.processes import gone
from tests.support.running import execute


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint_in(tmp_path_factory.getbasetemp())


@pytest.fixture
def model(folder, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return load(folder)


def test_importing_the_package_imports_nothing_heavy(tmp_path):
    script = (
        "import sys, conformance; assert 'numpy' not in sys.modules; "
        "conformance.check, conformance.Report; assert 'torch' not in sys.modules"
    )
    done = execute([sys.executable, "-c", script], tmp_path)
    assert done.returncode == 0, done.stdout


def test_a_model_in_training_passes_and_all_is_left_as_it_was(model, tmp_path, capfd):
    calls = []
    model.train().lm_head.eval()
    model.model.norm.register_forward_hook(lambda *_: calls.append(random.random()))
    model.model.register_forward_hook(lambda *_: calls.append(np.random.rand()))
    model.generation_config.update(do_sample=True, temperature=0.1, repetition_penalty=5.0)
    checks = ["load", "placement", "decode", "sample", "software", "soak"]
    with torch.inference_mode():
        before = state_of(model)
        capfd.readouterr()
        report = conformance.check(model, checks=checks, out=tmp_path / "run")
        assert changes(before, state_of(model)) == []
    assert capfd.readouterr().out == ""
    assert calls
    assert report.passed and report, report
    assert report.raise_for_failure() is None
    assert report.folder == tmp_path / "run"
    assert verdicts(report) == dict.fromkeys(checks, "pass") | {"software": "skip", "soak": "skip"}
    assert "needs a fresh process" in case_of(report, "software").message
    assert "training mode" in case_of(report, "load").message
    assert re.search(r"decode +pass", repr(report))
    statement = re.search("Conformance statement: (.*)", repr(report))[1]
    assert "conformance.check(model" in Path(statement).read_text("utf-8")
    header = read_run(report.folder).header
    assert header.targets["live-cpu"].stack == "live"
    assert header.invocation.in_python
    assert header.invocation.command == f"conformance.check(model, source='./mini', {checks=})"


def test_a_patch_is_red_and_named_and_no_command_reloads_the_model(model, monkeypatch, capsys):
    stock, patched = modeling_llama.LlamaMLP.forward, model.model.layers[1].mlp

    def forward(self, hidden):  # of the class: a reference in this process would have it too
        return stock(self, hidden) * (1.1 if self is patched else 1)

    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    report = conformance.check(model, checks="load, decode, layers")
    assert os.listdir() == ["reports"]
    assert not report.passed and not report
    assert verdicts(report) == {"load": "pass", "decode": "fail", "layers": "fail"}
    assert "model.layers.1.mlp" in case_of(report, "layers").message
    assert not any(case.attempts for case in report.cases)
    with pytest.raises(AssertionError) as raised:
        report.raise_for_failure()
    assert "decode (mismatch)" in str(raised.value) and "model.layers.1.mlp" in str(raised.value)
    assert "conformance explain" not in str(raised.value)
    pages = [page.read_text("utf-8") for page in report.folder.glob("dashboard/cases/*.html")]
    assert pages and not any(re.search("conformance (explain|run|bisect)", page) for page in pages)

    run, matrix = str(report.folder), str(report.folder / "live.toml")
    cell = [run, "mini", "live-cpu", "fp32"]
    for command in (
        ["explain", *cell],
        ["bisect", *cell, "--package", "torch", "--good", "2.1", "--bad", "2.2"],
        ["doctor", matrix],
    ):
        assert main(command) == 4
        assert "repeat the call" in capsys.readouterr().err
    resume = ["run", matrix, "--resume", "--out", run]
    done = execute([sys.executable, "-m", "conformance", *resume], os.getcwd())
    assert done.returncode == 4 and "repeat the call" in done.stdout


def test_changed_weights_are_named_and_an_exception_is_laid_on_its_line(model, tmp_path):
    def broken(module, arguments, output):
        raise ZeroDivisionError("<script>alert(1)</script>")

    model.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1e-3
    model.model.layers[1].register_forward_hook(broken)
    before = state_of(model)
    report = conformance.check(model, checks=["load", "decode"], out=tmp_path / "run")
    assert changes(before, state_of(model)) == []
    weights, decode = report.cases
    assert (weights.verdict, weights.cause) == ("fail", "mismatch")
    assert re.search(r"1 of \d+ weights .*model.layers.0.mlp.up_proj.weight", weights.message)
    assert "save_pretrained" in weights.advice
    assert (decode.verdict, decode.blame) == ("fail", "stack")
    assert re.search(r"test_live_model.py:\d+ in broken", decode.location)
    assert "&lt;script&gt;" in report._repr_html_() and "<script" not in report._repr_html_()


def test_ctrl_c_ends_the_run_and_leaves_all_as_it_was(model, tmp_path):
    family = []

    def interrupt(*_):
        if torch.multinomial is not multinomial:  # `sample` has seeded torch, and patched this
            family.extend(child.pid for child in psutil.Process().children(recursive=True))
            signal.raise_signal(signal.SIGINT)

    multinomial, usual = torch.multinomial, signal.signal(signal.SIGINT, signal.default_int_handler)
    model.train().model.layers[1].register_forward_hook(interrupt)
    before = state_of(model)
    try:
        with pytest.raises(KeyboardInterrupt):
            conformance.check(model, checks=["load", "sample"], out=tmp_path / "run")
        assert changes(before, state_of(model)) == []
    finally:
        signal.signal(signal.SIGINT, usual)
    assert family and gone(family)
    run = read_run(tmp_path / "run")
    assert [case.verdict for case in run.cases] == ["pass", "not-run"]
    assert run.header.finished


def test_a_run_that_measures_nothing_does_not_pass(model):
    report = conformance.check(model, checks=["software"])
    assert verdicts(report) == {"software": "skip"}
    with pytest.raises(AssertionError, match=r"NO VERDICT.*fresh process"):
        report.raise_for_failure()


def test_bad_input_says_what_to_pass_and_leaves_nothing(model, folder, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
    built = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("token*"))
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "run.json").write_text("{}")
    two = torch.nn.ModuleList([model, built])
    before = state_of(model)
    for handed, arguments, error, words in [
        (str(folder), {}, TypeError, "run `conformance check MODEL`"),
        (model.model, {}, TypeError, "AutoModelForCausalLM"),
        (two, {}, TypeError, "several"),
        (built, {}, ValueError, "not loaded from a checkpoint.*source="),
        (built, {"source": folder}, ValueError, "another model: its number of layers.*source="),
        (load(folder).double(), {}, ValueError, "float64"),
        (load(folder).to("meta"), {}, ValueError, "no weights"),
        (model, {"source": tmp_path / "absent"}, ValueError, "no model in .*absent.*source="),
        (model, {"source": bare}, ValueError, "tokenizer="),
        (model, {"source": model}, TypeError, "source= must be"),
        (model, {"out": tmp_path / "taken"}, ValueError, "holds a run already"),
        (model, {"prompts": [1]}, TypeError, "prompts= holds"),
        (model, {"checks": ["decod"]}, ValueError, "checks=: .*did you mean 'decode'"),
        (model, {"prompts": ["Hello", "absent.txt"]}, ValueError, "absent.txt: cannot be read"),
    ]:
        with pytest.raises(error, match=words):
            conformance.check(handed, **arguments)
    assert changes(before, state_of(model)) in ([], ["torch's random"])  # the loads above draw


def test_no_advice_sends_the_user_to_a_matrix_or_a_command():
    of_other_targets = {"absent", "connection-lost", "unreachable", "no-reference", "flood"}
    of_other_targets |= {"software-differs", "one-opinion", "intermittent"}
    about_the_machine = {"crash", "out-of-disk", "version-mismatch"}
    for cause in set(Cause) - of_other_targets - about_the_machine:
        advice = advice_on_live_models(cause) or advice_for(cause) or ""
        assert not re.search("the target|the matrix|conformance explain|--rerun", advice), cause


@pytest.mark.slow
def test_every_usual_check_passes_with_prompts_of_ones_own(model, tmp_path):
    (tmp_path / "more.txt").write_text("From a file\n")
    turns = {"messages": [{"role": "user", "content": "Hello"}]}
    before = state_of(model)
    prompts = ["A text", turns, tmp_path / "more.txt"]
    report = conformance.check(model, prompts=prompts, out=tmp_path / "run")
    assert changes(before, state_of(model)) == []
    assert report.passed, report
    others = {check for check, verdict in verdicts(report).items() if verdict != "pass"}
    assert others == {"software", "tools"}
    assert "6 prompts" in case_of(report, "decode").message
