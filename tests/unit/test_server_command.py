"""`options.command` in a matrix: its mistakes, its paths, its placeholders and its secrets."""

import json
from types import SimpleNamespace

import pytest

from conformance.matrix.layers import MatrixError
from conformance.matrix.read import read_matrix
from conformance.quickstart.running_server import candidates, served_name
from conformance.results.secrets.harmless import Place, published
from conformance.worker.protocol.server_command import filled_in, key_of, on_loopback
from conformance.worker.protocol.servers import ServerSurvey
from conformance.worker.serving.cards import _for_a_server

PORT = ["--port", "{port}"]


def read(folder, command, more="", **environment):
    (folder / "m.toml").write_text(
        '[models.m]\narchitecture = "llama"\n[targets.t]\ndevice = "cuda"\nstack = "openai"\n'
        + (f"options.command = {json.dumps(command)}\n" if command is not None else "")
        + more
    )
    return read_matrix("m.toml", folder, environment)


@pytest.mark.parametrize(
    ("command", "more", "words"),
    [
        (None, "", "give either `url`"),
        ([], "", "give either `url`"),
        (["s", *PORT], 'options.url = "http://localhost:1/v1"', "give either `url`"),
        (["s", "--port", 8080], "", 'add "--port", "{port}"'),
        ("s --port {port}", "", "must be a list of words"),
        (None, 'options.url = "http://localhost:1/v1"\ncards = 2', "remove `cards`"),
    ],
)
def test_a_mistake_is_named(tmp_path, command, more, words):
    with pytest.raises(MatrixError) as error:
        read(tmp_path, command, more)
    assert words in str(error.value)


def test_files_count_from_the_matrix(tmp_path):
    for name in ("chat.jinja", "serve"):
        (tmp_path / name).touch()
    matrix = read(tmp_path, ["bin/s", "serve", "chat.jinja", "org/model", "-c", 512, *PORT])
    command = matrix.document.targets["t"].options["command"]
    anchored = [str(tmp_path / "bin/s"), "serve", str(tmp_path / "chat.jinja")]
    assert command == [*anchored, "org/model", "-c", "512", *PORT]


def test_only_our_placeholders_are_filled_in():
    command = ["--port={port}", '{"model": "{source}", "n": {}}', "{artifact}", "{other}"]
    values = {"port": "1", "source": "/s", "artifact": r"C:\{port}"}
    expected = ["--port=1", '{"model": "/s", "n": {}}', r"C:\{port}", "{other}"]
    assert filled_in(command, values) == expected


def test_vllm_is_kept_on_loopback():
    for start in (["/env/bin/vllm", "serve"], ["python", "-m", "vllm.entrypoints.cli.main"]):
        assert on_loopback([*start, *PORT]) == [*start, "--host", "127.0.0.1", *PORT]
    for command in (["vllm", "--host=::1", *PORT], ["other", *PORT]):
        assert on_loopback(command) == command


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "sesame"],
        ["--api-key=sesame"],
        ["--api-key", "sesame,barley"],
        ["--api-key", "sesame", "barley"],
        ["--api-key", "${MY_WORD}"],
        ["-c", "exec server --api-key 'sesame'"],
    ],
)
def test_a_key_is_used_and_hidden(tmp_path, words):
    matrix = read(tmp_path, ["llama-server", *words, *PORT], MY_WORD="sesame")
    assert key_of(matrix.document.targets["t"].options["command"], {}) == "sesame"
    shown = matrix.scrubber.table(matrix.as_written["targets"]["t"]["options"], Place.OPTIONS)
    log = matrix.scrubber.text("llama-server got 'sesame'; api_keys: ****same")
    assert log == "llama-server got '***'; api_keys: ***"
    assert "sesame" not in str(shown) and "barley" not in str(shown)
    assert shown["command"][-2:] == PORT
    assert published(shown, Place.OPTIONS) == shown


def test_a_key_may_come_from_the_servers_own_variable():
    assert key_of(["vllm"], {"VLLM_API_KEY": "sesame"}) == "sesame"
    assert key_of(["s", "--api-key-file", "keys"], {}) is None


def test_only_harmless_arguments_are_published():
    plain = ["vllm", "serve", "{source}", "--host", "127.0.0.1", "-ctk", "q8_0", "--max-len=512"]
    plain += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}', *PORT]
    assert published({"command": plain}, Place.OPTIONS) == {"command": plain}
    for pair in (["-hft", "1234"], ["--login", "hunter2"], ["--config", '{"password": "a"}']):
        assert published({"command": ["s", *pair]}, Place.OPTIONS)["command"][2] == "***"


@pytest.mark.parametrize(
    "typed",
    [
        "host:80",
        " http://host:80/ ",
        "http://host:80/v1/",
        "host:80/v1/chat/completions",
        "host:80/#/",
    ],
)
def test_a_url_is_taken_as_people_type_it(typed):
    assert candidates(typed)[0] == "http://host:80/v1"


def test_one_of_several_models_must_be_chosen():
    several = ServerSurvey("url", ["org/a", "org/b"])
    assert served_name(several, "org/b", ValueError) == "org/b"
    with pytest.raises(ValueError, match="choose one with --served-name"):
        served_name(several, "org/c", ValueError)


@pytest.mark.parametrize(
    ("count", "listed", "index", "ids"),
    [
        (3, "", "", ["0", "1"]),  # the third is of another make
        (3, "", "1", ["1"]),
        (2, "4,7", "1", ["7"]),
        (2, "", "2", []),
        (1, "", "", ["0"]),
        (0, "", "", ["0"]),  # a CPU build of torch
        (0, "4,7", "", ["4", "7"]),
    ],
)
def test_a_servers_card_is_always_masked_and_never_tried(monkeypatch, count, listed, index, ids):
    monkeypatch.delenv("HIP_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    backend = SimpleNamespace(kind="cuda", card_name=["H100", "H100", "T4"].__getitem__)
    cards = _for_a_server(backend, count, index, wanted=1)
    assert (cards.ids, cards.mask, cards.has_canary) == (ids, "CUDA_VISIBLE_DEVICES", False)
