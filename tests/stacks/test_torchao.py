"""torchao's other schemes. Its plain ones are in the project's own tests."""

import pytest

from tests.quantised import CHECKS, assert_healthy, target
from tests.running import MINI, run_matrix

SCHEMES = """
[quantizations]
w8a8 = { bits = 8, activations = "int8" }
w4a8 = { bits = 4, activations = "int8" }
q4-asym = { bits = 4, group_size = 64, symmetric = false, compute = "bf16" }
"""
DTYPES = {
    "int8": "symmetric int8 by row",
    "fp8": "fp8 by row",
    "w8a8": "int8 activations",
    "w4a8": "int4 in groups of 32, int8 activations",
    "q4-asym": "asymmetric int4 in groups of 64, computed in bf16",
}


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    matrix = CHECKS + SCHEMES + MINI + target("healthy", "torchao", list(DTYPES))
    return run_matrix(tmp_path_factory.mktemp("torchao"), matrix)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_cell_is_green_and_its_scheme_is_read(cells, dtype):
    assert DTYPES[dtype] in assert_healthy(cells, dtype)["scheme"]
