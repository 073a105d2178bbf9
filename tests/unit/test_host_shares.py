"""How the host's cores and memory are divided, and that a cell waits for its share."""

import os
import threading
from types import SimpleNamespace

import pytest

from conformance.cli import main
from conformance.matrix.read import read_matrix
from conformance.references import division as planning
from conformance.references.division import RUNNING_BYTES, Job, can_share, divide
from conformance.references.host_shares import HostShare, Share, on_cores, share_for
from conformance.supervisor import environments
from conformance.supervisor.cores import usable_cores
from conformance.worker.protocol.checkpoints import ModelSize
from conformance.worker.protocol.placement import Timing
from tests.support.run_folders import case, write_run

SMALL, LARGE = ModelSize(135_000_000), ModelSize(7_000_000_000)
MINIATURE = ModelSize(1_000_000)


@pytest.fixture
def cell(tmp_path):
    def read(model='source = "a/b"', target='device = "cpu"', **variables):
        text = f'dtypes = ["fp32"]\n[models.m]\n{model}\n[targets.t]\n{target}\n'
        (tmp_path / "m.toml").write_text(text)
        return next(iter(read_matrix("m.toml", tmp_path, variables).cells.values()))

    return read


@pytest.fixture
def host(monkeypatch, cell):
    def divided(cores, real=0, miniatures=0, gigabytes=500, threads="", chosen=None, **variables):
        monkeypatch.setenv("CONFORMANCE_CORES", str(cores))
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
        monkeypatch.setattr(planning, "_free_memory", lambda: int(gigabytes * 1e9))
        jobs = [Job(cell(**variables), 8)] * real
        jobs += [Job(cell('architecture = "llama"', **variables), 7)] * miniatures
        return divide(jobs, RUNNING_BYTES, chosen)

    return divided


@pytest.mark.parametrize(
    ("given", "processes"),
    [
        ({"cores": 2, "real": 9}, None),
        ({"cores": 64, "miniatures": 4}, None),  # as `smoke`
        ({"cores": 64, "real": 1}, 1),
        ({"cores": 64, "real": 3}, 3),
        ({"cores": 8, "miniatures": 300}, 8),
        ({"cores": 8, "miniatures": 300, "threads": "4"}, 2),
        ({"cores": 8, "miniatures": 300, "gigabytes": 5}, 2),
        ({"cores": 8, "miniatures": 300, "CONFORMANCE_MEMORY": "2GB"}, 1),
        ({"cores": 4, "real": 9, "gigabytes": 5, "chosen": 6}, 6),
    ],
)
def test_processes_fit_the_work_the_cores_and_the_memory(host, given, processes):
    assert getattr(host(**given), "processes", None) == processes


def test_a_container_or_an_affinity_limits_the_cores(monkeypatch):
    monkeypatch.delenv("CONFORMANCE_CORES")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
    assert usable_cores() == 1


def test_the_setting_limits_a_serial_runs_threads_too(monkeypatch, cell):
    monkeypatch.setenv("CONFORMANCE_CORES", "2")
    for own, threads in (("", "2"), ("5", "5")):
        monkeypatch.setenv("OMP_NUM_THREADS", own)
        assert dict(environments.for_reference(cell()).variables)["OMP_NUM_THREADS"] == threads


@pytest.mark.parametrize(
    "target",
    [
        'device = "cuda"',
        'device = "cpu"\ncards = 2',
        'device = "cpu"\nstack = "openvino"',
        'device = "cpu"\nlauncher = ["srun"]',
        'device = "cpu"\nreference.launcher = ["srun"]',
        'device = "cpu"\nstack = "openai"\noptions.url = "http://localhost:1/v1"',
    ],
)
def test_only_stock_torch_on_this_cpu_shares_the_host(cell, target):
    assert can_share(cell())
    assert not can_share(cell(target=target))


def test_a_model_gets_cores_by_its_size(host, cell):
    division = host(16, real=3, miniatures=9)
    assert share_for(division, cell('architecture = "llama"'), MINIATURE, 2) == Share(1)
    assert share_for(division, cell(), SMALL, 2) == Share(4, spare=1)
    assert share_for(division, cell(), LARGE, 2) == Share(16)
    assert share_for(division, cell(), ModelSize(), 2) == Share(16)  # of unknown size


def test_one_large_model_runs_as_if_nothing_were_divided(host, cell):
    division, plan = host(64, real=1), cell()
    assert share_for(division, plan, LARGE, 2) == Share(64, spare=0)
    alone = on_cores(division, plan, LARGE, 64)
    assert (alone.threads, alone.shares_host, alone.timeout) == (64, False, plan.timeout)


def test_a_cell_with_fewer_threads_gets_more_time(host, cell):
    plan = cell()
    shared = on_cores(host(16, real=4), plan, SMALL, 4)
    assert (shared.threads, shared.shares_host) == (4, True)
    assert shared.timeout == shared.reference_timeout == 8 * plan.timeout


def test_a_users_threads_are_kept_and_counted(host, cell):
    assert on_cores(host(16, real=4, threads="2"), cell(), SMALL, 4).threads is None
    own = cell('architecture = "llama"', 'device = "cpu"\nenv.OMP_NUM_THREADS = "3"')
    division = host(16, miniatures=300)
    assert share_for(division, own, MINIATURE, 2) == Share(3)
    assert on_cores(division, own, MINIATURE, 3).threads == 3  # for its reference too


@pytest.mark.parametrize(("memory", "waits"), [("100GB", False), ("4500MB", True)])
@pytest.mark.parametrize("chosen", [None, 2])
def test_a_cell_waits_if_both_models_would_not_fit(host, cell, tmp_path, memory, waits, chosen):
    division = host(8, real=2, chosen=chosen, CONFORMANCE_MEMORY=memory)
    computer = SimpleNamespace(memory_for=lambda cell: SimpleNamespace(size=SMALL))
    service = SimpleNamespace(computer=computer)
    events, has_news, plan = [], threading.Event(), cell()

    def note(event):
        events.append(event)
        has_news.set()

    first = HostShare(division, tmp_path, service, pytest.fail, list)
    second = HostShare(division, tmp_path, service, lambda text: note("waits"), list)
    first.take(plan, copies=2)
    thread = threading.Thread(target=lambda: note(second.take(plan, copies=2) and "runs"))
    thread.start()
    assert has_news.wait(60)
    assert events[0] == ("waits" if waits else "runs")
    first.close()
    thread.join(60)
    second.close()
    assert events[-1] == "runs"


@pytest.mark.parametrize(
    ("shared", "status", "words"),
    [((), 1, "1 of 1 timed cell slower"), ((4,), 0, "they shared the host"), ((1,), 0, "3 nights")],
)
def test_a_speed_on_a_shared_host_is_no_slowdown_and_no_baseline(
    tmp_path, capsys, shared, status, words
):
    for day, rate in enumerate([100, 100, 100, 10], 1):
        speed = Timing(rate, host_was_shared=day in shared)
        tonight = write_run(tmp_path, day, case(check="generate", speed=speed))
    flags = ["--baseline", str(tmp_path), "--max-slowdown", "10%"]
    assert main(["gate", str(tonight), *flags]) == status
    assert words in capsys.readouterr().out
