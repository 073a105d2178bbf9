"""The chat contract on a real llama-server, with SmolLM2."""

from pathlib import Path

import pytest

from benchmarks.servers.gguf_files import quantise, write_gguf
from benchmarks.servers.proxy import proxy
from conformance.worker.checkpoints.hub import fetch
from tests.support.llama import mended_llama_server
from tests.support.stack_questions import target

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = f'checks = ["stops", "stream", "schema"]\nmodels.smol.source = "{SOURCE}"\n'


@pytest.mark.parametrize("dtype", ["fp16", "int4"])
def test_a_healthy_server_is_green_within_the_budget_of_requests(run, tmp_path, dtype):
    file = write_gguf(Path(fetch(SOURCE, None, weights=True)), tmp_path / "f16.gguf")
    if dtype == "int4":
        file = quantise(file, tmp_path / "q4.gguf", "Q4_0")
    with mended_llama_server(file) as url, proxy(url) as counting:
        keys = f'options.url = "{counting.url}"'
        finished = run(HEAD + target("llama", "openai", [dtype], keys=keys))
    assert finished.not_passed() == []
    assert len(counting.calls) <= 140
