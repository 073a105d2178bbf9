"""Checkpoints and caches that their real tools quantise."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import model_table, small_checkpoint
from tests.support.running import MINI, execute, planted_target
from tests.support.stack_questions import assert_green, target

TOOLS = {
    "bitsandbytes": ("nf4-nested", "fp4", "int8"),
    "llm-compressor": ("W4A16_ASYM", "W8A8", "FP8_DYNAMIC"),
    "gptqmodel": ("plain", "reordered", "awq"),
}


def correlate_features(folder):
    """As in a trained model. Where features are independent, GPTQ has no reason to move a row."""
    weights = load_file(file := Path(folder, "model.safetensors"))
    table = weights["model.embed_tokens.weight"]
    directions = torch.linalg.svd(table.float(), full_matrices=False).Vh[: table.shape[1] // 2]
    table.copy_(table.float() @ directions.T @ directions)
    save_file(weights, file, {"format": "pt"})


def quantised(tmp_path, how, is_correlated=False):
    parent = small_checkpoint(tmp_path / "parent", num_key_value_heads=2)
    if is_correlated:
        correlate_features(parent.folder)
    tokenizer = shutil.move(parent.tokenizer, tmp_path / "tokenizer")
    files = replace(parent, folder=str(tmp_path / "quantised"), tokenizer=str(tokenizer))
    script = Path(__file__).with_name("quantise.py")
    made = execute([sys.executable, script, how, parent.folder, tokenizer, files.folder], tmp_path)
    assert made.returncode == 0, made.stdout[-3000:]
    return parent, files


@pytest.mark.parametrize("how", [f"{tool}:{each}" for tool in TOOLS for each in TOOLS[tool]])
def test_it_is_green_and_red_with_a_fault(run, tmp_path, how):
    parent, files = quantised(tmp_path, how)
    shutil.rmtree(parent.folder)

    matrix = 'checks = ["load", "placement", "decode", "generate", "chat", "quality"]\n'
    matrix += model_table(files)
    matrix += target("healthy", "torch", ["native"])
    matrix += planted_target("position_off_by_one", dtype="native")
    finished = run(matrix, "-k", "healthy or decode")
    assert_green(finished, "decode", "generate", "chat", "quality", target="healthy")
    assert "name the float parent" in finished.case(check="quality")["message"]
    case = finished.case(target="position_off_by_one")
    assert (case["verdict"], case["cause"]) == ("fail", "mismatch"), case
    print(f"{how}, with the fault: {case['tolerance_used']}")


@pytest.mark.parametrize(("how", "gap"), [("undamped", "moves rows"), ("awq", "moved scales")])
def test_with_its_parent_it_is_green_and_red_where_the_stack_misreads_it(run, tmp_path, how, gap):
    parent, files = quantised(tmp_path, f"gptqmodel:{how}", is_correlated=True)
    matrix = 'checks = ["weights", "decode", "quality"]\n'
    matrix += model_table(files, f"reference.source = '{parent.folder}'")
    matrix += target("healthy", "torch", ["native"])
    matrix += planted_target("stored_scales_misread", dtype="native")
    finished = run(matrix, "-k", "healthy or decode")
    assert_green(finished, "weights", "decode", "quality", target="healthy")
    assert gap in " ".join(finished.case(check="weights")["gaps"])
    assert finished.case(target="healthy", check="decode")["evidence"] == "logits"
    quality = finished.case(check="quality")
    assert 0 < quality["quality"]["file_kl"] < 2 * quality["kl"], quality
    case = finished.case(target="stored_scales_misread")
    assert (case["verdict"], case["cause"], case["blame"]) == ("fail", "mismatch", "stack"), case
    print(f"{how}, misread: {case['tolerance_used']}")


def test_a_quantised_cache_is_green_red_with_a_fault_and_refused_if_too_coarse(run):
    int8, int4 = (f'options.quantized_cache = "{dtype}"' for dtype in ("int8", "int4"))
    matrix = 'checks = ["decode", "cache"]\n' + MINI + planted_target("layer_skipped", keys=int8)
    matrix += target("healthy", "torch", ["fp32"], keys=int8)
    finished = run(matrix + target("coarse", "torch", ["fp32"], keys=int4))
    assert_green(finished, "decode", "cache", target="healthy")
    assert finished.case(target="layer_skipped", check="decode")["cause"] == "mismatch"
    coarse = finished.case(target="coarse", check="decode")["message"]
    assert coarse.startswith("fp32 with an int4 cache does not suit this model")
