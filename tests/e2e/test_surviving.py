"""A worker's death costs one cell; an interrupt loses nothing and leaves nothing behind."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from conformance.results.folder import read_run
from tests.support.processes import gone, pids_in
from tests.support.running import COMMAND, CPU, MINI, planted_target, run_matrix

TOP = 'dtypes = ["fp32"]\nchecks = ["load", "decode", "generate"]\n'
SECRET = "s3cr3t-value"


@pytest.fixture(scope="module")
def stormy(tmp_path_factory):
    targets = (
        planted_target("segfaults", env=', VENDOR_API_KEY = "${FROM_VAULT}", HF_TOKEN = "literal"')
        + planted_target("hangs_holding_the_gil", keys="timeout = 30")
        + planted_target("lacks_an_operator")
    )
    folder = tmp_path_factory.mktemp("stormy")
    return run_matrix(folder, TOP + MINI + targets + CPU, "--tb=short", env={"FROM_VAULT": SECRET})


def test_a_segfault_fails_with_the_end_of_its_log(stormy):
    case = stormy.case(target="segfaults", check="decode")
    assert (case["verdict"], case["cause"], case["stage"]) == ("fail", "crash", "generate")
    assert "SIGSEGV" in case["message"]
    assert "about to fault" in case["log"]


def test_a_hang_is_waited_for_once(stormy):
    first, second = stormy.select(target="hangs_holding_the_gil", cause="hang")
    assert "planted_faults.py" in first["log"]
    assert second["message"].startswith("Not tried")


def test_an_exception_gets_its_cause(stormy):
    case = stormy.case(target="lacks_an_operator", check="decode")
    assert (case["verdict"], case["cause"], case["blame"]) == ("fail", "unsupported-op", "stack")


def test_the_run_goes_on(stormy):
    assert stormy.not_passed(target="cpu") == []
    assert stormy.status == 1


def test_secrets_stay_out_of_everything(stormy):
    assert "using ***" in stormy.case(target="segfaults", check="decode")["log"]
    written = [file.read_text() for file in stormy.folder.rglob("*") if file.is_file()]
    assert not any(SECRET in text for text in [*written, stormy.output])
    recorded = stormy.header["targets"]["segfaults"]["env"]
    assert (recorded["VENDOR_API_KEY"], recorded["HF_TOKEN"]) == ("${FROM_VAULT}", "***")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_exits_2_and_leaves_no_process(tmp_path, signal_number):
    file = tmp_path / "pid"
    target = planted_target("hangs_holding_the_gil", env=f", PLANTED_PID_FILE = '{file}'")
    (tmp_path / "m.toml").write_text(TOP + MINI + target)
    with subprocess.Popen(
        [*COMMAND, "run", "m.toml", "--out", "out"],
        cwd=tmp_path,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a job may inherit SIG_IGN
    ) as process:
        pids_in(file)
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        os.killpg(process.pid, signal_number)
        assert process.wait(60) == 2
    assert gone(family)
    verdicts = [case.verdict.value for case in read_run(tmp_path / "out").cases]
    assert verdicts == ["pass", "not-run", "not-run"]
    assert json.loads((tmp_path / "out" / "run.json").read_text())["finished"]
    assert (tmp_path / "out" / "dashboard" / "index.html").exists()


TWO_MODELS = 'checks = ["load", "decode"]\n' + MINI + MINI.replace("models.mini", "models.second")


@pytest.fixture(scope="module")
def unsteady(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unsteady")
    matrix = TWO_MODELS + planted_target("nan_once", env=f", PLANTED_PID_FILE = '{folder / 'nan'}'")
    matrix += planted_target("spoilt_by_an_earlier_model")
    matrix += planted_target("device_lost_after_a_model")
    matrix += '[[known]]\ntarget = "spoilt*"\ncause = "intermittent"\n'
    return run_matrix(folder, matrix, "--junitxml=junit.xml")


def test_a_fault_that_does_not_come_again_is_intermittent(unsteady):
    case = unsteady.case(model="second", target="nan_once", check="decode")
    assert (case["verdict"], case["cause"], unsteady.status) == ("fail", "intermittent", 1)
    assert "had run mini-nan_once-fp32" in case["message"]
    assert [(each["verdict"], each["cause"], each["after"]) for each in case["attempts"]] == [
        ("fail", "non-finite", ["mini-nan_once-fp32"]),
        ("pass", None, []),
    ]
    assert 'type="intermittent"' in (unsteady.folder.parent / "junit.xml").read_text()
    (page,) = unsteady.folder.glob("dashboard/cases/*nan-once*")
    assert "Passed in a new worker" in page.read_text(encoding="utf-8")


def test_an_intermittent_fault_can_be_known(unsteady):
    case = unsteady.case(model="second", target="spoilt_by_an_earlier_model", check="decode")
    assert (case["verdict"], case["cause"]) == ("known", "intermittent")
    assert case["tolerance_used"] > 1


def test_a_device_that_an_earlier_cell_lost_is_not_held_against_the_next(unsteady):
    assert unsteady.not_passed(target="device_lost_after_a_model") == []
    assert "NOTE second-device_lost_after_a_model-fp32 load" in unsteady.output


@pytest.mark.slow
def test_a_fresh_worker_repeats_the_earlier_calls_before_it_confirms_a_failure(run):
    matrix = TWO_MODELS.replace('"decode"', '"decode", "chat"')
    wanted = "(test_load and [mini) or [second"
    finished = run(matrix + planted_target("wrong_from_fifth_call"), "-k", wanted)
    assert finished.not_passed(model="second", check="decode") == []  # its four calls
    assert finished.case(model="second", check="chat")["verdict"] == "fail"
