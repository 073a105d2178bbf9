"""`cards = 2`: a real model over two CPU ranks, and ranks whose `import torch` misbehaves."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed._functional_collectives as collectives

from conformance.matrix.layers import MatrixError
from conformance.matrix.read import read_matrix
from conformance.supervisor import ranks
from conformance.supervisor.errors import RanksDisagreed, WorkerDied, WorkerRaised
from conformance.worker.checks.operators.calls import OperatorWatcher
from conformance.worker.protocol.decoding import Generate
from conformance.worker.protocol.software import DescribeEnvironment
from tests.support.processes import HEALTHY, gone, pids_in
from tests.support.running import COMMAND, MINI, execute, planted_target, run_matrix

FAULT = "padding_attended_in_rank_one"
UNSPLITTABLE = """
[models.no-plan]
architecture = "gpt2"
[models.one-head]
architecture = "llama"
config = { num_key_value_heads = 1 }
"""


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    matrix = (
        'checks = ["load", "placement", "decode", "batch", "operators", "layers"]\n'
        + MINI
        + UNSPLITTABLE
    )
    matrix += planted_target(FAULT, keys="cards = 2")
    return run_matrix(tmp_path_factory.mktemp("split"), matrix, "-k", "[mini- or test_load")


def test_two_ranks_match_the_reference(split):
    assert split.not_passed(check="placement") == []
    assert split.not_passed(check="decode") == []
    assert split.case(check="decode")["tolerance_used"] < 0.2


def test_a_fault_in_one_rank_is_caught(split):
    case = split.case(check="batch")
    assert (case["verdict"], case["cause"]) == ("fail", "mismatch")
    logs = sorted(file.name for file in (split.folder / "logs").iterdir())
    assert logs == [f"mini-{FAULT}-fp32-batch.rank{rank}.log" for rank in (0, 1)]


def test_the_operators_of_every_rank_are_judged(split):
    (product,) = [
        op for op in split.case(check="operators")["operators"] if op["name"] == "aten.mm"
    ]
    assert product["calls"] > 6 * 15  # the passes and the matrices of one rank
    assert split.not_passed(check="operators") == []
    assert "only a part of a layer" in split.case(check="layers")["message"]


def test_a_collectives_result_is_awaited_before_it_is_copied(monkeypatch):
    """A view does not wait for it, and the buffer would change between our two copies."""
    buffer = torch.zeros(2, 2)
    monkeypatch.setattr(collectives, "wait_tensor", lambda tensor: tensor.fill_(1))
    stack = SimpleNamespace(input_device=lambda model: "cpu")
    with OperatorWatcher(SimpleNamespace(model=None, stack=stack), []):
        collectives.AsyncCollectiveTensor(buffer).view(4)
    assert buffer.all()


@pytest.mark.slow
def test_its_script_starts_the_ranks_itself(split):
    said = execute([*COMMAND, "explain", split.folder, "mini", FAULT, "fp32"], split.folder).stdout
    assert "It shows the fault" in said, said
    (script,) = split.folder.glob("explanations/*.py")
    healthy = execute([sys.executable, script], split.folder)
    assert (healthy.returncode, healthy.stdout.count(": right")) == (0, 2), healthy.stdout


@pytest.mark.parametrize(
    ("model", "words"),
    [("no-plan", "no plan for splitting a gpt2"), ("one-head", "1 key-value head(s) cannot")],
)
def test_a_model_that_cannot_be_split_is_no_failure_of_the_device(split, model, words):
    case = split.case(model=model)
    assert (case["verdict"], case["blame"]) == ("error", "model")
    assert words in case["message"]


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ('device = "hpu"\nstack = "optimum-habana"', "cannot run one model over several cards"),
        ('device = "cuda:1"', "with no card number"),
    ],
)
def test_a_target_that_cannot_split_says_so_when_the_matrix_is_read(tmp_path, target, words):
    (tmp_path / "m.toml").write_text(f"{MINI}[targets.two]\ncards = 2\n{target}")
    with pytest.raises(MatrixError, match=words):
        read_matrix("m.toml", tmp_path, {})


@pytest.mark.parametrize(
    ("fault", "trouble", "words"),
    [
        ("os.abort()", WorkerDied, "Rank 1 of 2 was killed by SIGABRT"),
        ("raise ValueError('no link')", WorkerRaised, r"no link \(in rank 1\)"),
    ],
)
def test_one_ranks_end_is_the_end_of_all(worker_behind, tmp_path, fault, trouble, words):
    code = f"""
import ctypes, os, pathlib, time
print("I am", os.environ["RANK"])
pid = pathlib.Path({str(tmp_path / "pid")!r})
if os.environ["RANK"] == "0":
    pid.write_text(str(os.getpid()))
    ctypes.PyDLL(None).sleep(600)  # as in a collective that its peer never enters
while not (pid.exists() and pid.read_text()):
    time.sleep(0.05)
{fault}
"""
    worker = worker_behind([], code, ranks=2)
    with pytest.raises(trouble, match=words):
        worker.ask(DescribeEnvironment(), 600)
    assert gone(pids_in(tmp_path / "pid"))
    assert [log.splitlines()[0] for log in worker.rank_logs()] == ["I am 0", "I am 1"]


@pytest.mark.parametrize(
    ("modules", "expected"), [("6,2", ["0 2 6", "1 2 2"]), ("6", ["None None 6"])]
)
def test_each_rank_has_its_own_card_whatever_the_job_around_says(
    worker_behind, tmp_path, modules, expected
):
    code = """
import os
said = " ".join(str(os.environ.get(name)) for name in ("RANK", "WORLD_SIZE", "HLS_MODULE_ID"))
open(os.path.join(os.environ["PYTHONPATH"], "said"), "a").write(said + "\\n")
"""
    around = {"HABANA_VISIBLE_MODULES": modules, "WORLD_SIZE": "16"}
    worker = worker_behind([], HEALTHY + code, ranks=len(expected), **around)
    worker.ask(DescribeEnvironment(), 60)
    assert sorted((tmp_path / "said").read_text().splitlines()) == expected


def test_ranks_that_choose_other_tokens_are_not_believed():
    assert ranks.joined(Generate([5], 1), [[5, 6], [5, 6]]) == [5, 6]
    with pytest.raises(RanksDisagreed, match="Rank 1"):
        ranks.joined(Generate([5], 1), [[5, 6], [5, 7]])
