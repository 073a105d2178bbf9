"""A reproduction's line carries any text to a server unchanged, and no secret."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from conformance.execution.cell.contract.curl import Shell
from conformance.matrix.read import read_matrix
from conformance.oracle.contract.exchanges import all_of, breach, unanswered
from conformance.oracle.trace import Breach
from conformance.results.case import Case
from conformance.results.secrets.records import publishable
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.exchanges import CHAT, ApiRequest, Exchange
from conformance.worker.protocol.verdicts import Cause
from tests.support.running import MINI
from tests.support.servers import program

KEY = "sk-4f9a71c2e8b35d06"
RECEIVED = []
TEXTS = [
    'it\'s "so" $(echo no) `echo no` ${HOME} !! \\n @file *',
    "two\nlines\r\tand  spaces \x00\x1b[31m\x7f\x85\u2028\u202e\ud83e",
    "鹦鹉🦜 </code>",
    "long " * 40_000,
]


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        RECEIVED.append(body)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([self.path, self.headers["Authorization"], body]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def published(folder, keys, request, beside=()):
    file = folder / "matrix.toml"
    file.write_text(f'{MINI}[targets.t]\ndevice = "cpu"\nstack = "openai"\n{keys}')
    matrix = read_matrix(file.name, folder, {})
    (plan,) = matrix.cells.values()
    files = ModelFiles("/my models", "/words", artifact="/my models/a.gguf")
    found = Shell(plan.target, matrix.scrubber).repeating(Breach(request, "a", "b", beside), files)
    case = Case(**plan.id._asdict(), check="stops", verdict="fail", reproduction=found)
    return publishable(case, matrix.scrubber).reproduction


def pasted(line, **variables):
    program("curl", "curl")
    line = "".join(f"{name}='{value}'\n" for name, value in variables.items()) + line
    script = f"export no_proxy=127.0.0.1\n{line}\n".encode()
    return json.loads(subprocess.run(["sh"], input=script, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("text", TEXTS, ids=["shell", "controls", "scripts", "long"])
def test_text_stays_text(tmp_path, url, text):
    body = {"messages": [{"role": "user", "content": text}], "model": "m"}
    found = published(tmp_path, f'options.url = "{url}/v1/"', ApiRequest("r", CHAT, body))
    assert found.curl.isprintable() and found.variables == {}
    assert pasted(found.curl) == ["/v1/chat/completions", None, body]


def test_each_secret_becomes_a_variable(tmp_path, url):
    address, model = f"{url}/g7Kq2Zx9Lm4Rt8Vb1/v1", "tuned-8Hq3Zk7Wp2Xc9Vn"
    keys = f'options = {{ url = "{address}", api_key = "{KEY}", model = "{model}" }}'
    body = {"content": "it's", "model": model}
    found = published(tmp_path, keys, ApiRequest("r", "/tokenize", body, is_above_v1=True))
    assert [each for each in ("g7Kq2", KEY, model, "***") if each in str(found)] == []
    values = {"SERVER_URL": address, "SERVER_API_KEY": KEY, "SERVER_MODEL": model}
    assert found.variables.keys() == values.keys()
    assert pasted(found.curl, **values) == ["/g7Kq2Zx9Lm4Rt8Vb1/tokenize", f"Bearer {KEY}", body]


def test_a_started_server_has_its_command_without_its_secrets(tmp_path):
    command = ["serve", "-m", "{artifact}", "--port", "{port}", f"--api-key={KEY}"]
    command += ["--hf-token", "9Zk3Qw7Xp2Lm5Rv8", "--tokenizer", "{tokenizer}"]
    keys = f"options.command = {json.dumps(command)}\nenv.OMP_NUM_THREADS = '2'"
    found = published(tmp_path, keys, ApiRequest("r", CHAT, {}))
    assert found.start == (
        "OMP_NUM_THREADS=2 serve -m '/my models/a.gguf' --port 8080 "
        '--api-key="$SERVER_API_KEY" --hf-token "$WORD_8" --tokenizer /words'
    )
    assert found.variables["WORD_8"] == "what follows `--hf-token` in `command`"
    assert "http://127.0.0.1:8080/v1/chat/completions" in found.curl


def test_a_private_prompt_has_no_reproduction():
    private, public = ApiRequest("r", CHAT, {"x": "hush"}, private=True), ApiRequest("p", CHAT, {})
    findings = [
        breach(private, "it is wrong", Cause.STOP_IGNORED, "hush", "hush"),
        breach(public, "it is wrong", Cause.STOP_IGNORED, "hush", "hush", beside=[private]),
        unanswered(Exchange(private, 500, "hush"), "chats"),
        unanswered(Exchange(private, 400, "hush"), "chats"),
    ]
    assert [each.breach for each in findings] == [None] * 4
    assert "hush" not in repr(findings)


def test_a_private_fault_beside_a_public_one_is_named_and_not_shown():
    private, public = ApiRequest("r", CHAT, {"x": "hush"}, private=True), ApiRequest("p", CHAT, {})
    found = all_of(
        breach(private, "it is wrong", Cause.STOP_IGNORED, "hush", "hush"),
        breach(public, "it is late", Cause.STOP_IGNORED, "a", "b"),
    )
    assert "On r, it is wrong." in found.problem and "On p, it is late." in found.problem
    assert found.breach == Breach(public, "a", "b")


def test_requests_beside_it_are_sent_too_and_print_nothing(tmp_path, url):
    free, bound = (ApiRequest("r", CHAT, {"prompt": text}) for text in ("free", "bound"))
    found = published(tmp_path, f'options.url = "{url}/v1"', free, beside=(bound, bound))
    RECEIVED.clear()
    assert pasted(f"{found.curl}; wait")[2] == free.body
    assert sorted(body["prompt"] for body in RECEIVED) == ["bound", "bound", "free"]
