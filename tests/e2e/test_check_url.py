"""`conformance check MODEL --url URL`, on a real llama-server."""

import shutil

import pytest

from tests.support.llama import llama_server, needs_llama_server, tiny_checkpoint, tiny_gguf
from tests.support.running import COMMAND, Finished, execute
from tests.support.servers import free_port

pytestmark = needs_llama_server
KEY = "open-sesame"


def check(folder, *arguments, model=None, key=""):
    """OPENAI_API_KEY would open the server, but is meant for OpenAI and must not be sent."""
    command = [*COMMAND, "check", model or tiny_checkpoint(), *arguments, "--out", "out"]
    done = execute(command, folder, {"SERVER_API_KEY": key, "OPENAI_API_KEY": KEY})
    return Finished(done.returncode, done.stdout, folder / "out")


@pytest.fixture(scope="module")
def address():
    with llama_server(tiny_gguf("Q4_0"), "--api-key", KEY) as url:
        yield url.removeprefix("http://").removesuffix("/v1")


def test_a_q4_file_gets_a_verdict_with_its_kl_though_a_check_fails(tmp_path, address):
    checks = "load or stops or quality"
    done = check(tmp_path, "--url", f"{address}/", "--api-key", KEY, "-m", checks)
    assert (done.status, [each[2] for each in done.not_passed()]) == (1, ["stops"]), done.output
    found = done.case(check="stops")["reproduction"]  # of llama-server's own two breaches
    lines = [each["curl"] for each in (found, *found["further"])]
    assert len(set(lines)) == 2 and all(f"request: {line}" in done.output for line in lines)
    assert "The server's dtype is int4, according to tiny-Q4_0.gguf." in done.output
    assert done.case(check="quality")["kl"] > 0
    verdict = done.output.split("\n")[-2]
    assert "fails stops in int4 (stop-ignored)" in verdict and "KL" in verdict
    record = done.header["targets"]["server"]
    assert record["options"] == {"url": f"http://{address}/v1", "api_key": "${SERVER_API_KEY}"}
    assert list(record["versions"]) == ["llama-server"]
    assert not [file for file in done.folder.rglob("*.*") if KEY in file.read_text()]


@pytest.mark.parametrize(
    ("key", "more", "model", "words"),
    [
        ("", [], None, "needs an API key: set SERVER_API_KEY"),
        ("wrong", [], None, "rejects the API key"),
        (KEY, ["--artifact", "none.gguf"], None, "there is no none.gguf"),
        (KEY, ["--stack", "vllm"], None, "remove --stack"),
        (KEY, [], "llama", "MODEL is the checkpoint"),
    ],
)
def test_what_is_wrong_is_said_before_a_run(tmp_path, address, key, more, model, words):
    done = check(tmp_path, "--url", address, *more, model=model, key=key)
    assert (done.status, words in done.output) == (4, True), done.output
    assert not done.folder.exists()


def test_a_wrong_url_is_named(tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    assert f"No server answers at {url}/v1" in check(tmp_path, "--url", url).output
    said = check(tmp_path, "--url", url.replace("//", "//me:sesame@")).output
    assert "--url: " in said and "sesame" not in said


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("my.q8_0.gguf", "is int8, according to the name and the size"),
        ("my-f16.gguf", "Name it with --dtype"),  # which its size belies
    ],
)
def test_a_file_that_is_not_here_is_known_by_name_and_size(tmp_path, name, words):
    with llama_server(shutil.copy(tiny_gguf("Q8_0"), tmp_path / name)) as url:
        (tmp_path / name).unlink()
        assert words in check(tmp_path, "--url", url, "--collect-only").output
