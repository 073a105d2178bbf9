"""llama-server's tokenizer, template and defaults, with SmolLM2."""

import pytest

from benchmarks.servers.gguf_files import write_gguf
from conformance.worker.checkpoints.hub import fetch
from tests.support.llama import llama_server
from tests.support.running import run_matrix
from tests.support.stack_questions import target

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def penalised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    file = write_gguf(fetch(SOURCE, None, weights=True), folder / "smollm2.gguf")
    matrix = f'checks = ["tokenizer", "chat", "tools"]\n[models.smollm2]\nsource = "{SOURCE}"\n'
    with llama_server(file, "--repeat-penalty", "2.0") as url:
        served = target("llama", "openai", ["fp16"], keys=f'options.url = "{url}"')
        return run_matrix(folder, matrix + served)


def test_its_tokenizer_and_its_template_are_the_checkpoints(penalised):
    assert penalised.not_passed() == []
    assert penalised.case(check="tokenizer")["gaps"] == []
    assert "has no tools" in penalised.case(check="tools")["message"]


def test_its_default_penalty_is_the_only_gap(penalised):
    (gap,) = penalised.case(check="chat")["gaps"]
    assert "`repeat_penalty` (2, says the server)" in gap
