"""When a reference is streamed, and how CONFORMANCE_MEMORY is read."""

import pytest

from conformance.matrix.layers import MatrixError
from conformance.matrix.read import read_matrix
from conformance.references.memory_budget import MemoryNeed
from conformance.supervisor.errors import WorkerRefused

GB = 10**9
SEVEN_B = MemoryNeed(whole=31 * GB, streamed=GB // 2)


def limit(text, tmp_path):
    cells = read_matrix("smoke", tmp_path, {"CONFORMANCE_MEMORY": text}).cells
    return next(iter(cells.values())).memory_limit


@pytest.mark.parametrize(
    ("text", "size"),
    [("4GB", 4 * GB), (" 4 gb", 4 * GB), ("4G", 4 * GB), ("1.5GiB", 3 << 29), ("", None)],
)
def test_a_size_as_people_write_it(tmp_path, text, size):
    assert limit(text, tmp_path) == size


@pytest.mark.parametrize("text", ["4", "lots", "-1GB", "0GB", "4,5GB"])
def test_what_is_no_size_is_refused(tmp_path, text):
    with pytest.raises(MatrixError, match=r"CONFORMANCE_MEMORY: .* write it like 4GB"):
        limit(text, tmp_path)


def test_a_model_is_streamed_only_if_it_does_not_fit():
    assert SEVEN_B.streamed_in(64 * GB, None) is None
    assert SEVEN_B.streamed_in(16 * GB, None) == 15.6 * GB
    assert SEVEN_B.streamed_in(64 * GB, 2 * GB) == 1.6 * GB
    assert SEVEN_B.streamed_in(2 * GB, 64 * GB) == 1.6 * GB


def test_too_little_even_for_that_names_the_limit_that_binds():
    with pytest.raises(WorkerRefused, match=r"its host has 0.100 GB to spare"):
        SEVEN_B.streamed_in(GB // 2, 64 * GB)
    with pytest.raises(WorkerRefused, match=r"CONFORMANCE_MEMORY allows 0.100 GB"):
        SEVEN_B.streamed_in(64 * GB, GB // 10)
