"""A card is given back only for long work, and files cross a worker's pipe whole."""

import contextlib
import os
from functools import partial
from unittest import mock

import pytest

from conformance.execution.cell import fetching
from conformance.execution.cell.cell_references import CellReferences
from conformance.references.cpu_workers import CpuWorkers
from conformance.references.service import Prepared
from conformance.supervisor.client import Environment, Worker
from conformance.supervisor.file_transfer import send_file, take_file
from conformance.worker.protocol.hosts import CHUNK_BYTES, ListFolder, RunScript

ENVIRONMENT = Environment.of(None, dict(os.environ))
# Stands for a download that stalls the first time, and is quick when it is started again.
STALLS_ONCE = """
import pathlib, time
if not (mark := pathlib.Path({!r})).exists():
    mark.touch()
    time.sleep(300)
"""


@pytest.fixture
def workers(tmp_path):
    with contextlib.closing(CpuWorkers(print, tmp_path)) as pool:
        yield pool


def steps_of_preparing(workers, work):
    steps = []

    def prepare(plan, kinds, now):
        work()
        steps.append("prepared")
        return Prepared({"prompts": "answer"}, [])

    service = mock.Mock(prepare=prepare, only_quick_work=workers.only_quick_work)
    loaded = mock.Mock(holds_cards=True, give_card_back=partial(steps.append, "gave back"))
    references = CellReferences(mock.Mock(), ["prompts"], service, loaded)
    assert references.before_loading == references.before_loading == {"prompts": "answer"}
    return steps


def test_a_stored_reference_keeps_the_card_and_is_asked_for_once(workers):
    assert steps_of_preparing(workers, lambda: None) == ["prepared"]


def test_computing_and_waiting_for_another_process_give_the_card_back_first(workers):
    for work in (workers.begin_long_work, partial(workers.wait, "a lock")):
        assert steps_of_preparing(workers, work) == ["gave back", "prepared"]


def test_a_slow_download_gives_the_card_back_and_is_started_again(workers, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "CARD_WAIT_SECONDS", 1.0)
    workers.ask(ENVIRONMENT, "", ListFolder(str(tmp_path)), 60)
    first, mark = workers.worker(ENVIRONMENT), tmp_path / "mark"
    download = RunScript(STALLS_ONCE.format(str(mark)), {})

    def work():
        if not first.alive:
            mark.touch()  # on a busy machine, the first script may not have got that far
        assert workers.ask(ENVIRONMENT, "", download, 120).status == 0

    assert steps_of_preparing(workers, work) == ["gave back", "prepared"]
    assert not first.alive


def test_a_file_of_any_size_goes_to_a_worker_and_back(tmp_path):
    sent, taken = tmp_path / "sent", tmp_path / "taken"
    with Worker(ENVIRONMENT) as worker:
        ask = partial(worker.ask, timeout=60)
        for size in (CHUNK_BYTES + 1, CHUNK_BYTES, 5, 0):
            sent.write_bytes(os.urandom(size))
            send_file(sent, "folder/file", ask)
            take_file("folder/file", taken, ask)
            assert taken.read_bytes() == sent.read_bytes()
            assert ask(ListFolder("folder")) == {}
