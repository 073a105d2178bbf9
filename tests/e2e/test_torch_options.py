"""The torch stack's options take effect, and `placement` sees when one does not."""

import pytest
import torch

from conformance.matrix.stacks import TorchOptions
from conformance.oracle.forced import judge_forced
from conformance.oracle.placement import judge_placement
from conformance.oracle.tolerance import expected_from
from conformance.worker.checks.placement import observe_placement
from conformance.worker.model import generation
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.reference import truth
from conformance.worker.serving import loading
from tests.support.checkpoints import small_checkpoint

COMPILED = {"compile": True, "compile_backend": "eager"}  # inductor takes far longer


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("options") / "mini", num_hidden_layers=1)


def loaded_with(files, dtype, options):
    stack = StackSpec(options=TorchOptions(**options).model_dump())
    return loading.load(files, dtype, stack)


def problem_of(loaded, dtype):
    return judge_placement(observe_placement(loaded), dtype).problem


@pytest.mark.parametrize(
    "options",
    [
        {"autocast": True},
        {"attention": "eager"},
        {"sdpa_backend": "math"},
        {"sdpa_backend": "flash"},
        {"static_cache": True},
        COMPILED,
    ],
)
def test_an_option_keeps_the_numbers_right(files, options):
    reference = loading.load_for_reference(files, "fp32")
    paths = truth.true_continuations(reference, {"a": "Rain falls on"}, 16).paths
    (control,) = truth.control(loading.load_for_reference(files, "bf16"), paths)
    loaded = loaded_with(files, "bf16", options)
    assert problem_of(loaded, "bf16") is None
    path = expected_from(paths[0], "bf16", control)
    assert judge_forced(path, *generation.force(loaded, [path.request()])).problem is None


def test_a_compiler_that_is_switched_off_is_a_fallback(files, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert "captured no graph" in problem_of(loaded_with(files, "fp32", COMPILED), "fp32")


def test_another_kernel_or_cache_is_a_fallback(files):
    loaded = loaded_with(files, "fp32", {"attention": "eager"})
    loaded.model.config._attn_implementation = "sdpa"
    assert "through sdpa, not through eager" in problem_of(loaded, "fp32")
    loaded = loaded_with(files, "fp32", {"sdpa_backend": "cudnn"})
    assert "torch's math kernel, not through its cudnn kernel" in problem_of(loaded, "fp32")
    loaded = loaded_with(files, "fp32", {"static_cache": True})
    loaded.model.generation_config.cache_implementation = None
    assert "not a static one" in problem_of(loaded, "fp32")
