"""vLLM's tokenizer, template and parsers, with the reciter."""

import json
import sys

from benchmarks.servers.reciter import VLLM_FLAGS
from tests.support.reciting import reciter_checkpoint
from tests.support.stack_questions import target


def test_its_prompts_and_its_parsers_are_right(run):
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", "{source}"]
    command += ["--port", "{port}", "--dtype", "bfloat16", "--enforce-eager"]
    command += ["--kv-cache-memory-bytes", "200000000", *VLLM_FLAGS]
    keys = f'options.command = {json.dumps(command)}\nenv.VLLM_NO_USAGE_STATS = "1"'
    matrix = 'checks = ["tokenizer", "chat", "tools"]\n'
    matrix += f'[models.reciter]\nsource = "{reciter_checkpoint()}"\n'
    finished = run(matrix + target("served", "openai", ["bf16"], keys=keys))
    assert finished.not_passed() == []
    assert finished.case(check="tokenizer")["gaps"] == []
    tools = finished.case(check="tools")
    assert "8 calls and 2 thoughts" in tools["message"] and tools["gaps"] == []
