"""A GGUF file's header is read, or refused with the reason."""

import struct

import gguf
import numpy as np
import pytest

from conformance.worker.checkpoints.contents import digest_artifact
from conformance.worker.checkpoints.gguf_header import read_header
from conformance.worker.protocol.frames import Refusal


def written(path, **how):
    out = gguf.GGUFWriter(path, "llama", **how)
    out.add_custom_alignment(64)
    out.add_rope_freq_base(500.0)
    out.add_token_list(["a", "你好"])
    out.add_head_count([2, 4])
    out.add_tensor("norm", np.ones(3, "f4"))
    out.add_tensor("matrix", np.ones((32, 36), "u1"), raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    for step in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file):
        step()
    out.close()
    return path


def test_it_agrees_with_the_packages_own_reader(tmp_path):
    header = read_header(file := written(tmp_path / "m.gguf"))
    assert header.metadata["llama.rope.freq_base"] == 500
    assert header.metadata["llama.attention.head_count"] == [2, 4]
    assert {name: (t.offset, t.bytes, t.shape) for name, t in header.tensors.items()} == {
        t.name: (t.data_offset, t.n_bytes, tuple(t.shape[::-1]))
        for t in gguf.GGUFReader(file).tensors
    }


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    data = (file := written(tmp_path / "m.gguf")).read_bytes()
    for length in (*range(0, len(data), 7), len(data) - 1):
        file.write_bytes(data[:length])
        with pytest.raises(Refusal, match="again") as refused:
            digest_artifact(str(file))
        assert refused.value.cause == "model-unavailable"


@pytest.mark.parametrize(
    "data",
    [
        b"<!DOCTYPE html><html>Sign in to download this file</html>",
        b"GGUF" + struct.pack("<IQQ", 3, 1 << 62, 1 << 62) + bytes(100),
        b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 63),
        b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 1 << 62) + b"\xff" * 64,
    ],
)
def test_what_is_no_header_is_refused(tmp_path, data):
    (file := tmp_path / "M.GGUF").write_bytes(data)
    with pytest.raises(Refusal, match="is not a GGUF file"):
        digest_artifact(str(file))


def test_a_big_endian_file_is_unreadable_but_may_be_served(tmp_path):
    file = written(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG)
    assert digest_artifact(str(file))
    with pytest.raises(Refusal, match="little-endian") as refused:
        read_header(file)
    assert refused.value.cause == "unreadable-weights"
