"""A quantised folder as a server's artifact. tests/stacks/test_vllm_artifact.py has real vLLM."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from conformance.oracle.scheme import decisive_ratios, judge_weights, perhaps_moved
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.frames import Refusal
from conformance.worker.reference.quantisation.distances import measure_artifact
from conformance.worker.reference.quantisation.float_copy import dequantise
from conformance.worker.reference.quantisation.stored import inspect_quantised
from tests.support.checkpoints import small_checkpoint
from tests.support.completions_server import serving
from tests.support.folders import in_int8

LAYER = "model.layers.1"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("parent") / "mini")


def doubled(tensors):
    tensors[f"{LAYER}.mlp.up_proj.weight_scale"] *= 2


def nudged(tensors):
    tensors[f"{LAYER}.mlp.up_proj.weight_scale"][3] *= 1.05


def smoothed(tensors):
    tensors[f"{LAYER}.post_attention_layernorm.weight"] /= 2
    for name in ("up", "gate"):
        tensors[f"{LAYER}.mlp.{name}_proj.weight"] *= 2


def measured(files, folder, **how):
    return measure_artifact(replace(files, artifact=str(in_int8(files.folder, folder, **how))))


def test_doubled_scales_are_damage(files, tmp_path):
    found = measured(files, tmp_path / "bad", after=doubled)
    assert f"In {LAYER}.mlp.up_proj" in judge_weights(decisive_ratios(found)).problem


def test_a_row_that_gptq_may_have_moved_is_left_to_the_logits(files, tmp_path):
    found = measured(files, tmp_path / "moved", after=nudged)
    assert perhaps_moved(found) == [f"{LAYER}.mlp.up_proj.weight"]
    assert judge_weights(decisive_ratios(found)).problem is None


def test_scales_that_were_moved_on_purpose_are_no_damage(files, tmp_path):
    found = measured(files, tmp_path / "smooth", before=smoothed)
    assert found.is_rescaled and not found.ratios


def test_a_norm_is_known_whatever_it_is_called(files, tmp_path):
    parent = shutil.copytree(files.folder, tmp_path / "parent")
    file = parent / "model.safetensors"
    save_file({**load_file(file), "ln_1.weight": torch.ones(8)}, file)

    def halved(tensors):
        tensors["ln_1.weight"] /= 2

    assert measured(replace(files, folder=str(parent)), tmp_path / "gpt", before=halved).is_rescaled


def test_nan_is_damage_even_where_scales_were_moved(files, tmp_path):
    def spoilt(tensors):
        tensors[f"{LAYER}.mlp.up_proj.weight_scale"][3] = float("nan")

    found = measured(files, tmp_path / "nan", before=smoothed, after=spoilt)
    assert judge_weights(decisive_ratios(found)).cause == "non-finite"


def test_a_folder_that_the_reader_does_not_know_is_refused(files, tmp_path):
    def renamed(tensors):  # as MLX names them, under a config that names no method
        for name in [name for name in tensors if name.endswith("_scale")]:
            tensors[name.replace("weight_scale", "scales")] = tensors.pop(name)

    with pytest.raises(Refusal, match="no quantised matrix"):
        measured(files, tmp_path / "other", after=renamed)
    folders = (in_int8(files.folder, tmp_path / "known"), tmp_path / "other", files.folder)
    stored = [inspect_quantised(replace(files, artifact=str(each))) for each in folders]
    assert [each.is_readable for each in stored] == [True, False, False]


@pytest.mark.slow
def test_a_server_is_judged_against_the_folders_own_weights(run, files, tmp_path):
    folders = {
        "good": {},
        "smooth": {"before": smoothed},
        "moved": {"after": nudged},
        "damaged": {"after": doubled},
        "epsilon": {"rms_norm_eps": 0.01},
    }
    matrix = 'checks = ["weights", "decode"]\ndtypes = ["native"]\n'
    for name, how in folders.items():
        folder = in_int8(files.folder, tmp_path / name, **how)
        matrix += f"[models.{name}]\nsource = '{files.folder}'\ntokenizer = '{files.tokenizer}'\n"
        matrix += f"artifact = '{folder}'\n"
    copy = Path(dequantise(ModelFiles(str(tmp_path / "good")), str(tmp_path / "copy")))
    shutil.copytree(files.tokenizer, copy / "tokenizer")
    with serving(copy) as url:
        for name in ("ids", "skewed"):
            matrix += f"[targets.{name}]\ndevice = 'cpu'\nstack = 'openai'\n"
            matrix += f"options.url = '{url(name)}'\n"
        done = run(matrix, "-k", "(-ids- and (weights or good or smooth)) or (good and decode)")
    for name in ("good", "smooth"):
        assert done.not_passed(model=name, target="ids") == []
        assert done.case(model=name, target="ids", check="decode")["evidence"] == "logits"
    assert "moved scales" in " ".join(done.case(model="smooth", check="weights")["gaps"])
    assert "up_proj" in " ".join(done.case(model="moved", check="weights")["gaps"])
    assert done.case(target="skewed", check="decode")["cause"] == "mismatch"
    assert "up_proj" in done.case(model="damaged", check="weights")["message"]
    assert "rms_norm_eps is 0.01" in done.case(model="epsilon", check="weights")["message"]
