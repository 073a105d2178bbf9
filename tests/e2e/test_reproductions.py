"""A breach of the chat contract comes with a `curl` line, which real curl repeats."""

import html
import json
import re
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.servers import proxy as proxy_module
from benchmarks.servers.proxy import proxy
from conformance.quickstart.ticket import write_ticket
from conformance.results.folder import read_run
from tests.support import breaches
from tests.support.llama import mended_llama_server, needs_llama_server, tiny_checkpoint, tiny_gguf
from tests.support.running import CHECKOUT, COMMAND, execute, run_matrix
from tests.support.servers import free_port, program, serving, wait_until

pytestmark = needs_llama_server
KEY = "sk-4f9a71c2e8b35d06"
FAULT = "tests.support.breaches:LeaksStopIntoStream"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """One server that runs already and wants a key, and one that the suite starts."""
    folder = tmp_path_factory.mktemp("reproductions")
    command = [sys.executable, proxy_module.__file__, "--port", "{port}"]
    command += ["--fault", FAULT, "--", "${LLAMA_SERVER}"]
    command += ["-m", str(tiny_gguf()), "--host", "127.0.0.1", "--port", "UPSTREAM_PORT", "-t", "1"]
    with (
        mended_llama_server(tiny_gguf(), "--api-key", KEY) as url,
        proxy(url, breaches.GARBLES_STREAMS) as garbling,
    ):
        matrix = f"""
            checks = ["stops", "stream", "schema"]
            models.tiny.source = '{tiny_checkpoint()}'
            [targets.running]
            device = "cpu"
            stack = "openai"
            dtypes = ["fp16"]
            options = {{ url = "{garbling.url}", api_key = "{KEY}" }}
            [targets.started]
            device = "cpu"
            stack = "openai"
            dtypes = ["fp16"]
            options.command = {json.dumps(command)}
        """
        wanted = "running or test_stops"
        yield run_matrix(folder, matrix, "-k", wanted, f"--junitxml={folder / 'junit.xml'}")


def streamed_text(line, **variables):
    program("curl", "curl")
    done = execute(["sh", "-c", line], CHECKOUT, {"no_proxy": "127.0.0.1", **variables})
    events = re.findall(r"^data: (\{.*)$", done.stdout, re.M)
    return "".join(breaches.text_of(json.loads(event)) for event in events)


def test_only_the_broken_check_is_red(finished):
    assert [each[2] for each in finished.not_passed(target="running")] == ["stream"]
    assert finished.case(target="running", check="schema")["reproduction"] is None


def test_the_line_brings_what_the_case_says_came(finished):
    found = finished.case(target="running", check="stream")["reproduction"]
    assert found["variables"].keys() == {"SERVER_API_KEY"}
    assert "\ufffd" in found["came"] and "\ufffd" not in found["expected"]
    assert streamed_text(found["curl"], SERVER_API_KEY=KEY) == json.loads(found["came"])
    assert streamed_text(found["curl"], SERVER_API_KEY="wrong") == ""


def test_a_started_server_can_be_started_again(finished, tmp_path):
    found = finished.case(target="started")["reproduction"]
    port = free_port()  # 8080 may be taken on this machine
    start = found["start"].replace("--port 8080", f"--port {port}")
    line = found["curl"].replace("//127.0.0.1:8080/", f"//127.0.0.1:{port}/")
    assert start != found["start"] and line != found["curl"]
    hidden = dict.fromkeys(found["variables"], FAULT)  # it is not plainly harmless
    with serving(["sh", "-c", f"exec env {start}"], tmp_path / "log", **hidden):
        text = wait_until(lambda: streamed_text(line), 60)
    assert found["came"].startswith(json.dumps(text))
    assert not found["expected"].startswith(json.dumps(text))


def test_each_report_has_the_line_and_none_has_the_key(finished):
    found = finished.case(target="running", check="stream")["reproduction"]
    junit = finished.folder.parent / "junit.xml"
    ticket = write_ticket(read_run(finished.folder), finished.folder)
    pages = (finished.folder / "dashboard").rglob("*.html")
    reports = {
        "terminal": finished.output,
        "ticket": ticket.read_text(encoding="utf-8"),
        "junit": "".join(ElementTree.parse(junit).getroot().itertext()),
        "pages": html.unescape("".join(page.read_text(encoding="utf-8") for page in pages)),
    }
    for part in ("curl", "expected", "came"):
        assert [name for name, text in reports.items() if found[part] not in text] == []
    assert KEY not in finished.output
    for file in [junit, *finished.folder.rglob("*.*")]:
        assert KEY.encode() not in file.read_bytes()


def test_explain_repeats_the_failure_and_gives_the_request(finished):
    done = execute([*COMMAND, "explain", finished.folder, "tiny", "running", "fp16"], CHECKOUT)
    assert "It fails again, and a single request shows it." in done.stdout
    assert finished.case(target="running", check="stream")["reproduction"]["curl"] in done.stdout
    assert KEY not in done.stdout and "script" not in done.stdout
