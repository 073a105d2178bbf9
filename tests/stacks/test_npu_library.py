"""The real Intel NPU library, on its CPU fallback."""

import pytest

from tests.running import MINI, planted_target, run_matrix
from tests.stack_questions import (
    CHECKS,
    INT4_FAULTS,
    assert_caught_at_int4,
    assert_explained,
    assert_healthy,
    target,
)

DTYPES = ["fp16", "int8", "int4"]
MISTRAL = MINI.replace("llama", "mistral")  # whose attention the library does not replace


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    matrix = CHECKS + MISTRAL + target("healthy", "npu-library", DTYPES)
    return run_matrix(tmp_path_factory.mktemp("cells"), matrix)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_cell_is_green(cells, dtype):
    assert_healthy(cells, dtype)


@pytest.mark.parametrize("fault", INT4_FAULTS)
def test_a_fault_is_red_at_int4(tmp_path, fault):
    assert_caught_at_int4(tmp_path, "npu-library", fault, MISTRAL)


def test_its_silent_fallbacks_are_red(run):
    targets = target("npu", "npu-library", ["fp16"], "npu") + target("cpu", "npu-library", ["int8"])
    done = run('checks = ["placement"]\n' + MINI + targets)
    assert {case["cause"] for case in done.cases} == {"fallback"}
    assert "finds no NPU, and ran the model on the CPU" in done.case(target="npu")["message"]
    assert "left in float, first model.layers.0.self_attn" in done.case(target="cpu")["message"]


def test_a_fault_has_a_script(run):
    faulty = planted_target("layer_skipped", dtype="fp16", keys='stack = "npu-library"')
    assert_explained(run('checks = ["decode"]\n' + MISTRAL + faulty))
