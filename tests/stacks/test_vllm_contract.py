"""The chat contract on vLLM's CPU build, as a server with its parsers and in process."""

import json
import sys
from unittest.mock import Mock

import pytest

from benchmarks.servers.reciter import VLLM_FLAGS
from conformance.worker.protocol.exchanges import COMPLETIONS, ApiRequest
from conformance.worker.vendors.vllm.requests import send
from tests.support.reciting import reciter_checkpoint
from tests.support.running import run_matrix
from tests.support.stack_questions import target

ENGINE = "enforce_eager = true, max_model_len = 1024, kv_cache_memory_bytes = 200_000_000"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", "{source}"]
    command += ["--port", "{port}", "--dtype", "float32", "--enforce-eager", *VLLM_FLAGS]
    command += ["--max-model-len", "1024", "--kv-cache-memory-bytes", "200000000"]
    matrix = 'checks = ["stops", "stream", "schema"]\n'
    matrix += f"models.reciter.source = '{reciter_checkpoint()}'\n"
    matrix += target("served", "openai", ["fp32"], keys=f"options.command = {json.dumps(command)}")
    matrix += target("llm", "vllm", ["fp32"], keys=f"options.engine = {{ {ENGINE} }}")
    return run_matrix(tmp_path_factory.mktemp("contract"), matrix)


def test_its_server_keeps_the_contract(finished):
    assert finished.not_passed(target="served") == []
    assert "2 end tokens" in finished.case(target="served", check="stops")["message"]


def test_in_process_it_has_stops_and_schemas_and_no_streams(finished):
    verdicts = {case["check"]: case["verdict"] for case in finished.select(target="llm")}
    assert verdicts == {"stops": "pass", "stream": "skip", "schema": "pass"}
    assert "2 end tokens" in finished.case(target="llm", check="stops")["message"]


def test_an_error_in_a_request_that_was_taken_is_no_refusal():
    llm, request = Mock(), ApiRequest("r", COMPLETIONS, {"prompt": [1, 2], "max_tokens": 4})
    llm.llm_engine.model_config.skip_tokenizer_init = False
    llm.generate.side_effect = ValueError("the mask has another shape")
    llm.llm_engine.has_unfinished_requests.return_value = False
    assert send(llm, None, [request], False)[0].is_refused
    llm.llm_engine.has_unfinished_requests.return_value = True
    with pytest.raises(ValueError, match="another shape"):
        send(llm, None, [request], False)
