"""A compressed-tensors folder on vLLM's CPU build, against the truth of its own weights."""

from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.servers.proxy import proxy
from tests.stacks.test_vllm import in_process, vllm_server
from tests.support.checkpoints import model_table, small_checkpoint
from tests.support.folders import in_int8
from tests.support.stack_questions import target

QUALITY = 'checks = ["quality"]\n'
CHECKS = 'checks = ["weights", "decode"]\n'


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    files = small_checkpoint(folder / "mini", num_key_value_heads=2)
    artifact = in_int8(files.folder, folder / "int8", rounds_inputs=True, dtype="bfloat16")
    return replace(files, artifact=str(artifact))


def assert_sharp(finished, files):
    assert finished.not_passed(check="weights") == []
    case = finished.case(check="decode")
    print(case["scheme"], case["tolerance_used"])
    flags = Path("/proc/cpuinfo").read_text()
    saturates = "avx2" in flags and "vnni" not in flags  # a fault: see docs/tested.md
    assert (case["verdict"], case["cause"]) == (
        ("fail", "mismatch") if saturates else ("pass", None)
    )
    assert case["evidence"] == "logits" and files.artifact in case["message"]


def test_an_artifact_in_process(run, files):
    model = model_table(files, f"artifact = '{files.artifact}'")
    assert_sharp(run(CHECKS + model + in_process("native")), files)


def test_a_server_of_this_host_needs_no_artifact(run, files, tmp_path):
    with vllm_server(replace(files, folder=files.artifact), tmp_path / "server.log") as url:
        served = target("served", "openai", ["int8"], keys=f'options.url = "{url}"')
        assert_sharp(run(CHECKS + model_table(files) + served), files)


def assert_judged(case):
    print(case["tolerance_used"], case["message"])
    flags = Path("/proc/cpuinfo").read_text()
    saturates = "avx2" in flags and "vnni" not in flags  # a fault: see docs/tested.md
    assert case["cause"] == ("mismatch" if saturates else None), case
    assert (case["evidence"], case["gaps"], case["quality"]["positions"]) == ("logits", [], 1024)


def assert_measured(case):
    assert_judged(case)
    parts = case["quality"]["file_kl"] + case["quality"]["added_kl"]
    assert case["kl"] == pytest.approx(parts, rel=0.2)


def test_in_process(run, files):
    model = model_table(files, f"artifact = '{files.artifact}'")
    assert_measured(run(QUALITY + model + in_process("native")).case())


def test_a_server_takes_one_request_for_each_passage(run, files, tmp_path):
    with (
        vllm_server(replace(files, folder=files.artifact), tmp_path / "server.log") as url,
        proxy(url) as counted,
    ):
        served = target("served", "openai", ["int8"], keys=f'options.url = "{counted.url}"')
        model = model_table(files, f"artifact = '{files.artifact}'")
        orphan = model_table(replace(files, folder=files.artifact)).replace("mini]", "orphan]")
        native = target("own", "openai", ["native"], keys=f'options.url = "{url}"')
        finished = run(
            QUALITY + model + orphan + served + native, "-k", "mini-served or orphan-own"
        )
    assert_measured(finished.case(model="mini"))
    assert sum("prompt_logprobs" in call.asked for call in counted.calls) == 8
    assert len(counted.calls) < 50
    alone = finished.case(model="orphan")
    assert_judged(alone)
    assert (alone["kl"], alone["quality"]["file_kl"]) == (None, None)
