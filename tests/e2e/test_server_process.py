"""The life of a server that a worker starts. A stand-in for torch starts it, which is quick."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from conformance.supervisor.client import Environment, Worker
from conformance.supervisor.errors import ServerDied, WorkerRefused
from conformance.worker.protocol.software import DescribeEnvironment
from conformance.worker.vendors.openai import ports
from tests.support.processes import HEALTHY, gone
from tests.support.running import CHECKOUT, SUPPORT
from tests.support.servers import sshd, wait_until

STARTS_IT = """
from conformance_worker.protocol.checkpoints import ModelFiles
from conformance_worker.vendors.openai.process import ServerProcess
server = ServerProcess({command!r}, ModelFiles())
server.start()
print("serving on", server.port)
"""
SUPERVISES = """
import os, signal, time
from conformance.supervisor.client import Environment, Worker
from conformance.worker.protocol.software import DescribeEnvironment
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
Worker(Environment.of(None, os.environ)).ask(DescribeEnvironment(), 60)
print("ready", flush=True)
time.sleep(600)
"""


class Toy:
    def __init__(self, folder):
        self.folder, self.notes, self.workers = folder, folder / "notes", []

    def variables(self, *habits, before=()):
        command = [sys.executable, "-S", str(SUPPORT / "toy_server.py"), "{port}", str(self.notes)]
        source = STARTS_IT.format(command=[*before, *command, *habits])
        (self.folder / "torch.py").write_text(source + HEALTHY)
        (self.folder / "transformers.py").write_text("__version__ = '2.0'")
        return {**os.environ, "PYTHONPATH": f"{self.folder}{os.pathsep}{CHECKOUT}"}

    def worker(self, *habits, launcher=None, before=()):
        variables = self.variables(*habits, before=before)
        self.workers.append(Worker(Environment.of(None, variables, launcher)))
        return self.workers[-1]

    def starts(self):
        text = self.notes.read_text() if self.notes.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def go_on(self):
        (self.folder / "notes.go").touch()


@pytest.fixture
def toy(tmp_path):
    yield (made := Toy(tmp_path))
    for worker in made.workers:
        worker.stop()


@pytest.mark.parametrize("launcher", [None, ["env"]], ids=["here", "behind a launcher"])
@pytest.mark.parametrize("killed", ["nothing", "the worker", "the guard"])
def test_no_process_is_left(toy, launcher, killed):
    (worker := toy.worker(launcher=launcher)).ask(DescribeEnvironment(), 60)
    (start,) = toy.starts()
    if killed == "nothing":
        worker.stop()
    else:
        process = psutil.Process(start["worker"])
        (process if killed == "the worker" else process.parent()).kill()
    assert gone(start["pids"])


def test_no_process_is_left_when_ssh_is_killed(toy, tmp_path_factory):
    with sshd(tmp_path_factory.mktemp("sshd")) as ssh:
        (worker := toy.worker(launcher=ssh)).ask(DescribeEnvironment(), 60)
        worker._connection.process.kill()
        assert gone(toy.starts()[0]["pids"])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_supervisor(toy, number):
    command, pipes = [sys.executable, "-c", SUPERVISES], {"stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=toy.variables(), **pipes) as supervisor:
        assert supervisor.stdout.readline() == b"ready\n"
        supervisor.send_signal(number)
    assert gone(toy.starts()[0]["pids"])


def test_a_stranger_that_takes_the_port_is_sent_nothing(toy):
    stranger = socket.socket()

    def take_the_port():
        stranger.bind(("127.0.0.1", wait_until(toy.starts)[0]["port"]))
        stranger.listen()
        wait_until(lambda: len(toy.starts()) == 2)
        toy.go_on()

    threading.Thread(target=take_the_port, daemon=True).start()
    with stranger:
        (worker := toy.worker("waits")).ask(DescribeEnvironment(), 60)
        with stranger.accept()[0] as connection:
            assert connection.recv(100) == b""
    first, second = toy.starts()
    assert second["port"] != first["port"]
    wait_until(lambda: f"serving on {second['port']}" in worker.log())
    assert gone(first["pids"])


def test_a_reserved_port_goes_to_no_other_cell(monkeypatch):
    with ports.reserve() as first:
        monkeypatch.setattr(ports, "_PORTS", [first.getsockname()[1]])
        monkeypatch.setattr(ports, "_TRIES", 1)
        with pytest.raises(Exception, match="is free for the server"):
            ports.reserve()


def test_a_server_may_be_the_child_of_its_command(toy):
    toy.worker(before=["sh", "-c", '"$@"; exit', "sh"]).ask(DescribeEnvironment(), 60)
    assert len(toy.starts()) == 1


def test_a_slow_start_that_writes_is_no_hang(toy):
    reports = []

    def on_progress(text):
        reports.append(text)
        if len(reports) == 7:  # one comes in each fifth of the time-out
            toy.go_on()

    toy.worker("waits", "writes").ask(DescribeEnvironment(), 4, on_progress)
    assert len(reports) >= 7
    assert reports[0].startswith("the server has been starting")


def test_a_silent_start_is_a_hang_and_is_ended(toy):
    with pytest.raises(ServerDied, match="got no further") as death:
        toy.worker("waits").ask(DescribeEnvironment(), 5)
    assert death.value.cause == "hang"
    assert gone(toy.starts()[0]["pids"])


def test_a_file_that_is_no_program_is_refused(toy):
    (text := toy.folder / "text").write_text("no program")
    text.chmod(0o755)
    with pytest.raises(WorkerRefused, match="The server cannot be started"):
        toy.worker(before=[str(text)]).ask(DescribeEnvironment(), 60)
