"""torch_xla, with PJRT on the CPU."""

import pytest

from tests.support.checkpoints import small_checkpoint
from tests.support.devices import assert_forcing_compiles_nothing_for_a_token, run_backends
from tests.support.running import COMMAND, MINI, execute, planted_target
from tests.support.stack_questions import target

ON_THE_CPU = 'env = { PJRT_DEVICE = "CPU" }'
FALLS_BACK = """
import torch
silu = torch.nn.functional.silu
torch.nn.functional.silu = lambda x, *a, **k: silu(x, *a, **k) + 0 * torch.lgamma(x.abs() + 1).to(x)
"""


def test_a_host_with_no_accelerator_is_not_taken_for_one(tmp_path, monkeypatch):
    monkeypatch.delenv("PJRT_DEVICE", raising=False)
    targets = [
        target(*each, ["fp32"], "xla", keys)
        for *each, keys in (("tpu", "xla", ""), ("host", "xla", ON_THE_CPU))
    ]
    (tmp_path / "lab.toml").write_text(MINI + "".join(targets))
    said = execute([*COMMAND, "doctor", "lab.toml"], tmp_path).stdout
    assert "tpu (xla on xla): absent: torch_xla finds no accelerator" in said, said
    assert "host (xla on xla): present\n  device   XLA on cpu" in said, said


def test_a_counted_fallback_is_red(run, tmp_path):
    (tmp_path / "falls_back.py").write_text(FALLS_BACK)
    keys = 'imports = "falls_back"\nenv = { PJRT_DEVICE = "CPU", PYTHONPATH = "." }'
    case = run('checks = ["placement"]\n' + MINI + target("x", "xla", ["fp32"], "xla", keys)).case()
    assert (case["cause"], case["message"]) == (
        "fallback",
        "Operators ran on the CPU: aten::isin, aten::lgamma.",
    )


def test_our_probes_compile_nothing_for_a_token(tmp_path):
    files = small_checkpoint(tmp_path / "mini", num_hidden_layers=1)
    assert_forcing_compiles_nothing_for_a_token(files, "xla", "xla", {"PJRT_DEVICE": "CPU"})


def test_wrong_numbers_are_red(run):
    keys = 'stack = "xla"\noptions = { static_cache = true }\naccepted_fallbacks = "isin"'
    faulty = planted_target("decode_kernel_skewed", "xla", env=', PJRT_DEVICE = "CPU"', keys=keys)
    assert run('checks = ["decode"]\n' + MINI + faulty).case(verdict="fail", cause="mismatch")


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_every_check_passes_but_for_a_bug_of_the_pinned_transformers(tmp_path, dtype):
    done = run_backends(tmp_path, f"xla-cpu-{dtype}")
    assert (len(done.cases), [each[2] for each in done.not_passed()]) == (17, ["cache"])
    cache = done.case(check="cache")
    assert (cache["blame"], "prefilled in chunks" in cache["message"]) == ("transformers", True)
    assert done.case(check="decode")["compilations"]["count"] > 0
