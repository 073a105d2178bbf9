"""The mlx stack against the real MLX and mlx-lm, on the CPU."""

import pytest

from tests.support.running import MINI, planted_target
from tests.support.stack_questions import assert_explained, assert_green, target


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16", "int8", "int4"])
def test_a_healthy_cell_is_green(run, dtype):
    finished = run("lengths = [512]\n" + MINI + target("healthy", "mlx", [dtype]))
    weights = ["weights", "quality"] if dtype.startswith("int") else []
    assert_green(finished, "placement", "decode", "generate", "chat", "long", "shapes", *weights)
    assert finished.case(check="stops")["verdict"] == "pass"
    assert finished.case(check="schema")["cause"] == "not-supported"


@pytest.mark.parametrize("dtype", ["bf16", "int4"])
def test_a_fault_in_a_kernel_is_red(run, dtype):
    faulty = planted_target("mlx_position_off_by_one", dtype=dtype, keys='stack = "mlx"')
    case = run('checks = ["decode"]\n' + MINI + faulty).case()
    assert (case["verdict"], case["cause"], case["blame"]) == ("fail", "mismatch", "stack"), case


def test_explain_writes_a_script_that_shows_the_fault(run):
    faulty = planted_target("mlx_position_off_by_one", keys='stack = "mlx"')
    assert_explained(run('checks = ["decode"]\n' + MINI + faulty))
