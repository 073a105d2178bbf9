"""`options.command`, on a real llama-server."""

import json
import os
import re
import sys

import psutil
import pytest

from conformance.worker.vendors.openai import ports
from tests.support.llama import needs_llama_server, tiny_checkpoint, tiny_gguf
from tests.support.running import COMMAND, Finished, execute, run_matrix
from tests.support.servers import wait_until

pytestmark = needs_llama_server
KEY = "open-sesame"
# Runs the server, and aborts it when it is given a long prompt.
ABORTS = r"""
import os, re, subprocess, sys
print("cards:", os.environ.get("CUDA_VISIBLE_DEVICES"))
server = subprocess.Popen(sys.argv[1:], stderr=subprocess.PIPE, text=True, errors="replace")
for line in server.stderr:
    print(line, end="")
    if re.search(r"n_tokens = [2-9]\d\d", line):
        print("CUDA error: out of memory")
        server.kill()
        os.abort()
"""


def target(name, *flags, program=("${LLAMA_SERVER}",), device="cpu", dtype="fp16", keys=""):
    command = [*program, "-m", "{artifact}", "--port", "{port}", "--threads", "1", "-fa", "off"]
    return f"""
[targets.{name}]
device = "{device}"
stack = "openai"
dtypes = ["{dtype}"]
options.command = {json.dumps([*command, *flags])}
{keys}
"""


def model(*checks):
    table = f"[models.tiny]\nsource = '{tiny_checkpoint()}'\nartifact = '{tiny_gguf()}'\n"
    return f"checks = {json.dumps(checks)}\nlengths = [512]\n{table}"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("started")
    (folder / "aborts.py").write_text(ABORTS)
    wrapped = (sys.executable, "aborts.py", "${LLAMA_SERVER}")
    cards = 'cards = 2\nenv.CUDA_VISIBLE_DEVICES = "3,5,6"'
    matrix = model("load", "placement", "long")
    matrix += target("healthy", "--api-key", KEY, keys='launcher = ["env"]')
    matrix += target("no-card", program=wrapped, device="cuda", keys=cards)
    matrix += target("aborts", program=wrapped)
    matrix += target("bad-flag", "--no-such-flag")
    matrix += target("missing", program=["no-such-server"])
    return run_matrix(folder, matrix)


def test_a_healthy_server_is_green_and_its_device_is_confirmed(finished):
    assert finished.not_passed(target="healthy") == []
    assert finished.case(target="healthy", check="load")["gaps"] == []


def test_the_run_has_the_servers_version_file_command_and_log(finished):
    record = finished.header["targets"]["healthy"]
    assert list(record["versions"]) == ["llama-server"]
    assert f"llama-server {record['versions']['llama-server']}" in finished.output
    assert record["served"]["tiny"]["file"] == tiny_gguf().name
    assert record["options"]["command"][-4:] == ["-fa", "off", "--api-key", "***"]
    log = (finished.folder / "logs" / "tiny-healthy-fp16.server.log").read_text()
    assert "server is listening on http://127.0.0.1:" in log
    assert "n_tokens = 504" in log  # from the last check


def test_no_part_of_the_key_is_published(finished):
    texts = [file.read_text() for file in finished.folder.rglob("*.*")]
    assert not [text for text in (finished.output, *texts) if KEY in text or "*same" in text]


def test_a_server_that_stays_on_the_cpu_is_red(finished):
    for check in ("placement", "long"):
        case = finished.case(target="no-card", check=check)
        assert (case["verdict"], case["cause"], case["card"]) == ("fail", "fallback", "cuda:3,5")
        assert "runs on cpu, not on cuda" in case["message"]
    assert "cards: 3,5\n" in (finished.folder / "logs" / "tiny-no-card-fp16.server.log").read_text()


def test_a_death_in_a_check_is_diagnosed_from_the_log(finished):
    case = finished.case(target="aborts", check="long")
    assert (case["verdict"], case["cause"]) == ("fail", "out-of-memory")
    assert "The server was killed by SIGABRT while generating" in case["message"]
    assert "CUDA error: out of memory" in case["message"]


def test_a_failed_start_says_why(finished):
    for case in finished.select(target="bad-flag"):
        assert (case["verdict"], case["cause"]) == ("fail", "crash")
        assert "Its log says: error: invalid argument: --no-such-flag" in case["message"]
    for case in finished.select(target="missing"):
        assert case["verdict"] == "error"
        assert "there is no program no-such-server" in case["message"]


def test_no_server_is_left(finished):
    commands = [each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"])]
    assert [words for words in commands if str(tiny_gguf()) in words] == []


@pytest.mark.slow
def test_a_wrong_server_has_a_script_that_starts_it(run):
    done = run(model("decode") + target("wrong", "--rope-freq-base", "100", "--api-key", KEY))
    assert done.case()["cause"] == "mismatch"
    said = execute([*COMMAND, "explain", done.folder, "tiny", "wrong", "fp16"], done.folder).stdout
    assert "It shows the fault" in said
    (script,) = done.folder.glob("explanations/*.py")
    source = script.read_text()
    assert KEY not in source
    assert "with llama-server b" in source
    for base, status in (("'100'", 1), ("'10000'", 0)):
        script.write_text(source.replace("'100'", base))
        ran = execute([sys.executable, script], done.folder, {"SERVER_API_KEY": "another"})
        assert ran.returncode == status, ran.stdout
    quiet = "stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL"
    ended = "print(URL, flush=True)\nos.kill(os.getpid(), signal.SIGTERM)\nHEADERS ="
    script.write_text(source.replace("HEADERS =", ended).replace("stdout=sys.stderr", quiet))
    ran = execute([sys.executable, script], done.folder, {"SERVER_API_KEY": "another"})
    port = int(re.findall(r"127.0.0.1:(\d+)/v1", ran.stdout)[-1])
    wait_until(lambda: not ports.is_open(port), 10)


@pytest.mark.slow
def test_a_run_is_resumed_only_with_the_same_server(run, tmp_path):
    done = run(model("load", "placement") + target("llama"))
    header, cases = done.header, done.folder / "cases.jsonl"
    first = cases.read_text().split("\n")[0] + "\n"

    def resumed():
        cases.write_text(first)
        command = [*COMMAND, "run", "matrix.toml", "--out", done.folder, "--resume"]
        ran = execute(command, tmp_path)
        return Finished(ran.returncode, ran.stdout, done.folder)

    again = resumed()
    assert again.status == 0, again.output
    assert len(again.cases) == 2
    header["targets"]["llama"]["versions"]["llama-server"] = "b0-earlier"
    (done.folder / "run.json").write_text(json.dumps(header))
    assert "The server of llama, or the file that it serves, has changed" in resumed().output
    assert len(done.cases) == 1


@pytest.mark.slow
def test_the_doctor_finds_what_would_stop_a_start(tmp_path):
    matrix = model("load") + f"[models.bare]\nsource = '{tiny_checkpoint()}'\n"
    matrix += target("llama") + target("missing", program=["no-such-server"])
    (tmp_path / "matrix.toml").write_text(matrix)
    said = execute([*COMMAND, "doctor", "matrix.toml"], tmp_path).stdout
    assert f"{os.environ['LLAMA_SERVER']}, which a run starts for each cell" in said
    assert "Not ready: target missing, model bare." in said
