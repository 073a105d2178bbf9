"""In a real model, a fault a little over the size that a pass states is red."""

import shlex
import shutil

import pytest

from benchmarks.inside.kernels import kernels, scaled
from benchmarks.inspected import Inspected
from conformance.oracle.modules import visible_module_gain
from conformance.oracle.operators import judge_operators
from conformance.results.visible_faults import FaultKind
from tests.support.checkpoints import small_checkpoint
from tests.support.running import COMMAND, Finished, execute

OVER, UNDER = 1.3, 0.3  # times the stated size
RARELY = [pytest.param(dtype, marks=pytest.mark.slow) for dtype in ("fp16", "fp32")]
NOISY = """
import os

import torch


class Stack:
    def place(self, model, dtype):
        size = float(os.environ["NOISE"])
        model.lm_head.register_forward_hook(lambda _, __, x: x + size * torch.randn_like(x))
        return model
"""


@pytest.fixture(params=["bf16", *RARELY])
def inspected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Inspected(small_checkpoint(tmp_path / "mini"), request.param)


def healthy(patch):
    pass


def test_a_gain_in_an_operator(inspected):
    def judged(name, gain):
        return judge_operators(inspected.operators(kernels(**{name: scaled(1 + gain)})))

    sizes = {f.kind: f.size for f in judge_operators(inspected.operators(healthy)).visible_faults}
    product, other = sizes[FaultKind.PRODUCT_GAIN], sizes[FaultKind.OPERATOR_GAIN]
    for name, gain in (("mm", -product), ("silu", other)):
        assert f"aten.{name}" in judged(name, OVER * gain).problem
    assert not judged("mm", UNDER * product).problem


def test_a_gain_in_a_module(inspected):
    def wrong(name, gain):
        def plant(patch):
            module = patch.model.get_submodule(name)
            patch.after(module, lambda x: (x.double() * (1 + gain)).to(x.dtype))

        return {each.name for each in inspected.suspects(plant) if each.is_over}

    is_fp32 = inspected.dtype == "fp32"
    (fault,) = visible_module_gain(inspected.replays(healthy), inspected.epsilon, is_fp32)
    for name, sign in (("model.layers.1.mlp", 1), ("model.norm", -1)):
        assert wrong(name, sign * OVER * fault.size) == {name}
    assert not wrong("model.layers.1.mlp", UNDER * fault.size)


@pytest.mark.slow
def test_the_printed_command_is_red_with_a_logit_error_over_the_printed_size(page, tmp_path):
    """The customer has only the statement and the lab's file, in another folder."""
    (lab := tmp_path / "lab").mkdir()
    (customer := tmp_path / "customer").mkdir()
    (stack := tmp_path / "noisy.py").write_text(NOISY)
    words = ["check", "llama", "--stack", f"{stack}:Stack", "--device", "cpu", "--dtype", "bf16"]
    done = execute([*COMMAND, *words, "-m", "decode", "--out", "run"], lab, {"NOISE": "0"})
    file = lab / "run" / "dashboard" / "statements" / "custom-cpu.html"
    assert done.returncode == 0 and f"Conformance statement: {file}\n" in done.stdout
    assert str(tmp_path) not in file.read_text(encoding="utf-8")

    page.goto(file.rename(customer / file.name).as_uri())
    assert page.inner_text("#label") == "! Partial pass"
    assert "Run it in a folder that holds noisy.py." in page.inner_text("#repeat")
    assert Finished(0, "", lab / "run").case()["model_digest"] in page.inner_text("#models")
    size = float(page.inner_text("#faults tr:has-text('logit error') b").split()[0])
    _, *command = shlex.split(page.inner_text("#repeat pre"))
    shutil.copy(stack, customer)
    again = execute([*COMMAND, *command, "--out", "run"], customer, {"NOISE": str(OVER * size)})
    case = Finished(1, "", customer / "run").case()
    assert (case["check"], case["cause"], case["visible_faults"]) == ("decode", "mismatch", [])
    assert 1 < case["tolerance_used"] < 3
    assert "Conformance statement:" not in again.stdout
    (ticket,) = (customer / "run").glob("ticket-*.md")
    assert shlex.join(["conformance", *command]) in ticket.read_text(encoding="utf-8")
