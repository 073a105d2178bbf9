"""With no flag, CPU cells and references use the host's cores, within its memory."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.support.checkpoints import small_checkpoint
from tests.support.processes import gone
from tests.support.running import COMMAND, SUPPORT, execute, run_matrix

CHECKS = '["load", "decode", "generate"]'
# An empty OMP_NUM_THREADS leaves the threads to the suite.
FOUR_CORES = {"CONFORMANCE_CORES": "4", "OMP_NUM_THREADS": ""}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models that are no miniatures, so that each is worth a process."""
    folder = tmp_path_factory.mktemp("models")
    return [
        small_checkpoint(folder / name, **config).folder
        for name, config in (("a", {}), ("b", {"num_key_value_heads": 2}))
    ]


def matrix(models, checks=CHECKS, keys="", dtypes='["fp32"]'):
    tables = (
        f"[models.m{at}]\nsource = '{folder}'\ntokenizer = '{folder}/tokenizer'\n"
        for at, folder in enumerate(models)
    )
    top = f"checks = {checks}\ndtypes = {dtypes}\n"
    return top + "".join(tables) + f'[targets.cpu]\ndevice = "cpu"\n{keys}\n'


def meeting(folder, count, key="env"):
    folder.mkdir()
    variables = f"PYTHONPATH = '{SUPPORT / 'meeting'}', MEET_IN = '{folder}'"
    return f"{key} = {{ {variables}, MEET_COUNT = '{count}' }}"


def threads_of(folder):
    return sorted(int(file.read_text()) for file in folder.iterdir())


def results(run):
    """Without the measured errors, whose last digits depend on the threads."""
    keys = ("model", "check", "verdict", "message", "steps_judged", "reference_digest")
    return sorted([str(case.get(key)) for key in keys] for case in run.cases)


@pytest.fixture(scope="module")
def both(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("both")
    text = matrix(models, keys=meeting(folder / "met", 2))
    return run_matrix(folder, text, env=FOUR_CORES), threads_of(folder / "met")


@pytest.fixture(scope="module")
def in_little_memory(models, both, tmp_path_factory):
    folder = tmp_path_factory.mktemp("little")
    text = matrix(models, keys=meeting(folder / "met", 1))
    env = {**FOUR_CORES, "CONFORMANCE_MEMORY": "1500MB"}
    return run_matrix(folder, text, env=env), threads_of(folder / "met")


def test_two_cells_run_at_once_with_half_of_the_cores_each(both):
    run, threads = both
    assert run.not_passed() == []
    assert threads == [2, 2]
    assert "Running 2 CPU cells in 2 processes on 4 cores" in run.output
    assert "m1 on cpu in fp32: 3 passed" in run.output
    assert run.case(model="m0", check="generate")["speed"]["host_was_shared"]
    assert (run.folder / "dashboard" / "index.html").exists()
    assert run.status == 0


@pytest.mark.slow
def test_in_little_memory_one_worker_runs_them_with_all_cores(in_little_memory):
    run, threads = in_little_memory
    assert threads == [4]
    assert "processes" not in run.output
    assert not run.case(model="m0", check="generate")["speed"]["host_was_shared"]


@pytest.mark.slow
def test_the_results_are_the_same_either_way(both, in_little_memory):
    assert results(both[0]) == results(in_little_memory[0])
    assert both[0].header["planned"] == in_little_memory[0].header["planned"]
    assert "References: 0 computed" in in_little_memory[0].output  # threads are in no key


@pytest.mark.parametrize("command", ["run", "references", "doctor"])
def test_a_bad_number_of_cores_is_refused(tmp_path, command):
    done = execute([*COMMAND, command, "smoke"], tmp_path, {"CONFORMANCE_CORES": "many"})
    assert done.returncode == 4
    assert "CONFORMANCE_CORES: 'many' is not a number of cores" in done.stdout


@pytest.mark.slow
def test_plain_pytest_runs_a_projects_own_tests_once_and_in_its_own_process(models, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "m.toml").write_text(matrix(models, '["load"]', meeting(tmp_path / "met", 2)))
    (project / "pytest.ini").write_text("[pytest]\naddopts = --conformance-matrix=m.toml\n")
    (project / "test_own.py").write_text("open('imports', 'a').write('x')\ndef test_own(): pass\n")
    words = [COMMAND[0], "-m", "pytest", "test_own.py", "--conformance-out", tmp_path / "out"]
    done = execute(words, project, FOUR_CORES)
    assert (done.returncode, " 3 passed" in done.stdout) == (0, True), done.stdout
    assert (project / "imports").read_text() == "x"


@pytest.mark.slow
def test_n_0_runs_one_cell_at_a_time(models, tmp_path):
    text = matrix(models, '["load"]', meeting(tmp_path / "met", 1))
    run = run_matrix(tmp_path, text, "-n", "0", env=FOUR_CORES)
    assert run.not_passed() == []
    assert len(threads_of(tmp_path / "met")) == 1


@pytest.mark.slow
def test_the_references_of_two_models_are_computed_at_once(models, tmp_path):
    keys = meeting(tmp_path / "met", 2, "reference.env")
    (tmp_path / "m.toml").write_text(matrix(models, '["decode"]', keys, '["bf16"]'))
    env = {**FOUR_CORES, "CONFORMANCE_CACHE": str(tmp_path / "cache")}
    done = execute([*COMMAND, "references", "m.toml"], tmp_path, env)
    assert done.returncode == 0, done.stdout
    assert threads_of(tmp_path / "met") == [2, 2]
    assert "m0 bf16: 2 computed" in done.stdout
    assert "References: 4 computed, 0 from the store" in done.stdout


@pytest.mark.slow
def test_one_cell_spares_cores_for_its_references_only_while_some_are_missing(models, tmp_path):
    env = {**FOUR_CORES, "CONFORMANCE_CACHE": str(tmp_path / "cache")}
    target, references = tmp_path / "target", tmp_path / "references"
    keys = f"{meeting(target, 1)}\n{meeting(references, 1, 'reference.env')}"
    text = matrix(models[:1], '["decode", "generate", "batch", "beam"]', keys)

    cold = run_matrix(tmp_path, text, env=env)
    assert cold.not_passed() == []
    assert threads_of(target) == [3]
    assert 1 in threads_of(references)
    warm = run_matrix(tmp_path, text, env=env)
    assert threads_of(target) == [3, 4]
    assert results(cold) == results(warm)
    count = int(cold.output.partition("References: ")[2].split()[0])
    assert f"References: 0 computed, {count} from the store" in warm.output  # none twice


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "references"])
def test_ctrl_c_leaves_no_process_and_the_run_resumes(models, tmp_path, command):
    met = tmp_path / "met"
    keys = meeting(met, 3, "env" if command == "run" else "reference.env")  # no third one comes
    (tmp_path / "m.toml").write_text(matrix(models, '["load", "decode"]', keys))
    env = {**FOUR_CORES, "CONFORMANCE_CACHE": str(tmp_path / "cache")}
    words = [*COMMAND, command, "m.toml", *["--out", "out"] * (command == "run")]
    with subprocess.Popen(
        words,
        cwd=tmp_path,
        env={**os.environ, **env},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while len(os.listdir(met)) < 2 and process.poll() is None:
            time.sleep(0.1)
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 2
    assert gone(family)
    if command == "run":
        (met / "third").touch()
        done = execute([*words, "--resume"], tmp_path, env)
        assert done.returncode == 0, done.stdout
        assert len((tmp_path / "out" / "cases.jsonl").read_text().splitlines()) == 4
