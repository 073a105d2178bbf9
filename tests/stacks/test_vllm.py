"""vLLM's CPU build, in the worker's process and as a server."""

import contextlib
import os
import subprocess
import sys
import urllib.request

import psutil
import pytest

from tests.support.checkpoints import model_table, small_checkpoint
from tests.support.servers import free_port
from tests.support.stack_questions import assert_green, target

CHECKS = ("decode", "generate", "chat", "long", "repeat", "shapes", "concurrent")
CHECKS += ("rollout", "sample")
ENGINE = "enforce_eager = true, max_model_len = 1024, kv_cache_memory_bytes = 200_000_000"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("vllm") / "mini", num_key_value_heads=2)


def in_process(dtype, more=""):
    return target("llm", "vllm", [dtype], keys=f"options.engine = {{ {ENGINE}{more} }}")


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_healthy_cell_is_green(run, files, dtype):
    finished = run("lengths = [512]\n" + model_table(files) + in_process(dtype))
    assert_green(finished, "placement", *CHECKS)


def test_a_wrong_setting_of_the_model_is_red(run, files):
    faulty = in_process("bf16", ", hf_overrides.rms_norm_eps = 0.01")
    case = run('checks = ["decode"]\n' + model_table(files) + faulty).case()
    assert (case["verdict"], case["cause"]) == ("fail", "mismatch"), case


def test_a_model_is_split_between_two_of_its_own_workers(run, files):
    cores = sorted(os.sched_getaffinity(0))
    split = in_process("bf16", ", tensor_parallel_size = 2")
    split += f'\nenv.VLLM_CPU_OMP_THREADS_BIND = "{cores[0]}|{cores[-1]}"\n'
    assert_green(run('checks = ["decode"]\n' + model_table(files) + split), "decode")


@contextlib.contextmanager
def vllm_server(files, log, *flags):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", files.folder]
    command += ["--tokenizer", files.tokenizer, "--dtype", "bfloat16", "--enforce-eager"]
    command += ["--max-model-len", "1024", "--kv-cache-memory-bytes", "200000000"]
    command += ["--host", "127.0.0.1", "--port", str(port), *flags]
    with log.open("w") as file:
        env = {**os.environ, "VLLM_NO_USAGE_STATS": "1"}
        server = psutil.Popen(command, stdout=file, stderr=file, env=env)
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                server.wait(1)
        assert server.poll() is None, log.read_text()[-3000:]
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()


def test_its_server_is_green(run, files, tmp_path):
    with vllm_server(files, tmp_path / "server.log") as url:
        served = target("served", "openai", ["bf16"], keys=f'options.url = "{url}"')
        finished = run("lengths = [512]\n" + model_table(files) + served)
    assert_green(finished, *CHECKS)
    assert finished.case(check="concurrent")["gaps"] == []
