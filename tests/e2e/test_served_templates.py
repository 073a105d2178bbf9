"""`tokenizer`, `chat` and `tools` on a real llama-server with the reciter, healthy and faulty."""

import contextlib
import json
import subprocess

import pytest

from benchmarks.servers.proxy import proxy
from benchmarks.servers.reciter import TEMPLATE
from tests.support import template_faults as faults
from tests.support.llama import llama_server, needs_llama_server
from tests.support.reciting import reciter_checkpoint, reciter_gguf
from tests.support.running import run_matrix

pytestmark = needs_llama_server
CHECKS = ("tokenizer", "chat", "tools")
COMPACT = TEMPLATE.replace("tool | tojson", "tool | tojson(separators=(',', ':'))")
# A target costs a worker's start, so each has a fault for several checks: flags, and the proxy's.
TARGETS = {
    "healthy": ([], []),
    "a": ([], [faults.Normalises, faults.OtherWord, faults.StreamLosesBrace]),
    "b": ([], [faults.CleansSpaces, faults.ChatRouteAlone, faults.NumbersAsText]),
    "c": ([], [faults.IgnoresThinking, faults.DropsResults]),
    "hiding": (["--reasoning-format", "none"], [faults.ShowsNothing, faults.OtherWord]),
    "bos": (["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"], [faults.RefusesTools]),
    "flags": (["--repeat-penalty", "9", "--chat-template", COMPACT], []),
    "unparsed": (["--skip-chat-parsing"], [faults.WritesNull]),
}
SLOW = {"b", "c", "unparsed"}
# The cause of each red case, and what its message says.
REDS = {
    ("bos", "tokenizer"): ("tokenizer-contract", "adds a BOS before 'The capital"),
    ("a", "tokenizer"): ("tokenizer-contract", r"gives 'e\u0301' other ids"),
    ("b", "tokenizer"): ("tokenizer-contract", "decodes the ids of ' , . ' wrongly"),
    ("a", "chat"): ("chat-template", "make honey.<|im_end|>"),
    ("b", "chat"): ("chat-template", "The server's /apply-template gives"),
    ("c", "chat"): ("chat-template", "On the request with thinking off"),
    ("bos", "chat"): ("chat-template", "it has '<|endoftext|><|im_start|>user"),
    ("hiding", "chat"): ("chat-template", "first scores are not the reference's"),
    ("unparsed", "chat"): ("chat-template", "On the request with null content"),
    ("c", "tools"): ("chat-template", '{"table": 12}'),
    ("flags", "tools"): ("chat-template", "only in its JSON's spacing"),
    ("unparsed", "tools"): ("tool-call", "lacks the calls that the model wrote"),
    ("b", "tools"): ("tool-call", "the whole reply has other arguments"),
    ("a", "tools"): ("tool-call", "the streamed reply has arguments that are not JSON"),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    yield from run_on([name for name in TARGETS if name not in SLOW], tmp_path_factory)


@pytest.fixture(scope="module")
def served_slowly(tmp_path_factory):
    yield from run_on(sorted(SLOW), tmp_path_factory)


def run_on(targets, tmp_path_factory):
    """Yields the run, and the proxy of each target."""
    matrix = f'dtypes = ["fp16"]\nchecks = {list(CHECKS)}\n'
    matrix += f'[models.reciter]\nsource = "{reciter_checkpoint()}"\n'
    with contextlib.ExitStack() as running:
        proxies = {}
        for name in targets:
            flags, planted = TARGETS[name]
            url = running.enter_context(llama_server(reciter_gguf(), "--jinja", *flags))
            fault = faults.Together([each() for each in planted])
            proxies[name] = running.enter_context(proxy(url, fault))
            matrix += f'[targets.{name}]\ndevice = "cpu"\nstack = "openai"\n'
            matrix += f'options.url = "{proxies[name].url}"\n'
        yield run_matrix(tmp_path_factory.mktemp("templates"), matrix), proxies


def test_a_healthy_server_is_green_in_few_requests(served):
    run, proxies = served
    assert run.not_passed(target="healthy") == []
    tokenizer, chat, tools = (run.case(target="healthy", check=check) for check in CHECKS)
    assert "225 hard strings get the ids" in tokenizer["message"]
    assert "the prompts of 7 other requests" in chat["message"]
    assert "8 calls and 2 thoughts" in tools["message"]
    assert tokenizer["gaps"] == tools["gaps"] == []
    assert "template" not in str(chat["gaps"]) and "default" not in str(chat["gaps"])
    assert len(proxies["healthy"].calls) <= 160


@pytest.mark.parametrize(
    ("target", "check"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case[0] in SLOW)) for case in REDS],
)
def test_a_fault_is_red_with_its_cause_and_a_request_that_runs(request, target, check):
    run, proxies = request.getfixturevalue("served_slowly" if target in SLOW else "served")
    cause, words = REDS[target, check]
    case = run.case(target=target, check=check)
    assert (case["verdict"], case["cause"]) == ("fail", cause), case["message"]
    assert words in case["message"]
    repeat, before = case["reproduction"], len(proxies[target].calls)
    assert repeat["expected"] != repeat["came"]
    answer = subprocess.run(repeat["curl"], shell=True, capture_output=True, check=True).stdout
    assert len(proxies[target].calls) == before + 1
    assert answer.startswith(b"data:") or "error" not in json.loads(answer)


def test_a_server_that_shows_no_ids_passes_with_gaps(served):
    run, _ = served
    for check, gap in (("tokenizer", "their number"), ("tools", "their length")):
        assert run.not_passed(target="hiding", check=check) == []
        assert gap in " ".join(run.case(target="hiding", check=check)["gaps"])


def test_a_default_that_changes_a_plain_reply_is_named(served):
    case = served[0].case(target="flags", check="chat")
    assert case["verdict"] == "pass"
    assert "`repeat_penalty` (9, says the server) changes the reply" in " ".join(case["gaps"])


def test_a_server_with_no_reasoning_parser_is_not_red(served):
    case = served[0].case(target="hiding", check="tools")
    assert case["verdict"] == "pass", case["message"]
    assert "leaves thoughts in the content" in " ".join(case["gaps"])


def test_a_clean_refusal_is_neither_green_nor_red(served):
    case = served[0].case(target="bos", check="tools")
    assert (case["verdict"], case["cause"]) == ("skip", "not-supported")
    assert [each["what"] for each in case["unsupported"]] == ["tools"]
