"""torch's `lazy` device and inductor, as the shipped matrix `backends` has them."""

import shutil
import sys

import pytest

from tests.support.checkpoints import small_checkpoint
from tests.support.devices import assert_forcing_compiles_nothing_for_a_token, run_backends
from tests.support.running import CHECKOUT, MINI, execute, planted_target
from tests.support.stack_questions import assert_explained


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    return run_backends(tmp_path_factory.mktemp("lazy"), "lazy-fp32 and not shapes")


def test_the_checks_pass_on_the_lazy_device(lazy):
    assert (len(lazy.cases), lazy.not_passed()) == (16, [])
    assert "Not judged" not in lazy.case(check="operators")["message"]


def test_a_compilation_for_each_token_is_reported(lazy):
    compiled = lazy.case(check="decode")["compilations"]
    assert compiled["count"] >= compiled["compiling_tokens"] == compiled["tokens"] == 32
    assert "RECOMPILES llama-mini-lazy-fp32 decode: " in lazy.output
    assert lazy.case(check="operators")["compilations"] is None
    (page,) = lazy.folder.glob("dashboard/targets/*.html")
    assert "of which 32 needed a new one" in page.read_text("utf-8")


def test_our_probes_cause_none(tmp_path):
    files = small_checkpoint(tmp_path / "mini", num_hidden_layers=1)
    assert_forcing_compiles_nothing_for_a_token(files, "torch", "lazy")


def test_a_counted_fallback_is_red_unless_it_is_accepted(run):
    target = '[targets.lazy]\ndevice = "lazy"\naccepted_fallbacks = ["a*", "bit*", "is*", "where"]'
    target += '\n[[exclude]]\ncheck = ["sample", "beam", "long"]\nreason = "greedy decoding alone"'
    case = run(f'dtypes = ["fp32"]\nchecks = ["placement"]\n{MINI}{target}').case()
    assert (case["cause"], case["message"]) == ("fallback", "Operators ran on the CPU: aten::sin.")


@pytest.mark.slow
def test_wrong_numbers_on_the_lazy_device_are_red_and_get_a_script(run):
    target = planted_target("decode_kernel_skewed", "lazy", keys='accepted_fallbacks = "*"')
    done = run(f'checks = ["decode"]\n{MINI}{target}')
    assert done.case(cause="mismatch", blame="device")
    assert_explained(done, "self_attn")


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
@pytest.mark.slow
def test_inductor_passes_the_checks_that_see_through_it(tmp_path):
    """Each size of batch is compiled anew."""
    done = run_backends(tmp_path, "inductor-bf16")
    assert [each[2] for each in done.not_passed()] == ["operators", "layers"] and done.status == 0
    assert done.case(check="placement")["compilations"]["count"] > 0
    assert "RECOMPILES" not in done.output


def test_a_tensor_that_is_made_while_operators_are_watched_has_views():
    code = """
import types, torch
from conformance.worker.devices.backends import backend_for
from conformance.worker.checks.operators.calls import OperatorWatcher
backend_for("lazy", 0).register()
stack = types.SimpleNamespace(input_device=lambda model: "lazy")
with OperatorWatcher(types.SimpleNamespace(model=None, stack=stack), []):
    column = torch.arange(3, device="lazy")[:, None]
print(column.cpu().tolist())
"""
    assert execute([sys.executable, "-c", code], CHECKOUT).stdout.endswith("[[0], [1], [2]]\n")


def test_torchs_own_cpu_fallback_is_seen_without_a_counter():
    """The lazy backend falls back as most vendors' do."""
    code = """
import torch
from conformance.worker.devices.backends import backend_for
from conformance.worker.devices.host_operators import operators_on_the_host
backend_for("lazy", 0).register()
x = torch.ones(3, device="lazy")
print(operators_on_the_host(lambda: (x.cos() * x.sin()).cpu(), "lazy"))
"""
    assert "{'aten::sin'}" in execute([sys.executable, "-c", code], CHECKOUT).stdout
