"""The real IPEX 2.8, on the CPU."""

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

DTYPES = ["fp32", "int8", "int4"]


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    matrix = CHECKS + MINI + target("healthy", "ipex", DTYPES)
    return run_matrix(tmp_path_factory.mktemp("cells"), matrix)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_cell_is_green(cells, dtype):
    assert_healthy(cells, dtype)


@pytest.mark.parametrize("fault", INT4_FAULTS)
def test_a_fault_is_red_at_int4(tmp_path, fault):
    assert_caught_at_int4(tmp_path, "ipex", fault)


def test_a_model_that_it_does_not_know_is_a_fallback(run):
    unknown = '[models.other]\narchitecture = "olmo"\n'
    case = run('checks = ["placement"]\n' + unknown + target("t", "ipex", ["fp32"])).case()
    assert (case["cause"], case["message"]) == (
        "fallback",
        "ipex.llm.optimize left OlmoForCausalLM unoptimised.",
    )


def test_a_traced_graph_is_narrowed_from_outside(run):
    faulty = planted_target("position_off_by_one", keys='stack = "ipex"')
    assert_explained(
        run('checks = ["decode"]\n' + MINI + faulty), "hides its modules", "only with the cache"
    )
