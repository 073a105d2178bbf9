"""The openai stack against a real llama-server, with SmolLM2."""

import contextlib
import sys

import pytest

from benchmarks.servers.gguf_files import write_gguf
from conformance.worker.checkpoints.hub import fetch
from tests.support.llama import llama_server
from tests.support.running import COMMAND, execute, run_matrix

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, urls = tmp_path_factory.mktemp("llama"), {}
    matrix = f'dtypes = ["fp16"]\nlengths = [512]\n[models.smollm2]\nsource = "{SOURCE}"\n'
    with contextlib.ExitStack() as servers:
        for name, metadata in (("healthy", {}), ("wrong-rope", {"llama.rope.freq_base": 110000})):
            file = write_gguf(fetch(SOURCE, None, weights=True), folder / f"{name}.gguf", metadata)
            # The penalty is a default that the suite has to turn off.
            urls[name] = servers.enter_context(llama_server(file, "--repeat-penalty", "1.5"))
            matrix += f'[targets.{name}]\ndevice = "cpu"\nstack = "openai"\n'
            matrix += f'options = {{ url = "{urls[name]}" }}\n'
        wanted = "(healthy and not (test_rollout or test_sample)) or decode"  # those have a file
        yield run_matrix(folder, matrix, "-k", wanted), urls


def test_healthy_f16_is_green(served):
    run, _ = served
    for check in ("load", "decode", "generate", "chat", "long", "repeat", "shapes", "concurrent"):
        assert run.not_passed(target="healthy", check=check) == []
        print(check, run.case(target="healthy", check=check)["tolerance_used"])
    assert run.case(target="healthy", check="decode")["evidence"] == "logits"


def test_stops_is_red_for_the_servers_own_two_breaches(served):
    case = served[0].case(target="healthy", check="stops")
    assert (case["cause"], case["message"].count("On ")) == ("stop-ignored", 2)
    assert "it held back" in case["message"] and "`stop` that is no list" in case["message"]


def test_a_rope_base_ten_percent_off_is_red_and_has_a_script(served):
    run, urls = served
    case = run.case(target="wrong-rope", check="decode")
    assert (case["verdict"], case["cause"]) == ("fail", "mismatch")
    print(
        execute(
            [*COMMAND, "explain", run.folder, "smollm2", "wrong-rope", "fp16"], run.folder
        ).stdout
    )
    (script,) = run.folder.glob("explanations/*.py")
    for name, status in (("wrong-rope", 1), ("healthy", 0)):
        assert execute([sys.executable, script, urls[name]], run.folder).returncode == status
