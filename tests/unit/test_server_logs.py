"""What is read from the log of a server: where it runs, and why it ended."""

import pytest

from conformance.diagnosis.diagnose import diagnose
from conformance.results.case import Stage, Verdict
from conformance.supervisor.errors import ServerDied
from conformance.supervisor.logs import Transcript
from conformance.worker.vendors.openai.placement import differences, shown_in

VLLM = (
    "(EngineCore pid=7) INFO 12-30 07:00:00 [core.py:133] Initializing a V1 LLM engine (v0.32.0) "
    "with config: model='m', trust_remote_code=False, dtype=torch.{}, max_seq_len=1024, "
    "disable_custom_all_reduce=True, quantization={}, quantization_config=None, "
    "kv_cache_dtype=auto, device_config={}, seed=0\n"
)
TERSE = "0.00.003.583 I device_info:\n0.00.003.596 I   - CPU     : EPYC (241 MiB, 241 MiB free)\n"


def llama(kind, *buffers, layers=None, size="85.77"):
    lines = ["llama_model_loader: loaded meta data with 20 key-value pairs"]
    lines += [f"print_info: file type   = {kind}"]
    lines += [f"load_tensors: offloaded {layers} layers to GPU"] * bool(layers)
    lines += [f"load_tensors: {name:>12} model buffer size = {size:>8} MiB" for name in buffers]
    return "".join(f"0.00.163.449 I {line}\r\n" for line in lines)


ON_A_CARD = llama("F16", "CPU_Mapped", "CUDA0", layers="31/31")
TRIAL = llama("F16", "CUDA0", layers="31/31", size="0.00")


@pytest.mark.parametrize(
    ("log", "kind", "dtype", "words"),
    [
        (ON_A_CARD, "cuda", "fp16", None),
        (ON_A_CARD + llama("Q4_0", "CPU"), "cuda", "fp16", None),  # with a draft model
        (llama("Q4_K - Medium", "CUDA_Host", "Vulkan0", layers="3/3"), "xpu", "int4", None),
        (llama("all F32 (guessed)", "CPU", "CPU_REPACK"), "cpu", "fp32", None),
        (ON_A_CARD, "cpu", "fp16", "runs on cuda, not on cpu"),
        (ON_A_CARD, "xpu", "fp16", "runs on cuda, not on xpu"),
        (llama("F16", "Vulkan0"), "cpu", "fp16", "runs on a GPU, not on cpu"),
        (llama("F16", "CUDA_Host", layers="0/31"), "cuda", "fp16", "runs on cpu, not on cuda"),
        (TRIAL + llama("F16", "CPU", "CUDA0", layers="9/31"), "cuda", "fp16", "only 9 of 31"),
        (ON_A_CARD, "cuda", "bf16", "is in fp16, not in bf16"),
        (ON_A_CARD, "cuda", "int4", "is in fp16, not in int4"),
        (llama("Q4_0", "CPU"), "cpu", "fp16", "is in Q4_0, not in fp16"),
        (VLLM.format("bfloat16", None, "hpu"), "hpu", "bf16", None),
        (VLLM.format("float16", "awq", "cuda"), "cuda", "native", None),
        (VLLM.format("bfloat16", None, "cpu"), "cuda", "bf16", "runs on cpu, not on cuda"),
        (VLLM.format("float16", None, "cpu"), "cpu", "fp32", "is in fp16, not in fp32"),
        (VLLM.format("bfloat16", "fp8", "cuda"), "cuda", "bf16", "is in fp8, not in bf16"),
    ],
)
def test_the_device_and_the_dtype_are_held_against_the_cells(log, kind, dtype, words):
    assert shown_in(log).is_whole
    found = differences(shown_in(log), kind, dtype)
    assert [words in sentence for sentence in found] == [True] if words else found == []


def test_a_log_that_shows_little_confirms_nothing():
    with_a_card = TERSE + "0.00.003.597 I   - CUDA0   : H100 (81000 MiB, 80000 MiB free)\n"
    assert not any(shown_in(log).is_whole for log in ("", TERSE, with_a_card))
    assert differences(shown_in(with_a_card), "cpu", "fp16") == []
    assert "runs on cpu, not on cuda" in differences(shown_in(TERSE), "cuda", "fp16")[0]


VLLM_FAILS = """\
(EngineCore pid=7) INFO 12-30 07:00:00 [core.py:1] Failed to import a kernel; using another
(EngineCore pid=7) ERROR 12-30 07:00:01 [core.py:9] Traceback (most recent call last):
(EngineCore pid=7) ERROR 12-30 07:00:01 [core.py:9]   File "/site-packages/vllm/a.py", line 3, in f
(EngineCore pid=7) ERROR 12-30 07:00:01 [core.py:9]     raise error
(EngineCore pid=7) ERROR 12-30 07:00:01 [core.py:9] ModuleNotFoundError: No module named 'triton'
\x1b[0;36m(APIServer pid=5)\x1b[0;0m RuntimeError: Engine core initialization failed.
"""
LLAMA_FAILS = """\
0.00.003.459 I init: chat template, thinking = 0
0.00.004.000 E gguf_init_from_file: failed to open GGUF file 'x.gguf'
0.00.005.000 E srv          main: exiting due to model loading error
"""


@pytest.mark.parametrize(
    ("log", "cause", "said"),
    [
        (VLLM_FAILS, "missing-library", "ModuleNotFoundError: No module named 'triton'"),
        (LLAMA_FAILS, "crash", "gguf_init_from_file: failed to open GGUF file 'x.gguf'"),
        ("1.0 E cudaMalloc failed: out of memory\n", "out-of-memory", "failed: out of memory"),
    ],
)
def test_a_failed_start_is_diagnosed_from_its_errors(log, cause, said):
    death = ServerDied("The server exited with code 1", log + "cleaning up\n" * 100)
    outcome = diagnose(death, Stage.LOAD, Verdict.FAIL, "cuda")
    assert (outcome.cause, outcome.message.endswith(said)) == (cause, True)
    assert said in "".join(outcome.log.splitlines()[-6:])


def test_the_message_of_a_later_death_quotes_nothing():
    death = ServerDied("The server was killed", "1.0 E cannot parse: my private prompt\n")
    assert "private" not in diagnose(death, Stage.GENERATE, Verdict.FAIL).message


def test_a_transcript_is_cut_only_between_lines():
    transcript = Transcript()
    transcript.add(b"first\nthe key is ses")
    assert transcript.read() == "first\n"
    for _ in range(100):
        transcript.add(b"ame\n" + b"the key is sesame\n" * 1000 + b"the key is ses")
    lines = transcript.read().splitlines()
    assert set(lines) == {"the key is sesame", "[lines left out]"}
    assert len(lines) < 30_000
