"""Bugs that transformers once shipped: the release that has one is red, its successor green."""

import json
import os
from pathlib import Path

import pytest

from conformance.catalogue import default_checks
from tests.support.checkpoints import model_table, small_checkpoint
from tests.support.environments import layered_python
from tests.support.running import CPU, SUPPORT

REMOTE = SUPPORT / "remote_model"
GEMMA = 'architecture = "gemma2"\nconfig = { sliding_window = 8 }'
PHI = f"""architecture = "phi3"
config.max_position_embeddings = 1024
config.original_max_position_embeddings = 72
config.rope_scaling.type = "longrope"
config.rope_scaling.short_factor = {[1.0] * 32}
config.rope_scaling.long_factor = {[4.0] * 32}
"""
MAMBA = 'architecture = "mamba"'


@pytest.mark.parametrize(
    ("model", "bad", "good", "check"),
    [
        pytest.param(GEMMA, "4.51.3", "4.52.4", "long", id="gemma2-past-its-window"),
        pytest.param(PHI, "4.44.2", "4.45.2", "long", id="phi3-across-the-longrope-switch"),
        pytest.param(MAMBA, "5.12.0", "5.13.0", "beam", id="mamba-beam-search"),
    ],
)
def test_the_bad_release_is_red_and_the_good_one_green(run, tmp_path, model, bad, good, check):
    matrix = f'dtypes = ["fp32", "bf16"]\nlengths = [512]\n[models.subject]\n{model}\n'
    for name, version in (("bad", bad), ("good", good)):
        # An old transformers would import our newer `kernels`, and fail.
        python = layered_python(tmp_path / name, f"transformers=={version}", hiding="kernels")
        matrix += f"[targets.{name}]\ndevice = 'cpu'\npython = '{python}'\n"
    # `software` would also hold the good release to every fix that transformers has had since.
    finished = run(matrix, "-m", "not software")
    print(finished.output)
    assert finished.header["targets"]["bad"]["versions"]["transformers"] == bad
    # Releases that old lack some ways of reusing a cache, or get them wrong: see the next test.
    assert [each for each in finished.not_passed(target="good") if each[2] != "cache"] == []
    for dtype in ("fp32", "bf16"):
        case = finished.case(target="bad", dtype=dtype, check=check)
        assert (case["verdict"], case["cause"]) == ("fail", "mismatch")


@pytest.mark.parametrize(
    ("model", "bad", "words"),
    [
        ('architecture = "qwen3_next"', "5.5.4", "second turn"),
        ('architecture = "llama"', "4.57.6", "chunks"),
        ('architecture = "mistral"\nconfig.sliding_window = 8', "5.15.0", "cuts back"),
    ],
)
def test_a_release_that_spoils_a_reused_cache_is_red(run, tmp_path, model, bad, words):
    python = layered_python(tmp_path / "bad", f"transformers=={bad}", hiding="kernels")
    matrix = f'dtypes = ["fp32"]\nchecks = ["decode", "cache"]\n[models.subject]\n{model}\n{CPU}'
    finished = run(f"{matrix}[targets.bad]\ndevice = 'cpu'\npython = '{python}'\n")
    case = finished.case(target="bad", check="cache")
    print(case["message"])
    assert (case["verdict"], case["blame"]) == ("fail", "transformers"), case
    assert words in case["message"]
    assert len(finished.not_passed()) == 1


def on_release(run, folder, version, models, checks):
    python = layered_python(folder / "old", f"transformers=={version}", hiding="kernels")
    old = f"[targets.old]\ndevice = 'cpu'\npython = '{python}'\n"
    return run(f'dtypes = ["fp32"]\nchecks = {checks}\n{models}\n{old}{CPU}')


def red(finished):
    cases = (case for case in finished.cases if case["verdict"] not in ("pass", "skip"))
    return {(case["target"], case["check"]): case["blame"] for case in cases}


def edit(file, **settings):
    file.write_text(json.dumps({**json.loads(file.read_text()), **settings}))


def test_a_release_that_scales_attention_twice_is_red_in_software_alone(run, tmp_path):
    model = 'models.opt.architecture = "opt"'
    finished = on_release(run, tmp_path, "4.52.2", model, ["software", "decode"])
    assert red(finished) == {("old", "software"): "transformers"}
    message = finished.case(target="old", check="software")["message"]
    assert "Files that differ: transformers/models/opt/modeling_opt.py" in message


def test_a_release_that_ignores_a_newer_configs_rope_base_is_red(run, tmp_path):
    files = small_checkpoint(tmp_path / "saved", "llama")
    rope = {"rope_type": "default", "rope_theta": 100_000}
    edit(tmp_path / "saved" / "config.json", rope_parameters=rope)
    finished = on_release(run, tmp_path, "4.57.6", model_table(files), ["software", "decode"])
    assert red(finished) == {("old", "software"): "transformers"}


@pytest.mark.parametrize(
    ("version", "settings", "words"),
    [
        ("4.52.2", {"clean_up_tokenization_spaces": True}, "plain decode()"),
        ("5.15.1", {"tokenizer_class": "LlamaTokenizerFast"}, "round trip"),
    ],
)
def test_a_release_that_loses_spaces_gets_the_blame(run, tmp_path, version, settings, words):
    files = small_checkpoint(tmp_path / "saved", "llama")
    edit(Path(files.tokenizer, "tokenizer_config.json"), **settings)
    finished = on_release(run, tmp_path, version, model_table(files), ["tokenizer", "software"])
    assert red(finished) == {("old", each): "transformers" for each in ("tokenizer", "software")}
    assert words in finished.case(target="old", check="tokenizer")["message"]


def test_a_model_that_takes_no_mask_is_red_only_in_a_batch(run, tmp_path):
    python = layered_python(tmp_path / "old", "transformers==4.43.4", hiding="kernels")
    matrix = f'dtypes = ["fp32"]\nchecks = ["decode", "generate", "batch"]\n[models.m]\n{MAMBA}\n'
    finished = run(f"{matrix}{CPU}python = '{python}'\n")
    assert [check for _, _, check, _ in finished.not_passed()] == ["batch"]


@pytest.mark.skipif(
    "OLDEST_PYTHON" not in os.environ,
    reason="set OLDEST_PYTHON to a Python 3.9 with torch and transformers 4.35",
)
def test_the_worker_runs_on_python_3_9_and_transformers_4_35(run):
    finished = run(f"""
        dtypes = ["fp32", "bf16"]
        lengths = [512]
        models.llama = {{ architecture = "llama", config.num_key_value_heads = 2 }}
        models.own = {{ source = '{REMOTE}', trust_remote_code = true, miniature = true }}
        targets.old = {{ device = "cpu", python = "${{OLDEST_PYTHON}}" }}
    """)
    versions = finished.header["targets"]["old"]["versions"]
    assert versions["python"].startswith("3.9.")
    assert versions["transformers"].startswith("4.35.")
    assert finished.not_passed() == []
    assert {case["check"] for case in finished.cases} == set(default_checks()) - {
        "weights",
        "concurrent",
        "rollout",
        "quality",
        "stops",
        "stream",
        "schema",
    }
