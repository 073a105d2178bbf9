"""The real Intel NPU library, on its CPU fallback."""

import pytest

from tests.quantised import CHECKS, INT4_FAULTS, assert_caught_at_int4, assert_healthy, target
from tests.running import MINI, run_matrix

DTYPES = ["fp16", "int8", "int4"]


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    matrix = CHECKS + MINI + target("healthy", "npu-library", DTYPES)
    return run_matrix(tmp_path_factory.mktemp("cells"), matrix)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_healthy_cell_is_green(cells, dtype):
    assert_healthy(cells, dtype)


@pytest.mark.parametrize("fault", INT4_FAULTS)
def test_a_fault_is_red_at_int4(tmp_path, fault):
    assert_caught_at_int4(tmp_path, "npu-library", fault)
