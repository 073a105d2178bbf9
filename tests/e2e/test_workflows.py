"""The GitHub workflows."""

import configparser
import re
import shutil
from fnmatch import fnmatch

import pytest

from tests.support.run_folders import case, write_run
from tests.support.running import CHECKOUT, MINI, SUPPORT, execute
from tests.support.workflow_runner import WORKFLOWS, Hub, read_workflow

JOBS = read_workflow("nightly.yml")["jobs"]
MATRIX = f"""
lab = "haifa"
checks = ["load", "decode"]
dtypes = ["fp32"]
{MINI}
[targets.host]
device = "cpu"
env = {{ PYTHONPATH = '{SUPPORT / "planted"}', PLANTED = "${{FAULT:-}}" }}

[targets.elsewhere]
device = "hpu"
"""


def test_actionlint_passes():
    if not shutil.which("actionlint"):
        pytest.skip("needs actionlint on PATH")
    done = execute(["actionlint", *WORKFLOWS.iterdir()], CHECKOUT)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", [file.name for file in WORKFLOWS.iterdir()])
def test_no_outsider_reaches_a_runner_of_the_lab_or_a_token_that_writes(name):
    workflow = read_workflow(name)
    is_closed = set(workflow["on"]) <= {"schedule", "workflow_dispatch"}
    for job in workflow["jobs"].values():
        permissions = job.get("permissions", workflow["permissions"])
        writes = {scope for scope, access in permissions.items() if access == "write"}
        is_hosted = job["runs-on"] == "ubuntu-latest"
        assert is_closed or is_hosted
        assert writes <= ({"pages", "id-token"} if is_closed and is_hosted else set())


def test_each_tox_environment_runs_on_each_push_or_each_week():
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(CHECKOUT / "tox.ini", encoding="utf-8")
    defined = {name.removeprefix("testenv:") for name in tox if name.startswith("testenv:")}
    on_each_push = {"lint", "tests", "fast"}  # `fast` is a part of the other two
    for_users = {"run"}
    matrix = read_workflow("weekly.yml")["jobs"]["tox"]["strategy"]["matrix"]
    assert sorted(matrix["environment"]) == sorted(defined - on_each_push - for_users)
    assert {each["environment"] for each in matrix["include"]} <= set(matrix["environment"])


def test_each_file_of_stack_tests_has_a_tox_environment():
    tox = (CHECKOUT / "tox.ini").read_text(encoding="utf-8")
    files = [file.name for file in (CHECKOUT / "tests" / "stacks").glob("test_*.py")]
    assert files
    globs = re.findall(r"tests/stacks(?:/| -o python_files=)(test_[\w*]+\.py)", tox)
    assert [name for name in files if not any(fnmatch(name, glob) for glob in globs)] == []


@pytest.mark.slow
def test_two_nights_from_a_bare_runner_to_a_published_regression(tmp_path):
    (tmp_path / "lab.toml").write_text(MATRIX)
    variables = {"CONFORMANCE_DEVICES": '["cpu"]', "CONFORMANCE_MATRIX": str(tmp_path / "lab.toml")}
    hub = Hub(tmp_path, variables)

    assert hub.run_job(JOBS["judge"], 9, matrix_device="cpu")[0], hub.output
    passed, summary = hub.run_job(JOBS["publish"], 9, needs_judge_result="success")
    assert (passed, summary[:12]) == (True, "## Not gated"), hub.output
    assert "No red case" in (hub.site / "index.html").read_text(encoding="utf-8")
    assert any(hub.tool_cache.rglob("*.*"))

    hub.output = ""
    fault = {"FAULT": "decode_kernel_skewed"}
    assert not hub.run_job(JOBS["judge"], 10, env=fault, matrix_device="cpu")[0]
    assert "References: 0 computed" in hub.output
    for attempt in (1, 2):
        passed, summary = hub.run_job(JOBS["publish"], 10, attempt, needs_judge_result="failure")
        assert not passed
        assert summary.startswith("## Gate failed: 1 regression, 0 cases lost"), hub.output
    index = (hub.site / "index.html").read_text(encoding="utf-8")
    assert "1 newly red" in index
    assert "Drawn from 2 runs" in index
    assert "elsewhere" not in index


def publish(hub, number, *devices, kept):
    for device in devices:
        artifact = hub.folder / f"artifacts-{number}" / f"run-{device}"
        shutil.copytree(
            write_run(hub.folder / "made", number, case(target=device)), artifact / device
        )
    result = "success" if len(devices) == 2 else "failure"
    env = {"NIGHTS_KEPT": str(kept)}
    return hub.run_job(JOBS["publish"], number, env=env, needs_judge_result=result)


def test_a_runner_that_stays_silent_fails_the_gate_again(tmp_path):
    hub = Hub(tmp_path, {})
    assert publish(hub, 1, "hpu", "xpu", kept=30)[1].startswith("## Not gated")
    for number in (2, 3):
        passed, summary = publish(hub, number, "hpu", kept=30)
        assert (passed, "no run since 2026-01-01" in summary) == (False, True), hub.output


def test_a_silent_runner_is_lost_coverage_and_old_nights_are_dropped(tmp_path):
    hub = Hub(tmp_path, {})

    def night(number, *devices):
        return publish(hub, number, *devices, kept=2)

    night(1, "hpu", "xpu")
    assert night(2, "hpu", "xpu")[0], hub.output
    passed, summary = night(3, "hpu")
    assert not passed
    assert "1 case lost from coverage" in summary
    assert [int(each.name) for each in sorted(hub.caches[-1].iterdir())] == [2, 3]

    assert night(4) == (False, "")
    assert "missed the latest night" in (hub.site / "index.html").read_text(encoding="utf-8")
