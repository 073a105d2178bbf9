"""`conformance explain` names the module, and writes a script that shows the fault."""

import json
import re
import shutil
import sys

import pytest

from conformance.cli import main
from tests.support.run_folders import case
from tests.support.running import COMMAND, MINI, SUPPORT, execute, planted_target, run_matrix

MODULE = "model.layers.1.mlp.down_proj"
FAULTS = {
    "module_skewed_in_decoding": ("bf16", "decode"),
    "module_segfaults": ("fp32", "decode"),
    "single_rows_a_little_high": ("bf16", "operators"),
    "sampler_too_keen": ("fp32", "sample"),
    "cache_not_reordered": ("bf16", "beam"),
}


@pytest.fixture(scope="module")
def red(tmp_path_factory):
    where = f', PLANTED_MODULE = "{MODULE}"'
    targets = "".join(planted_target(f, dtype=how[0], env=where) for f, how in FAULTS.items())
    wanted = " or ".join(f"(test_{check} and -{f}-)" for f, (_, check) in FAULTS.items())
    return run_matrix(tmp_path_factory.mktemp("explain"), MINI + targets, "-k", wanted)


def assert_shows(script, fault):
    planted = {"PYTHONPATH": str(SUPPORT / "planted"), "PLANTED": fault, "PLANTED_MODULE": MODULE}
    faulty = execute([sys.executable, script], script.parent, planted)
    assert (faulty.returncode, faulty.stdout.split()[-1]) == (1, "WRONG"), faulty.stdout
    healthy = execute([sys.executable, script], script.parent)
    assert (healthy.returncode, healthy.stdout.split()[-1]) == (0, "right"), healthy.stdout


def explain(run, *cell):
    return execute([*COMMAND, "explain", run.folder, *cell], run.folder)


def test_a_wrong_module_is_named_drawn_and_shown_by_a_script(red):
    done = explain(red, "Mini", "module_skewed_in_decoding", "bfloat16")
    assert done.returncode == 0, done.stdout
    assert f"The first module that goes wrong is {MODULE}, in decoding." in done.stdout
    assert done.stdout.count("  wrong\n") == 1  # nothing downstream inherits the blame
    assert "has 2 tokens, and its first bad step is step 2" in done.stdout
    assert "only with the cache" in done.stdout
    assert any(MODULE in page.read_text() for page in red.folder.glob("dashboard/**/*.html"))

    (record,) = red.folder.glob("explanations/*skewed*.json")
    script = record.with_name(json.loads(record.read_text())["script"])
    source = script.read_text()
    assert len(source.splitlines()) < 80
    assert "import conformance" not in source
    assert "torch 2." in source
    assert json.loads(record.read_text())["check"] == "decode"
    assert re.search(rf"^# Run with: .*PLANTED=\S+ .*python {script.name}$", source, re.M)
    assert "# twice the error that rounding alone causes" in source
    assert_shows(script, "module_skewed_in_decoding")


@pytest.mark.slow
def test_a_crash_is_traced_to_its_module(red):
    done = explain(red, "mini", "module_segfaults", "fp32")
    assert f"It fails in {MODULE} (Linear), given [1, 4, 512] float32 on cpu." in done.stdout


def test_a_misspelt_cell_is_refused(red):
    done = explain(red, "mini", "module_segfault", "fp32")
    assert done.returncode == 4
    assert "did you mean 'module_segfaults'?" in done.stdout


def test_the_case_to_explain_can_be_named(red, monkeypatch, capsys):
    explained = []
    monkeypatch.setattr("conformance.explain.command.explain", lambda *a: explained.append(a[3]))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    folder = shutil.copytree(red.folder, red.folder.with_name("two faults"))
    second = case("fail", "mini", "module_segfaults", "fp32", "long")
    with open(folder / "cases.jsonl", "a", encoding="utf-8") as file:
        print(second.model_dump_json(), file=file)
    command = ["explain", str(folder), *second.cell]
    for more in ([], ["--check", "LONG"]):
        main([*command, *more])
    assert [each.check for each in explained] == [FAULTS["module_segfaults"][1], "long"]
    assert main([*command, "--check", "chat"]) == 4
    assert "'chat' did not fail" in capsys.readouterr().err


@pytest.mark.slow
def test_a_wrong_operator_gets_a_short_script_that_needs_only_torch(red):
    fault = "single_rows_a_little_high"
    done = explain(red, "mini", fault, "bf16")
    assert re.search(
        r"The operator aten.mm, 1×\d+ by \d+×\d+ in bf16, is 0\.\d+% high", done.stdout
    )
    (script,) = red.folder.glob("explanations/*-operator.py")
    source = script.read_text(encoding="utf-8")
    assert len(source.splitlines()) < 30
    assert re.findall(r"^(?:import|from) .*", source, re.M) == ["import pathlib, sys, torch"]
    assert_shows(script, fault)
    assert list(red.folder.glob("dashboard/**/*.pt")) == []


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["sampler_too_keen", "cache_not_reordered"])
def test_a_fault_of_sampling_or_of_beams_gets_a_script(red, fault):
    done = explain(red, "mini", fault, FAULTS[fault][0])
    assert "It shows the fault" in done.stdout, done.stdout
    (script,) = red.folder.glob(f"explanations/*{fault.replace('_', '-')}*.py")
    assert_shows(script, fault)
