"""Which cards a target may use, and who gets them."""

import os
import subprocess
import sys
import types
import uuid
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from conformance.supervisor.leases import Pool, lease
from conformance.supervisor.locks import host_lock
from conformance.worker.protocol.frames import Refusal
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.serving import cards
from conformance.worker.stacks.base import Stack


class WouldWait(Exception):
    pass


def take(pool, count, sick=()):
    def give_up():
        raise WouldWait

    return lease(pool, count, lambda card: card in sick, give_up)


@pytest.fixture
def pool():
    host = uuid.uuid4().hex
    yield Pool(host, "cuda", ["0", "1", "2"], "CUDA_VISIBLE_DEVICES", True)
    for file in Path(host_lock(host).lock_file).parent.glob(f"*{host}*"):
        file.unlink()


def test_a_lease_is_of_all_its_cards_or_of_none(pool):
    pair = take(pool, 2)
    with pytest.raises(WouldWait):
        take(pool, 2)
    assert take(pool, 1).cards == ["2"]  # the one who waits holds nothing
    pair.release()
    assert pool.variables(take(pool, 2).cards) == {"CUDA_VISIBLE_DEVICES": "0,1"}


def test_a_card_is_shared_only_among_workers_that_ask_to_share(pool):
    shared, whole = replace(pool, workers_per_card=2), take(pool, 1)
    seats = [take(shared, 1) for _ in range(4)]
    assert [each.cards for each in (whole, *seats)] == [["0"], ["1"], ["2"], ["1"], ["2"]]
    seats[0].release()
    seats[0] = take(shared, 1)
    with pytest.raises(WouldWait):
        take(shared, 1)
    seats[0].release()
    with pytest.raises(WouldWait):
        take(pool, 1)
    seats[2].release()
    assert take(pool, 1).cards == ["1"]


def test_nobody_waits_for_sick_cards(pool):
    assert take(pool, 3, sick=["0"]) is None
    assert take(pool, 2, sick=["0"]).cards == ["1", "2"]


def test_the_cards_of_a_killed_run_are_free(pool):
    script = (
        "from conformance.supervisor.leases import *\n"
        f"held = lease({pool!r}, 3, lambda card: False, print); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as other_run:
        other_run.stdout.readline()
        with pytest.raises(WouldWait):
            take(pool, 1)
        other_run.kill()
    assert take(pool, 3).cards == pool.ids


@pytest.fixture
def count(monkeypatch, tmp_path):
    def on_a_host(device, names, hl_smi=None, **variables):
        backend = types.SimpleNamespace(
            device_count=lambda: len(names), get_device_name=names.__getitem__
        )
        monkeypatch.setattr(torch, device.partition(":")[0], backend, raising=False)
        monkeypatch.setattr(Stack, "why_absent", lambda self: None)
        monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), **variables})
        if hl_smi:
            (tmp_path / "hl-smi").write_text(f"#!/bin/sh\nprintf '{hl_smi}'")
            (tmp_path / "hl-smi").chmod(0o755)
        found = cards.count_cards(StackSpec("torch", device, {}))
        return " ".join(found.ids), found.mask

    return on_a_host


GAUDI = "HABANA_VISIBLE_MODULES"


@pytest.mark.parametrize(
    ("device", "names", "host", "ids", "mask"),
    [
        ("cuda", "AAA", {}, "0 1 2", "CUDA_VISIBLE_DEVICES"),
        ("cuda", "AA", {"CUDA_VISIBLE_DEVICES": "5,3"}, "5 3", "CUDA_VISIBLE_DEVICES"),
        ("cuda", "AA", {"HIP_VISIBLE_DEVICES": "5,3"}, "5 3", "HIP_VISIBLE_DEVICES"),
        ("cuda:1", "AA", {"CUDA_VISIBLE_DEVICES": "5,3"}, "3", None),
        ("xpu", "ABA", {}, "0 2", "ZE_AFFINITY_MASK"),
        ("xpu", "A", {"ONEAPI_DEVICE_SELECTOR": "level_zero:1"}, "1", None),
        ("hpu", "A" * 8, {}, "0 1 2 3 4 5 6 7", GAUDI),
        ("hpu", "A" * 8, {GAUDI: "6,2"}, "6 2", GAUDI),
        ("hpu", "A" * 8, {"HLS_MODULE_ID": "4"}, "4", GAUDI),
        ("hpu", "AA", {"hl_smi": r"7\n3\n"}, "3 7", GAUDI),
        ("hpu:1", "AA", {"hl_smi": r"7\n3\n"}, "7", GAUDI),
        ("hpu:2", "AA", {"hl_smi": r"7\n3\n"}, "", GAUDI),
        ("hpu", "AA", {"hl_smi": r"N/A\nN/A\n"}, "any0 any1", None),
    ],
)
def test_cards_are_named_as_the_host_names_them(count, device, names, host, ids, mask):
    assert count(device, names, **host) == (ids, mask)


def test_a_gaudi_that_cannot_be_told_from_the_others_is_refused(count):
    with pytest.raises(Refusal, match=f"or set {GAUDI}"):
        count("hpu:1", "AA")


def test_a_device_whose_module_is_silent_is_asked_through_the_accelerator(monkeypatch):
    accelerator = types.SimpleNamespace(
        current_accelerator=lambda: torch.device("maia"),
        is_available=lambda: True,
        device_count=lambda: 4,
        memory_allocated=lambda index: 7 + index,
    )
    monkeypatch.setattr(torch, "accelerator", accelerator)
    assert Stack("maia:1", {}).memory_in_use() == 8
    assert Stack("ipu", {}).memory_in_use() is None
    assert "torch finds 4" in Stack("maia:4", {}).why_absent()
    assert cards.count_cards(StackSpec(device="maia"), wanted=2).ids == ["0", "1"]
