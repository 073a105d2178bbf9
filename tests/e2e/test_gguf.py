"""A real llama-server, judged against the GGUF file that it serves."""

import contextlib
import json
import os
import shutil

import pytest

from benchmarks.servers.gguf_files import edit
from benchmarks.servers.proxy import Fault, proxy
from tests.support.checkpoints import small_checkpoint
from tests.support.llama import llama_server, needs_llama_server, tiny_checkpoint, tiny_gguf
from tests.support.running import run_matrix

pytestmark = needs_llama_server

CHECKS = 'checks = ["weights", "decode"]\n'


def model(name, dtype, file=None, source=None):
    table = f"[models.{name}]\nsource = '{source or tiny_checkpoint()}'\ndtypes = ['{dtype}']\n"
    return table + (f"artifact = '{file}'\n" if file else "")


def target(name, options):
    return f"[targets.{name}]\ndevice = 'cpu'\nstack = 'openai'\noptions.{options}\n"


def started(name, *flags, file="{artifact}"):
    command = [os.environ["LLAMA_SERVER"], "-m", str(file), "--port", "{port}", "-t", "1"]
    return target(name, f"command = {json.dumps([*command, '--flash-attn', 'off', *flags])}")


def outcome(run, model, check, **fields):
    case = run.case(model=model, check=check, **fields)
    return case["verdict"], case["cause"], case["message"]


class Naming(Fault):
    """As if the server were on a host where this path leads to another file."""

    def __init__(self, path):
        self.path = str(path)

    def reply(self, call, reply):
        return {**reply, "model_path": self.path} if call.path == "/props" else reply


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, q4 = tmp_path_factory.mktemp("gguf"), tiny_gguf("Q4_K_M")
    rope = edit(tiny_gguf(), folder / "rope.gguf", {"llama.rope.freq_base": 10001.0})
    swap = {"blk.1.ffn_up.weight": lambda data: data[::-1]}
    (cut := folder / "cut.gguf").write_bytes(q4.read_bytes()[:-1000])
    matrix = CHECKS + model("q4", "int4", q4) + model("rope", "fp16", rope)
    matrix += model("damaged", "int4", edit(q4, folder / "damaged.gguf", tensors=swap))
    matrix += model("cut", "int4", cut) + model("missing", "int4", folder / "none.gguf")
    matrix += model("named", "int4") + model("wide", "int8")
    matrix += started("llama") + started("stretched", "--rope-freq-scale", "0.97")
    with contextlib.ExitStack() as servers:
        url = servers.enter_context(llama_server(os.path.relpath(q4)))
        far = servers.enter_context(proxy(url, Naming(tiny_gguf("Q4_0"))))
        matrix += target("here", f"url = '{url}'") + target("far", f"url = '{far.url}'")
        wanted = "(-llama- and not (named or wide)) or q4-stretched or named-here or named-far"
        yield run_matrix(folder, matrix, "-k", f"{wanted} or (wide-here and decode)")


def test_a_healthy_file_is_green_on_logits(served):
    assert served.not_passed(model="q4", target="llama") == []
    case = served.case(model="q4", target="llama", check="decode")
    assert case["evidence"] == "logits" and str(tiny_gguf("Q4_K_M")) in case["message"]
    assert case["scheme"].startswith("int4 as Q4_K and Q6_K")


def test_a_fault_of_the_server_is_not_laid_on_its_file(served):
    assert outcome(served, "q4", "weights", target="stretched")[0] == "pass"
    assert outcome(served, "q4", "decode", target="stretched")[:2] == ("fail", "mismatch")


def test_a_setting_too_small_for_the_logits_is_red_in_a_float_file(served):
    assert outcome(served, "rope", "decode")[0] == "pass"
    verdict, _, message = outcome(served, "rope", "weights")
    assert verdict == "fail"
    assert "llama.rope.freq_base is 10001" in message and "rope_theta is 10000" in message


@pytest.mark.parametrize("check", ["weights", "decode"])
def test_damaged_weights_do_not_become_the_truth(served, check):
    verdict, cause, message = outcome(served, "damaged", check)
    assert (verdict, cause) == ("fail", "mismatch") and "layers.1.mlp.up_proj" in message


@pytest.mark.parametrize(("name", "words"), [("cut", "header promises"), ("missing", "is no")])
def test_a_file_that_is_not_whole_is_an_error(served, name, words):
    verdict, cause, message = outcome(served, name, "decode")
    assert (verdict, cause) == ("error", "model-unavailable") and words in message


def test_a_file_that_the_server_names_needs_no_key(served):
    assert served.not_passed(model="named", target="here") == []
    case = served.case(model="named", target="here", check="decode")
    assert case["evidence"] == "logits" and tiny_gguf("Q4_K_M").name in case["message"]
    declared = served.case(model="q4", target="llama", check="decode")
    assert case["reference_digest"] == declared["reference_digest"]


def test_another_file_of_that_name_is_not_used(served):
    assert outcome(served, "named", "weights", target="far")[0] == "skip"
    case = served.case(model="named", target="far", check="decode")
    assert (case["verdict"], case["evidence"]) == ("pass", "coarse")
    assert "may be another one" in case["message"] and "`artifact`" in case["message"]


def test_a_dtype_that_the_file_contradicts_is_red(served):
    verdict, cause, message = outcome(served, "wide", "decode")
    assert (verdict, cause) == ("fail", "fallback") and "Q4_K" in message and "not int8" in message


@pytest.fixture(scope="module")
def rarer(tmp_path_factory):
    folder, q4 = tmp_path_factory.mktemp("gguf"), tiny_gguf("Q4_0")
    deeper = shutil.copytree(tiny_checkpoint(), folder / "deeper")
    small_checkpoint(folder / "three", num_hidden_layers=3, intermediate_size=512)
    shutil.copytree(folder / "three", deeper, dirs_exist_ok=True)
    matrix = CHECKS + model("other", "int4", q4, deeper) + model("f32", "fp32", tiny_gguf("F32"))
    matrix += model("ternary", "native", tiny_gguf("TQ2_0")) + model("half", "bf16", tiny_gguf())
    matrix += model("q4", "int4", q4) + model("keyless", "int4")
    matrix += started("llama") + started("fixed", file=tiny_gguf("Q4_K_M"))
    wanted = "(-llama- and not keyless) or q4-fixed or keyless-fixed"
    return run_matrix(folder, matrix, "-k", wanted)


@pytest.mark.slow
def test_a_file_of_another_model_is_an_error(rarer):
    for check in ("weights", "decode"):
        verdict, cause, message = outcome(rarer, "other", check)
        assert (verdict, cause) == ("error", "bad-input")
        assert "another model" in message and "llama.block_count is 2" in message


@pytest.mark.slow
def test_an_unknown_type_is_an_error(rarer):
    for check in ("weights", "decode"):
        verdict, cause, message = outcome(rarer, "ternary", check)
        assert (verdict, cause) == ("error", "unreadable-weights") and "type 35" in message


@pytest.mark.slow
def test_a_float_file_must_have_the_declared_dtype(rarer):
    verdict, cause, message = outcome(rarer, "half", "decode")
    assert (verdict, cause) == ("fail", "fallback") and "holds fp16, not bf16" in message
    assert rarer.not_passed(model="f32") == []  # in spite of its cache in fp16


@pytest.mark.slow
def test_a_command_may_name_the_file_itself(rarer):
    assert rarer.not_passed(model="keyless") == []
    assert rarer.case(model="keyless", check="decode")["evidence"] == "logits"


@pytest.mark.slow
def test_a_server_with_another_file_than_the_artifact_is_red_and_says_so(rarer):
    verdict, _, message = outcome(rarer, "q4", "decode", target="fixed")
    assert verdict == "fail" and "may have loaded another file" in message


@pytest.mark.slow
def test_a_streamed_truth_is_stored_under_the_files_contents(run, tmp_path):
    file = shutil.copy(tiny_gguf("Q5_K"), tmp_path / "m.gguf")
    matrix = CHECKS + model("m", "native", file) + started("llama")
    streamed = run(matrix, env={"CONFORMANCE_MEMORY": "50MB"})
    assert streamed.not_passed() == [] and "streamed from disk" in streamed.output
    again = run(matrix, "--conformance-references=require")
    assert again.not_passed() == [] and again.case(check="decode")["evidence"] == "logits"
    shutil.copy(tiny_gguf("Q5_0"), file)
    changed = run(matrix, "--conformance-references=require")
    assert changed.case(check="decode")["cause"] == "no-reference"
