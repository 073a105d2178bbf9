"""Checkpoints and caches that their real tools quantise, judged with no float parent."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.checkpoints import model_table, small_checkpoint
from tests.support.running import MINI, execute, planted_target
from tests.support.stack_questions import assert_green, target

TOOLS = {
    "bitsandbytes": ("nf4-nested", "fp4", "int8"),
    "llm-compressor": ("W4A16_ASYM", "W8A8", "FP8_DYNAMIC"),
    "gptqmodel": ("plain", "reordered", "awq"),
}


@pytest.mark.parametrize("how", [f"{tool}:{each}" for tool in TOOLS for each in TOOLS[tool]])
def test_it_is_green_and_red_with_a_fault(run, tmp_path, how):
    parent = small_checkpoint(tmp_path / "parent", num_key_value_heads=2)
    tokenizer = shutil.move(parent.tokenizer, tmp_path / "tokenizer")
    files = replace(parent, folder=str(tmp_path / "quantised"), tokenizer=str(tokenizer))
    script = Path(__file__).with_name("quantise.py")
    made = execute([sys.executable, script, how, parent.folder, tokenizer, files.folder], tmp_path)
    assert made.returncode == 0, made.stdout[-3000:]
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


def test_a_quantised_cache_is_green_red_with_a_fault_and_refused_if_too_coarse(run):
    int8, int4 = (f'options.quantized_cache = "{dtype}"' for dtype in ("int8", "int4"))
    matrix = 'checks = ["decode", "cache"]\n' + MINI + planted_target("layer_skipped", keys=int8)
    matrix += target("healthy", "torch", ["fp32"], keys=int8)
    finished = run(matrix + target("coarse", "torch", ["fp32"], keys=int4))
    assert_green(finished, "decode", "cache", target="healthy")
    assert finished.case(target="layer_skipped", check="decode")["cause"] == "mismatch"
    coarse = finished.case(target="coarse", check="decode")["message"]
    assert coarse.startswith("fp32 with an int4 cache does not suit this model")
