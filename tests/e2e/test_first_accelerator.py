"""The short calibration: what its one file says, however the command ends."""

import json
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.accelerator import plan
from benchmarks.accelerator.records import Part, Status, Survey, Trial, lack_key
from benchmarks.accelerator.report import result_of
from conformance.results.case import Case
from tests.support.devices import FOLDER
from tests.support.running import CHECKOUT, execute

COMMAND = [sys.executable, "-m", "benchmarks.accelerator"]
HEALTHY = "suite healthy llama-mini bf16 decode: stock"
FAULT = "suite fault llama-mini bf16 decode: decode_kernel_skewed"
LACKING = "suite healthy llama-mini bf16 decode: sdpa_cudnn"
LAST = "inside fault llama-mini fp16 layers: a norm 1% high"


def names(file, key):
    return [entry["trial"] for entry in file[key]]


def calibrate(tmp_path, *arguments, env=None):
    done = execute([*COMMAND, "--out", tmp_path / "found.json", *arguments], CHECKOUT, env)
    return done, json.loads((tmp_path / "found.json").read_text(encoding="utf-8"))


def test_a_killed_run_leaves_a_whole_file_and_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # a killed run leaves its scratch folder
    out, chosen = tmp_path / "found.json", [HEALTHY, "mini bf16 rounding: stock", FAULT, LACKING]
    arguments = ["--device", "cpu", "--workers", "1", "--out", out, "--only", *chosen, LAST]
    with psutil.Popen([*COMMAND, *arguments], cwd=CHECKOUT, stdout=subprocess.PIPE) as running:
        while not (out.exists() and FAULT in names(json.loads(out.read_bytes()), "faults_caught")):
            assert running.poll() is None, running.stdout.read()
            time.sleep(0.1)
        family = running.children(recursive=True)
        running.kill()
    file = json.loads(out.read_bytes())
    assert file["state"] == "running" and file["versions"]["torch"] and file["device"]["name"]
    assert HEALTHY in names(file, "healthy_passes") and file["false_alarms"] == []
    assert "times the" in file["faults_caught"][0]["message"]
    assert (names(file, "unavailable"), names(file, "not_reached")) == ([LACKING], [LAST])
    assert 0.5 < file["error_over_control"]["bf16"]["median"] < 2
    _, alive = psutil.wait_procs(family, timeout=10)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("is_faulty", "verdict", "cause", "status"),
    [
        (False, "fail", "mismatch", Status.FALSE_ALARM),
        (False, "error", "no-reference", Status.ERROR),
        (True, "pass", None, Status.MISSED),
        (True, "fail", "mismatch", Status.CAUGHT),
        (True, "fail", "mixed-devices", Status.ERROR),  # the fault's own code broke
    ],
)
def test_a_case_is_counted_by_its_verdict_and_its_cause(is_faulty, verdict, cause, status):
    cell = {"model": "llama-mini", "dtype": "bf16", "check": "decode"}
    trial = Trial(part=Part.SUITE, setting="decode_kernel_skewed", is_faulty=is_faulty, **cell)
    result = result_of(trial, Case(**cell, target="t", verdict=verdict, cause=cause, message="So."))
    assert result.status is status and "So." in result.message


def test_each_kernel_meets_each_check_even_if_it_takes_no_grouped_heads():
    survey = Survey(lacks={lack_key("sdpa_efficient", "llama-mini", "fp16"): "No."})
    run = [each for each in plan.trials(survey) if not plan.why_unavailable(each, survey, "cuda")]

    def checks(setting, dtype):
        return {each.check for each in run if (each.setting, each.dtype) == (setting, dtype)}

    for dtype in plan.DTYPES:
        for kernel in plan.KERNELS:
            assert checks("stock", dtype) - checks(kernel, dtype) == {"soak", "software", "tools"}


@pytest.mark.slow
def test_an_absent_device_is_an_error(tmp_path):
    done, file = calibrate(tmp_path, "--device", "cuda:99")
    assert (done.returncode, file["state"]) == (2, "not started")
    assert "There is no device to calibrate on" in done.stdout


@pytest.mark.slow
def test_it_keeps_its_deadline(tmp_path):
    started = time.monotonic()
    done, file = calibrate(tmp_path, "--device", "cpu", "--workers", "1", "--deadline", "20")
    assert time.monotonic() - started < 20
    assert (done.returncode, file["state"]) == (3, "out of time")


@pytest.mark.slow
def test_workers_share_the_device_written_in_python_and_its_fault_is_an_alarm(tmp_path):
    chosen = [
        "suite healthy llama-mini (bf16|fp32) decode: stock",
        "placement: (weights_widened|computes_in_bf16)",
        "rules .* llama-mini bf16 .*(autocast|one head zeroed)",
    ]
    device = ["--device", "chip", "--imports", "python_device", "--workers", "3"]
    env = {"PYTHONPATH": str(FOLDER), "DEVICE_FAULTS": "skewed:sin"}
    done, file = calibrate(tmp_path, *device, "--only", *chosen, env=env)
    assert (done.returncode, file["state"], file["errors"]) == (1, "finished", []), done.stdout
    assert "suite healthy llama-mini fp32 decode: stock" in names(file, "false_alarms")
    assert file["false_alarms"][0]["detail"]["errors"]
    assert (file["counts"]["faults_caught"], file["counts"]["faults_missed"]) == (3, 0)
