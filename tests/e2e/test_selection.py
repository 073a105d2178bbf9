"""Ids, markers, options and exit codes, as a pytest user expects them."""

import re
import subprocess
import sys

import pytest

from conformance.results.folder import read_run
from tests.support.running import CHECKOUT, COMMAND, CPU, MINI, execute

PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider"]
# No machine has this many cards, so the target is absent everywhere.
ABSENT = '[targets.far]\ndevice = "cuda:99"\n'
SMALL = 'dtypes = ["fp32"]\nchecks = ["load", "placement"]\n' + MINI
FLOAT_CELLS, QUANTISED_CELLS = 38, 18  # of each of the default matrix's four models
CHECKS = 17  # of a float cell; a quantised one has `weights` and `quality` too
VLLM_CELLS = 3  # which have `concurrent` and `stream` too
ENGINE_CELLS = 6  # which have `rollout`, `stops` and `schema` too


def collected(*arguments, folder=CHECKOUT):
    done = execute([*PYTEST, "--collect-only", "-q", *arguments], folder)
    return re.findall(r"::(test_\w+\[.*\])", done.stdout)


def test_bare_pytest_in_the_checkout_is_the_default_matrix():
    cases = collected()
    usual = FLOAT_CELLS * CHECKS + QUANTISED_CELLS * (CHECKS + 2)
    assert len(cases) == 4 * (usual + 2 * VLLM_CELLS + 3 * ENGINE_CELLS)
    assert cases[:2] == ["test_load[smollm2-cpu-fp32]", "test_placement[smollm2-cpu-fp32]"]


@pytest.mark.parametrize(
    ("arguments", "count", "pattern"),
    [
        (["-m", "hpu"], 4 * (10 * CHECKS + 5), "-hpu-"),
        (["-m", "cpu and bf16"], 4 * 2 * CHECKS, "-cpu-bf16"),
        (["-m", "torch and decode and mps"], 4 * 3, r"test_decode\[.*-mps-"),
        (["-k", "[smollm2-xpu-fp16]"], CHECKS, "smollm2-xpu-fp16"),
        (["--conformance-matrix=smoke", "-k", "chat"], 4, "test_chat"),
        (["conformance/checks/test_beam.py", "--conformance-matrix=full"], 4 * 56, "test_beam"),
    ],
)
def test_selecting(arguments, count, pattern):
    cases = collected("--strict-markers", *arguments)
    assert len(cases) == count
    assert all(re.search(pattern, case) for case in cases)


def test_a_reader_that_stops_early_gets_no_traceback(tmp_path):
    command = [*COMMAND, "run", "--collect-only", "-q"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 1


def test_a_projects_pytest_settings_cannot_drop_the_checks(tmp_path):
    settings = "[pytest]\npython_files = x_*.py\npython_functions = x_\ntestpaths = nothing\n"
    (tmp_path / "pytest.ini").write_text(settings)
    assert len(collected("--conformance-matrix=smoke", folder=tmp_path)) == 28


def test_the_command_is_deaf_to_the_folders_settings_and_collecting_writes_nothing(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -m nothing\n")
    (tmp_path / "conftest.py").write_text("raise RuntimeError")
    done = execute([*COMMAND, "run", "smoke", "--collect-only", "-q"], tmp_path)
    assert "28 tests collected" in done.stdout
    assert not (tmp_path / "reports").exists()


def test_an_unrelated_project_does_not_notice_the_plugin(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import sys\n"
        "def test_theirs(pytestconfig):\n"
        "    assert not {'numpy', 'pydantic', 'torch'} & set(sys.modules)\n"
        "    assert not any(line.startswith('cpu') for line in pytestconfig.getini('markers'))\n"
    )
    done = execute([*PYTEST, "-p", "no:hypothesispytest"], tmp_path)
    assert done.returncode == 0, done.stdout
    assert "= conformance =" not in done.stdout
    assert not (tmp_path / "reports").exists()


def test_a_run_that_reaches_no_device_exits_1(run):
    finished = run(SMALL + CPU + ABSENT, "-m", "cuda")
    assert finished.status == 1
    assert {case["verdict"] for case in finished.cases} == {"skip"}
    assert "No case reached a device" in finished.output
    assert len(finished.header["planned"]) == 2


def test_skips_beside_a_pass_exit_0_and_pytest_never_imports_torch(run, tmp_path):
    spy = "import sys\ndef pytest_unconfigure(): print('has torch:', 'torch' in sys.modules)"
    (tmp_path / "spy.py").write_text(spy)
    rule = '[[exclude]]\ncheck = "placement"\nreason = "not today"\n'
    finished = run('lab = "haifa"\n' + SMALL + CPU + ABSENT + rule, "-p", "spy")
    assert finished.status == 0
    assert "has torch: False" in finished.output
    assert "\nmini on cpu in fp32: 1 passed, 1 skipped in " in finished.output
    assert "mini on far" not in finished.output
    assert "not today" in finished.case(target="cpu", check="placement", verdict="skip")["message"]
    assert finished.header["lab"] == "haifa"
    assert {"torch", "transformers"} <= set(finished.header["targets"]["cpu"]["versions"])
    assert str(finished.folder / "dashboard" / "index.html") in finished.output


@pytest.mark.parametrize(
    ("key", "option"), [("required = true", []), ("", ["--conformance-require=cuda"])]
)
def test_a_required_target_is_an_error_and_x_leaves_the_rest_not_run(run, key, option):
    finished = run(SMALL + ABSENT + key, "-x", *option)
    assert finished.status == 1
    assert [case.verdict.value for case in read_run(finished.folder).cases] == ["error", "not-run"]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run", "smoke", "-m", "npu"], 5, "deselected"),
        (["run", "smok"], 4, "did you mean 'smoke'"),
        (["run", "bad.toml"], 4, "bad.toml: dtyps: unknown key; did you mean 'dtypes'?"),
        (["run", "smoke", "--out", "taken"], 4, "holds a run already"),
        (["run", "smoke", "--out", "bad.toml"], 4, "cannot be made"),
        (["run", "smoke", "--conformance-require=cpus"], 4, "did you mean 'cpu'"),
        (["run", "smoke", "--no-such-flag"], 4, "unrecognized"),
        (["run", "smoke", "--colect-only"], 4, "did you mean '--collect-only'?"),
        (["run", "smoke", "--device", "cpu"], 4, "`run` has no --device"),
        (["run", "smoke", "-m", "cpu and bfloat16"], 4, "did you mean 'bf16'?"),
        (["run", "smoke", "-m", "gaudi"], 4, "no marker 'gaudi'; did you mean 'hpu'?"),
        (["run", "smoke", "-m", "not decod", "--co"], 0, "did you mean 'decode'?"),
        (["run", "Qwen/Qwen2.5-7B"], 4, "give it to `conformance check`"),
        (["report", "taken", "--ouy", "x"], 4, "did you mean '--out'?"),
        (["run", "smoke", "--resume"], 4, "add --out DIR"),
        (["reprot"], 4, "did you mean 'report'"),
        (["report", "nowhere"], 4, "not a run folder"),
        ([], 4, "usage"),
    ],
)
def test_usage(tmp_path, arguments, status, words):
    (tmp_path / "bad.toml").write_text('dtyps = ["fp32"]' + MINI + CPU)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "run.json").write_text("kept")
    done = execute([*COMMAND, *arguments], tmp_path)
    assert (done.returncode, words in done.stdout) == (status, True), done.stdout
    assert "Traceback" not in done.stdout
    assert (tmp_path / "taken" / "run.json").read_text() == "kept"


def test_requiring_a_kind_does_not_require_every_shipped_stack(run):
    wanted = ["-m", "hpu and bf16 and load", "-k", "llama", "--conformance-require=hpu"]
    done = run('extends = ["default"]\n', *wanted)
    assert done.case(target="hpu")["verdict"] == "error"
    assert done.case(target="hpu-lazy")["message"] == "Absent: optimum-habana is not installed."
