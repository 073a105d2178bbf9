"""Each mistake gets one sentence with the next step, and spoils no other cell."""

import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.running import CPU, MINI, SUPPORT, execute, run_matrix

TOP = 'dtypes = ["fp32"]\nchecks = ["load", "decode"]\n'
MODELS = {
    "folder": ('source = "./not-here"', "There is no folder"),
    "empty": ('source = "./empty"', "config.json is missing"),
    "gated": ('source = "lab/gated"', "set HF_TOKEN"),
    "misspelt": ('source = "lab/absent"', "correct the spelling"),
    "untrusted": (f"source = '{SUPPORT / 'remote_model'}'", "trust_remote_code = true"),
    "architecture": ('architecture = "lama"', "did you mean 'llama'"),
    "vocabulary": ('architecture = "llama"\nconfig.vocab_size = 99', "raise `vocab_size`"),
    "not-causal": ('source = "./vision"', "not a causal language model"),
    "setting": ('architecture = "llama"\nconfig = { hiden_size = 8 }', "'hidden_size'"),
}
TARGETS = {
    "no-python": ('python = "/nowhere/python"', "There is no Python at /nowhere/python"),
    "no-torch": ('python = "bare/bin/python"', "its `torch` extra"),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        gated = "gated" in self.path
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def mistakes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    (folder / "empty").mkdir()
    (folder / "vision").mkdir()
    (folder / "vision" / "config.json").write_text('{"model_type": "vit"}')
    execute([sys.executable, "-m", "venv", "--without-pip", "bare"], folder)
    matrix = TOP + "".join(f"[models.{name}]\n{keys}\n" for name, (keys, _) in MODELS.items())
    matrix += MINI + CPU
    matrix += "".join(
        f'[targets.{n}]\ndevice = "cpu"\n{keys}\n' for n, (keys, _) in TARGETS.items()
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder / "hf")}
        yield run_matrix(folder, matrix, "--tb=short", env={**env, "HF_HUB_OFFLINE": "0"})
        hub.shutdown()


@pytest.mark.parametrize("model", MODELS)
def test_a_bad_model(mistakes, model):
    for case in mistakes.select(model=model, target="cpu"):
        assert (case["verdict"], case["blame"], case["log"]) == ("error", "environment", None)
        assert MODELS[model][1] in case["message"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_bad_python(mistakes, target):
    case = mistakes.case(model="mini", target=target, check="load")
    assert (case["verdict"], case["stage"]) == ("error", "probe")
    assert TARGETS[target][1] in case["message"]


def test_the_good_cell_passes_and_no_traceback_is_shown(mistakes):
    assert mistakes.not_passed(model="mini", target="cpu") == []
    assert len(mistakes.cases) == (len(MODELS) + 1) * (len(TARGETS) + 1) * 2
    assert "Traceback" not in mistakes.output
    assert mistakes.status == 1


def test_no_network(run, tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    finished = run(TOP + '[models.far]\nsource = "lab/far"' + CPU, env=env)
    assert "go online, or set `source`" in finished.case(check="load")["message"]


def test_with_no_reference_the_checks_that_need_none_still_run(run):
    checks = 'dtypes = ["fp32"]\nchecks = ["load", "placement", "decode"]\n'
    finished = run(checks + MINI + 'reference = { python = "/nowhere/python" }' + CPU)
    outcomes = [(case["verdict"], case["stage"]) for case in finished.cases]
    assert outcomes == [("pass", "load"), ("pass", "load"), ("error", "reference")]


@pytest.mark.slow
def test_a_reference_that_dies_in_one_targets_environment_spoils_no_other(run, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "sitecustomize.py").write_text(
        "import os, torch\n"
        "if os.environ.get('TORCH_DEVICE_BACKEND_AUTOLOAD') == '0':\n"
        "    torch.Tensor.logsumexp = lambda *arguments: os.abort()\n"
    )
    spoilt = '[targets.spoilt]\ndevice = "cpu"\nenv.PYTHONPATH = "lib"\n'
    finished = run(TOP + MINI + spoilt + CPU, env={"CONFORMANCE_CACHE": str(tmp_path / "own")})
    case = finished.case(target="spoilt", check="decode")
    assert (case["verdict"], case["stage"], case["cause"]) == ("error", "reference", "crash")
    assert finished.not_passed(target="cpu") == []


@pytest.mark.slow
def test_a_damaged_store_is_named_and_mended(run, tmp_path):
    env = {"CONFORMANCE_CACHE": str(tmp_path / "own")}
    first = run(TOP + MINI + CPU, env=env)
    assert "References: 1 computed, 0 from" in first.output
    (entry,) = (tmp_path / "own" / "references").rglob("*.entry")
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    (weights,) = (tmp_path / "own").rglob("*.safetensors")
    shutil.copy(entry, weights)
    second = run(TOP + MINI + CPU, env=env)
    assert second.output.count("is damaged") == 2
    assert "References: 1 computed" in second.output
    assert second.status == 0
