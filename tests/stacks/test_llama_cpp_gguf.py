"""SmolLM2's quantised files on a real llama-server, against the truth of their own weights."""

import json
import os

import pytest

from benchmarks.servers.gguf_files import quantise, write_gguf
from conformance.worker.checkpoints.hub import fetch
from tests.support.running import run_matrix

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = {"Q4_0": "int4", "Q4_K_M": "int4", "Q8_0": "int8"}
HEALTHY = {"healthy": "", "no-flash": "--flash-attn off"}
FAULTS = {
    "half-base": "--rope-freq-base 50000",
    "tenth-base": "--rope-freq-base 10000",
    "rope-scale": "--rope-freq-scale 0.9",
    "q4-cache": "-ctk q4_0 -ctv q4_0",
    "epsilon": "--override-kv llama.attention.layer_norm_rms_epsilon=float:0.01",
}
TOO_SMALL = {"base-off": "--rope-freq-base 110000"}  # only the file's metadata would show it


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, matrix = tmp_path_factory.mktemp("gguf"), 'checks = ["weights", "decode"]\n'
    whole = write_gguf(fetch(SOURCE, None, weights=True), folder / "f16.gguf")
    for kind, dtype in FILES.items():
        file = quantise(whole, folder / f"{kind}.gguf", kind)
        matrix += f"[models.{kind}]\nsource = '{SOURCE}'\nartifact = '{file}'\n"
        matrix += f"dtypes = ['{dtype}']\n"
    server = [os.environ["LLAMA_SERVER"], "-m", "{artifact}", "--port", "{port}", "-t", "1"]
    for name, flags in {**HEALTHY, **FAULTS, **TOO_SMALL}.items():
        matrix += f"[targets.{name}]\ndevice = 'cpu'\nstack = 'openai'\n"
        matrix += f"options.command = {json.dumps([*server, '-c', '2048', *flags.split()])}\n"
    run = run_matrix(folder, matrix, "-k", "healthy or (Q4_0 and decode)")
    for case in run.cases:
        print(*map(case.get, ("model", "target", "check", "tolerance_used", "seconds", "message")))
    return run


def test_healthy_files_are_green_on_logits(served):
    for target in HEALTHY:
        assert served.not_passed(target=target) == []
        assert {case["evidence"] for case in served.select(target=target, check="decode")} == {
            "logits"
        }


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_quantisation_noise_would_hide_is_red(served, fault):
    case = served.case(target=fault, check="decode")
    assert (case["verdict"], case["cause"]) == ("fail", "mismatch")
