"""A device that torch does not have built in, with tensors that are not on the CPU."""

import sys

import pytest

from tests.support.devices import FOLDER, python_target, run_backends
from tests.support.running import CHECKOUT, COMMAND, MINI, execute, run_matrix

STACK = """
import torch
class OnTheHost:
    def place(self, model, dtype):
        for layer in model.model.layers:
            layer.mlp.act_fn.forward = lambda x: torch.nn.functional.silu(x.cpu()).to(x.device)
        return model.to("chip")
"""


def test_the_device_is_as_strict_as_a_card():
    code = """
import pytest, python_device, torch
x = torch.ones(3).to("chip")
pytest.raises(TypeError, x.numpy)
pytest.raises(RuntimeError, torch.mul, x, torch.ones(3))
y = x + x
assert python_device._queue and y.tolist() == [2, 2, 2] and not python_device._queue
"""
    done = execute([sys.executable, "-c", code], CHECKOUT, {"PYTHONPATH": str(FOLDER)})
    assert done.returncode == 0, done.stdout


def test_every_check_passes_on_it(tmp_path):
    done = run_backends(tmp_path, "python-device-bf16")
    assert (len(done.cases), done.not_passed()) == (17, [])
    assert done.header["targets"]["python-device"]["device_name"] is None
    assert "Not judged" not in done.case(check="operators")["message"]
    assert [case["gaps"] for case in done.cases if case["gaps"]] == []
    assert {case["compilations"] for case in done.cases} == {None}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "stack.py").write_text(STACK)
    accepting = 'accepted_fallbacks = ["Aten.SiLU"]'
    matrix = f'dtypes = ["bf16"]\nchecks = ["placement"]\nlengths = [64]\n{MINI}' + "".join(
        [
            python_target("silent", "fallback:silu fallback:rsqrt", keys=accepting),
            python_target("accepting", "fallback:silu", "hpu", accepting),
            python_target("detour", keys='stack = "./stack.py:OnTheHost"'),
            python_target("rare", "fallback:multinomial fallback:_log_softmax"),
            python_target("lacking", "missing:silu"),
            python_target("lost", "lost:5"),
        ]
    )
    return run_matrix(folder, matrix, "--strict-markers", "-m", "chip or hpu")


@pytest.mark.parametrize(
    ("target", "cause", "words"),
    [
        ("silent", "fallback", "Operators ran on the CPU: aten::rsqrt."),
        ("detour", "fallback", "Operators ran on the CPU: aten::silu."),
        ("rare", "fallback", "Operators ran on the CPU: aten::_log_softmax, aten::multinomial."),
        ("lacking", "unsupported-op", "aten::silu"),
        ("lost", "device-lost", "device lost"),
    ],
)
def test_a_fault_of_the_device_is_red_with_its_cause(faulty, target, cause, words):
    case = faulty.case(target=target)
    assert (case["verdict"], case["cause"]) == ("fail", cause) and words in case["message"]


def test_an_accepted_fallback_passes_and_is_named(faulty):
    case = faulty.case(target="accepting", verdict="pass")
    assert "runs on hpu" in case["message"] and "ran on the CPU: aten::silu." in case["message"]
    assert faulty.header["targets"]["accepting"]["accepted_fallbacks"] == ["aten::silu"]


@pytest.mark.slow
def test_the_numbers_are_judged_beside_a_fallback_unless_the_products_fall_back(run):
    targets = [
        python_target("right", "fallback:silu"),
        python_target("wrong", "fallback:silu skewed:rsqrt"),
        python_target("products", "fallback:mm"),
    ]
    done = run(f'dtypes = ["fp32"]\nchecks = ["decode"]\n{MINI}{"".join(targets)}')
    right, wrong = done.case(target="right", verdict="pass"), done.case(target="wrong")
    assert right["gaps"] == ["The device's own kernels were not judged for aten::silu."]
    assert wrong["cause"] == "mismatch"
    assert all("left aten::silu to the CPU" in case["message"] for case in (right, wrong))
    assert done.case(target="products")["cause"] == "fallback"


@pytest.mark.slow
def test_a_workload_that_fails_is_a_gap_of_placement_and_the_failure_of_its_own_check(run):
    target = python_target("chip", "missing:multinomial")
    done = run(f'dtypes = ["fp32"]\nchecks = ["placement", "sample"]\n{MINI}{target}')
    (gap,) = done.case(check="placement", verdict="pass")["gaps"]
    assert gap.startswith("A fallback in sampling would be missed.")
    assert done.case(check="sample")["cause"] == "unsupported-op"


def test_the_doctor_says_what_a_device_does_not_tell(tmp_path):
    targets = [
        python_target("bare"),
        python_target("told", kind="npu:1", env=', DEVICE_CARDS = "2"'),
        python_target("slip").replace('device = "chip"', 'device = "chpi"'),
        '[targets.unknown]\ndevice = "vulcan"\n',
        '[targets.ascend]\ndevice = "npu"\nimports = "torch_npu"\n',
    ]
    (tmp_path / "lab.toml").write_text(MINI + "".join(targets))
    said = execute([*COMMAND, "doctor", "lab.toml"], tmp_path).stdout
    for words in (
        "bare (torch on chip): present\n  device   not known\n  cards    not known\n",
        "told (torch on npu:1): present\n  device   Python npu\n  cards    1 (1)\n",
        "knows no device 'chpi' (the nearest spelling is 'chip'): correct `device`.",
        "knows no device 'vulcan' (the nearest spelling is 'vulkan')\n",
        "ascend (torch on npu): absent: torch_npu is not installed\n",
        "Not ready: target slip.",
    ):
        assert words in said, said


@pytest.mark.slow
def test_soak_reads_its_memory(run):
    target = python_target("chip", env=', DEVICE_CARDS = "1"')
    done = run(f'dtypes = ["fp32"]\nchecks = ["soak"]\n{MINI}{target}')
    assert "host and device memory levelled off" in done.case(verdict="pass")["message"]


@pytest.mark.slow
def test_a_wrong_kernel_is_named_and_gets_a_script(run):
    done = run(
        f'dtypes = ["fp32"]\nchecks = ["decode"]\n{MINI}{python_target("chip", "skewed:silu")}'
    )
    assert done.case(cause="mismatch", blame="device")
    said = execute([*COMMAND, "explain", done.folder, "mini", "chip", "fp32"], done.folder).stdout
    assert "aten.silu" in said and "It shows the fault" in said and "beside it, it shows" in said, (
        said
    )
    for script in done.folder.glob("explanations/*.py"):
        healthy = execute([sys.executable, script], done.folder, {"PYTHONPATH": str(FOLDER)})
        assert healthy.returncode == 0, healthy.stdout


@pytest.mark.slow
def test_a_profiler_that_raises_is_told_of(run, tmp_path):
    (tmp_path / "no_profiler.py").write_text("import torch; torch.profiler.profile = None")
    target = python_target("chip").replace('device"]', 'device", "no_profiler"]')
    target = target.replace(f"'{FOLDER}'", f"'{FOLDER}:.'")
    case = run(f'dtypes = ["fp32"]\nchecks = ["placement"]\n{MINI}{target}').case(verdict="pass")
    assert "A silent fallback may be missed: a profiled run raised TypeError" in case["gaps"][0]
