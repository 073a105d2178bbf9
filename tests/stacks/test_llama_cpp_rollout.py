"""`rollout` and `sample` on a real llama-server with SmolLM2. Each case takes minutes."""

import pytest

from benchmarks.servers.gguf_files import quantise, write_gguf
from conformance.worker.checkpoints.hub import fetch
from tests.support.llama import llama_server
from tests.support.running import run_matrix

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("check", ["rollout", "sample"])
def test_a_healthy_q4_file_is_green(check, tmp_path):
    whole = write_gguf(fetch(SOURCE, None, weights=True), tmp_path / "f16.gguf")
    with llama_server(quantise(whole, tmp_path / "q4.gguf", "Q4_0")) as url:
        matrix = f"""
            checks = ["{check}"]
            models.smollm2.source = "{SOURCE}"
            [targets.llama]
            device = "cpu"
            stack = "openai"
            dtypes = ["int4"]
            options.url = "{url}"
        """
        case = run_matrix(tmp_path, matrix).case()
    print(case["tolerance_used"], case["seconds"], case["message"], case["gaps"])
    assert case["verdict"] == "pass", case
    assert case["evidence"] != "coarse"
