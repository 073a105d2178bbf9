"""The shipped flags and proofs of vLLM's features, on its CPU build.

A start takes a minute, so the four features that need no control of their own share one.
"""

import json
import sys

import pytest

from conformance.matrix.features import VLLM_IN_PROCESS, VLLM_SERVER, shipped_features
from tests.support.llama import tiny_checkpoint

TOGETHER = ("prefix-cache", "chunked-prefill", "speculation", "preemption")
SERVE = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", "{source}"]
SERVE += ["--port", "{port}", "--dtype", "bfloat16", "--enforce-eager", "--max-model-len", "1024"]
SERVE += ["--kv-cache-memory-bytes", "200000000"]
TARGETS = {
    VLLM_SERVER: f'stack = "openai"\noptions.command = {json.dumps(SERVE)}',
    VLLM_IN_PROCESS: 'stack = "vllm"\noptions.engine = '
    "{ enforce_eager = true, max_model_len = 1024, kv_cache_memory_bytes = 200_000_000 }",
}


def matrix(engine, feature):
    return f"""
checks = ["traffic"]
models.tiny.source = '{tiny_checkpoint()}'
[targets.vllm]
device = "cpu"
dtypes = ["bf16"]
features = ["{feature}"]
{TARGETS[engine]}
"""


def _lines(table, prefix):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _lines(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key} = {json.dumps(value)}"


def together(engine):
    tables = [shipped_features(engine)[name] for name in TOGETHER]
    lines = [f"arguments = {json.dumps([w for each in tables for w in each.get('arguments', [])])}"]
    for key in ("options", "proof"):
        lines += [line for each in tables for line in _lines(each.get(key, {}), f"{key}.")]
    return "\n".join(["[features.together]", *dict.fromkeys(lines)])


@pytest.mark.parametrize("engine", TARGETS)
def test_the_features_act_and_are_right(run, engine):
    case = run(matrix(engine, "together") + together(engine), "-m", "together").case()
    assert case["verdict"] == "pass", case["message"]
    for said in (
        "from the prefix cache",
        "chunks have 32",
        "and rejected",
        "preemptions_total rose",
    ):
        assert said in case["proof"]


def test_a_quantised_cache_passes_or_is_refused_by_this_cpu(run):
    case = run(matrix(VLLM_SERVER, "quantised-cache"), "-m", "quantised-cache").case()
    assert case["proof"] or case["cause"] == "not-supported", case
