"""When a cell's references are computed, and that no card is held meanwhile."""

import threading
from unittest import mock

import pytest

from conformance.catalogue import CHECKS
from conformance.execution.cell.cell_references import CellReferences
from conformance.matrix.read import read_matrix
from conformance.references.computer import ReferenceComputer
from conformance.references.cpu_workers import CpuWorkers
from conformance.references.service import Prepared, Reference
from conformance.supervisor.locks import holding, lock_at
from conformance.worker.protocol.checkpoints import ModelSize
from conformance.worker.protocol.hosts import Memory
from tests.support.running import MINI

KINDS = ["tokenizer", "prompts", "decode", "chat", "long"]
FIRST, REST = "tokenizer prompts decode", "chat long"
ALL = f"{FIRST} {REST}"
SERVER = 'stack = "openai"\noptions.url = "http://localhost:1/v1"'
GB = 10**9


def plan_of(folder, device="cpu", keys=""):
    target = f'[targets.t]\ndevice = "{device}"\ndtypes = ["bf16"]\n{keys}\n'
    (folder / "lab.toml").write_text(MINI + target)
    return read_matrix("lab.toml", folder, {}).cells["mini-t-bf16"]


def computer_on(folder, free=0):
    """For a model of a billion weights."""
    checkpoints, workers = mock.Mock(), mock.Mock()
    checkpoints.of_reference.return_value = mock.Mock(quantised_by=None, digest="model")
    workers.ask.return_value = Memory(ModelSize(GB, 2 * GB, 0), 64 * GB, free)
    return ReferenceComputer(folder, workers, checkpoints)


def steps_of_a_cell(folder, device, keys="", is_watched=False, free=32 * GB):
    """What is computed and when, as `chat` and `long` follow `decode` on a cold store."""
    steps, workers = [], CpuWorkers(print, folder)
    loaded = mock.Mock(holds_cards=False)
    loaded.give_card_back = lambda: setattr(loaded, "holds_cards", False)

    def prepare(plan, kinds, now):
        if now:
            workers.begin_long_work()
            assert not loaded.holds_cards
            steps.append(" ".join(now))
        return Prepared(dict.fromkeys(now, Reference("", [], None)), [])

    service = mock.Mock(prepare=prepare, only_quick_work=workers.only_quick_work, only_stored=False)
    service.computer = computer_on(folder, free)
    references = CellReferences(plan_of(folder, device, keys), KINDS, service, loaded)
    references.schedule.is_watched = is_watched
    references.before_loading  # noqa: B018
    for kind in KINDS:
        loaded.holds_cards = device != "cpu" and keys != SERVER
        references.of(kind)
        steps += ["VERDICT"] * (kind == "prompts")
    return steps


@pytest.mark.parametrize(
    ("cell", "steps"),
    [
        ({"device": "cpu"}, [FIRST, "VERDICT", "chat", "long"]),
        ({"device": "cpu", "free": 7 * GB}, [ALL, "VERDICT"]),
        ({"device": "cpu", "keys": 'launcher = ["srun"]\npython = "python"'}, [ALL, "VERDICT"]),
        ({"device": "cuda"}, [ALL, "VERDICT"]),
        ({"device": "cuda", "is_watched": True}, [FIRST, "VERDICT", REST]),
        (
            {"device": "cuda", "keys": SERVER, "free": 7 * GB},
            ["tokenizer", "prompts", "VERDICT", "decode", "chat", "long"],
        ),
    ],
    ids=["cpu", "room for one model", "scheduler", "card", "card in check", "server"],
)
def test_references_wait_for_their_checks_unless_a_card_or_the_memory_pays(tmp_path, cell, steps):
    assert steps_of_a_cell(tmp_path, **cell) == steps


def test_a_cell_stops_waiting_for_another_process_once_its_own_entry_is_stored(tmp_path):
    computer, plan, found = computer_on(tmp_path), plan_of(tmp_path), []
    looks = iter([None, None, "entry", "entry"])

    def wait():
        with computer.working_on(plan), computer.turn_for(plan, "key", looks.__next__) as entry:
            found.append(entry)

    with holding(lock_at(tmp_path / "locks" / "model")):
        (thread := threading.Thread(target=wait, daemon=True)).start()
        thread.join(30)
        assert found == ["entry"]


def test_the_order_of_checks_keeps_costly_references_late_and_short_prompts_after_long_ones():
    order = list(CHECKS).index
    compared = [name for name, check in CHECKS.items() if check.second_opinion]
    assert order("decode") < min(map(order, compared))
    assert max(map(order, compared)) < order("software")
    assert order("long") < order("shapes")  # which sees what a long prompt left behind
