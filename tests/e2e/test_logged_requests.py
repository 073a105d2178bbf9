"""A log of whole requests as a prompts file, on the real llama-server and on torch."""

import json
import sys

import pytest

from benchmarks.servers import proxy as proxy_module
from benchmarks.servers.proxy import proxy
from conformance.quickstart.ticket import write_ticket
from conformance.results.folder import read_run
from conformance.shipped import FIXTURES
from tests.support.llama import llama_server, mended_llama_server, needs_llama_server
from tests.support.log_faults import CANARY, LINE_OF, BreaksEachLine, QuotesTheRequest, lines
from tests.support.reciting import reciter_checkpoint, reciter_gguf
from tests.support.running import CHECKOUT, COMMAND, CPU, execute, run_matrix

pytestmark = needs_llama_server
CAUSES = {
    "chat": "chat-template",
    "tools": "tool-call",
    "schema": "schema-violated",
    "stops": "stop-ignored",
    "stream": "stream-differs",
}
DROPS_A_TOOL = """
import transformers

class Stack:
    def place(self, model, dtype):
        base = transformers.PreTrainedTokenizerBase
        render = base.apply_chat_template

        def without_some(*given, tools=None, **more):
            return render(*given, tools=None if "find_" in str(tools) else tools, **more)

        base.apply_chat_template = without_some
        return model
"""


def top(folder, private):
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, lines(FIXTURES))))
    return f"""
        checks = {json.dumps(list(LINE_OF))}
        prompts = [{{ file = "log.jsonl", private = {json.dumps(private)} }}]
        models.reciter.source = '{reciter_checkpoint()}'
    """


def server(name, options):
    return f'[targets.{name}]\ndevice = "cpu"\nstack = "openai"\ndtypes = ["fp16"]\n{options}\n'


def at(name, url):
    return server(name, f'options.url = "{url}"')


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """The suite starts the faulty server, which logs every request."""
    folder = tmp_path_factory.mktemp("private")
    command = [sys.executable, proxy_module.__file__, "--port", "{port}", "--fault"]
    command += ["tests.support.log_faults:BreaksEachLine", "--", "${LLAMA_SERVER}", "--verbose"]
    command += ["-m", str(reciter_gguf()), "--host", "127.0.0.1", "--port", "UPSTREAM_PORT"]
    command += ["--threads", "1"]
    with mended_llama_server(reciter_gguf()) as url:
        faulty = server("faulty", f"options.command = {json.dumps(command)}")
        return run_privately(folder, at("healthy", url) + faulty)


def run_privately(folder, targets):
    exports = [f"--junitxml={folder / 'out/junit.xml'}", f"--alluredir={folder / 'out/allure'}"]
    return run_matrix(folder, top(folder, True) + targets, *exports)


def assert_nothing_is_written(finished):
    """Returns the names of the files that were searched."""
    folder, out = finished.folder, finished.folder.parent / "out"
    report = execute([*COMMAND, "report", folder, "--out", out / "site"], CHECKOUT)
    assert write_ticket(read_run(folder), folder)
    files = [file for each in (folder, out) for file in each.rglob("*") if file.is_file()]
    assert {".xml", ".html", ".md", ".jsonl"} <= {file.suffix for file in files}
    written = {str(file): file.read_text("utf-8", "replace") for file in files}
    for name, text in {**written, "the terminal": finished.output + report.stdout}.items():
        for secret in (CANARY, "goodbye for", "and onwards"):  # the last two are of replies
            assert secret not in text.lower(), name
    return [file.name for file in files]


def test_a_healthy_server_passes_each_line(private):
    assert private.not_passed(target="healthy") == []
    counts = {"chat": 6, "tools": 2, "schema": 1, "stops": 3, "stream": 2}
    for check, count in counts.items():
        assert (
            f"judged: {count} of your {count} "
            in private.case(target="healthy", check=check)["message"]
        )
    gaps = private.case(target="healthy", check="tools")["gaps"]
    assert "For request log.jsonl:6, the reply was judged only without `tool_choice`." in gaps
    assert "log.jsonl:2" not in " ".join(gaps)


@pytest.mark.parametrize("check", LINE_OF)
def test_a_red_names_the_line(private, check):
    case = private.case(target="faulty", check=check)
    assert (case["verdict"], case["cause"], case["reproduction"]) == ("fail", CAUSES[check], None)
    assert f"On request log.jsonl:{LINE_OF[check]}," in case["message"]


def test_nothing_of_a_private_request_is_written(private):
    assert "reciter-faulty-fp16.server.log" in assert_nothing_is_written(private)


@pytest.mark.slow
def test_an_error_that_quotes_a_private_request_is_withheld(tmp_path):
    with llama_server(reciter_gguf()) as url, proxy(url, QuotesTheRequest(502)) as quoting:
        finished = run_privately(tmp_path, at("quotes", quoting.url))
    assert [case["cause"] for case in finished.cases] == ["server-error"] * len(LINE_OF)
    assert_nothing_is_written(finished)


@pytest.mark.slow
def test_torch_renders_the_tools_and_states_the_rest(tmp_path):
    (tmp_path / "drops.py").write_text(DROPS_A_TOOL)
    drops = '[targets.drops]\ndevice = "cpu"\ndtypes = ["fp32"]\nstack = "drops.py:Stack"\n'
    finished = run_privately(tmp_path, CPU + 'dtypes = ["fp32"]\n' + drops)
    assert "judged: 2 of your 2 " in finished.case(target="cpu", check="tools")["message"]
    gaps = finished.case(target="cpu", check="chat")["gaps"]
    for line, key in (("3", "response_format"), ("4, log.jsonl:5", "stop"), ("6", "tool_choice")):
        assert f"For log.jsonl:{line}, the model was not given the key `{key}`." in gaps
    case = finished.case(target="drops", check="tools")
    assert case["cause"] == "chat-template" and "On request log.jsonl:6," in case["message"]
    assert_nothing_is_written(finished)


@pytest.mark.slow
def test_a_public_request_has_a_reproduction_and_a_refusal_is_a_gap(run, tmp_path):
    with (
        mended_llama_server(reciter_gguf()) as url,
        proxy(url, BreaksEachLine()) as faulty,
        proxy(url, QuotesTheRequest(400)) as refusing,
    ):
        matrix = top(tmp_path, False)
        finished = run(matrix + at("faulty", faulty.url) + at("refusing", refusing.url))
    for check, line in LINE_OF.items():
        assert CANARY in finished.case(target="faulty", check=check)["reproduction"]["curl"]
        case = finished.case(target="refusing", check=check)
        assert case["verdict"] == "pass" and f"log.jsonl:{line}" in " ".join(case["gaps"])
