"""The features of a real llama-server: healthy, faulty, and not acting."""

import json
import os
import sys

import pytest

from conformance.results.folder import read_run
from tests.support.llama import needs_llama_server, tiny_checkpoint, tiny_gguf
from tests.support.running import CHECKOUT, COMMAND, execute

pytestmark = needs_llama_server
ACTING = ["prefix-cache", "chunked-prefill", "speculation", "quantised-cache"]
PROXY = [sys.executable, str(CHECKOUT / "benchmarks" / "servers" / "proxy.py"), "--port", "{port}"]
GRAPHS = """
[features.graphs]
env.GRAPHS = "1"
proof.log_during = "processing task"
"""


def llama(port="{port}"):
    flags = ["--threads", "1", "-c", "4096", "--flash-attn", "off"]
    return [os.environ["LLAMA_SERVER"], "-m", "{artifact}", "--port", port, *flags]


def behind(fault):
    return [
        *PROXY,
        "--fault",
        f"tests.support.feature_faults:{fault}",
        "--",
        *llama("UPSTREAM_PORT"),
    ]


def target(name, command, features, more=""):
    return f"""
[targets.{name}]
device = "cpu"
stack = "openai"
dtypes = ["fp16"]
options.command = {json.dumps(command)}
features = {json.dumps(features)}
{more}
"""


def matrix(*tables, checks=("traffic",)):
    model = f"[models.tiny]\nsource = '{tiny_checkpoint()}'\nartifact = '{tiny_gguf()}'\n"
    return f"checks = {list(checks)}\nlengths = [512]\n{model}{''.join(tables)}"


def cases_of(finished):
    return {case.target.partition("+")[2]: case for case in read_run(finished.folder).cases}


def test_each_feature_of_a_healthy_server_passes_with_its_proof(run):
    finished = run(matrix(target("llama", llama(), [*ACTING, "preemption"])))
    assert finished.status == 0, finished.output
    cases = cases_of(finished)
    assert (cases["preemption"].verdict, cases["preemption"].cause) == ("skip", "not-supported")
    assert {cases[name].verdict for name in ("", *ACTING)} == {"pass"}
    assert " 0 of them reused" not in cases["prefix-cache"].proof
    assert "chunks have 32 tokens" in cases["chunked-prefill"].proof
    assert "drafted tokens and rejected" in cases["speculation"].proof
    assert "left out the top scores" in cases["speculation"].gaps[0]  # see docs/features.md
    assert "K (q8_0)" in cases["quantised-cache"].proof
    table = (finished.folder / "dashboard" / "features.md").read_text(encoding="utf-8")
    assert table.count("passes") >= len(ACTING) and "not supported |" in table


def test_a_fault_that_needs_a_feature_is_blamed_on_it(run):
    faulty = ["speculation"]
    finished = run(matrix(target("llama", behind("OnlyWithFeatures"), faulty)))
    _assert_blamed(finished, faulty)


@pytest.mark.slow
def test_the_other_faults_are_blamed_too_and_explained(run, tmp_path):
    faulty = ["prefix-cache", "chunked-prefill", "quantised-cache", "graphs"]
    finished = run(matrix(target("llama", behind("OnlyWithFeatures"), faulty), GRAPHS))
    _assert_blamed(finished, faulty)
    explain = [*COMMAND, "explain", finished.folder, "tiny", "llama+chunked-prefill", "fp16"]
    done = execute(explain, tmp_path)
    assert done.returncode == 0 and "only with chunked-prefill" in done.stdout, done.stdout


def _assert_blamed(finished, faulty):
    cases = cases_of(finished)
    assert (finished.status, cases[""].verdict) == (1, "pass"), finished.output
    for name in faulty:
        found = cases[name].verdict, cases[name].cause, cases[name].blame
        assert found == ("fail", "mismatch", "feature"), cases[name]
        assert f"This fails only with {name}: the check passes on llama." in finished.output


@pytest.mark.slow
def test_a_fault_of_the_plain_target_is_not_blamed_on_a_feature(run):
    known = '[[known]]\ntarget = "llama+speculation"\ncause = "mismatch"\n'
    finished = run(matrix(target("llama", behind("Always"), ["speculation"]), known))
    found = {name: (case.verdict, case.blame) for name, case in cases_of(finished).items()}
    assert found == {"": ("fail", "stack"), "speculation": ("known", "stack")}, finished.output


def _deaf():
    """A wrapper that drops the flags that are added to it."""
    return ["sh", "-c", f"exec {' '.join(llama())} --no-cache-prompt"]


def test_a_feature_that_does_not_act_has_no_evidence(run):
    text = matrix(target("llama", _deaf(), ACTING, 'server = "llama-server"'))
    case = run(text, "-m", "speculation").case()
    assert (case["verdict"], case["cause"]) == ("error", "no-evidence")
    assert "no drafted token" in case["message"]


@pytest.mark.slow
def test_no_other_feature_passes_without_acting(run):
    own = "[features.unproven]\n[features.idle]\nproof.counter = 'llamacpp:n_decode_total'\n"
    names = [*ACTING, "unproven", "idle"]
    text = matrix(target("llama", _deaf(), names, 'server = "llama-server"'), own)
    cases = run(text, "-k", "llama+ and not speculation").cases
    assert [case["cause"] for case in cases] == ["no-evidence"] * 5, cases


@pytest.mark.slow
def test_only_the_engines_refusal_of_a_flag_is_not_supported(run):
    own = """
[features.refused]
arguments = ["--no-such-flag"]
refusal = "invalid argument: .*"
[features.broken]
arguments = ["--no-such-flag"]
refusal = "other words"
"""
    text = matrix(target("llama", llama(), ["refused", "broken"]), own)
    cases = cases_of(run(text, "-k", "llama+"))
    assert (cases["refused"].verdict, cases["refused"].cause) == ("skip", "not-supported")
    assert "invalid argument: --no-such-flag" in cases["refused"].message
    assert (cases["broken"].verdict, cases["broken"].stage) == ("fail", "load")


@pytest.mark.slow
def test_a_labs_own_feature_is_proven_by_a_counter(run):
    own = "[features.own]\narguments = ['--metrics']\nproof.counter = 'llamacpp:n_decode_total'\n"
    case = run(matrix(target("llama", llama(), ["own"]), own), "-m", "own").case()
    assert case["verdict"] == "pass" and "n_decode_total rose by" in case["proof"], case
