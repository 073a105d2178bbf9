"""Each kind of operator passes as the CPU computes it, and is red with a fault planted below it."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.inside.kernels import Kernels, scaled
from conformance.oracle.operators import judge_operators, ranked_operators
from conformance.worker.checks.operators.calls import OperatorWatcher
from conformance.worker.protocol.dtypes import Approximation
from conformance.worker.reference.approximations import Approximating

STACK = SimpleNamespace(input_device=lambda model: "cpu")
LOADED = SimpleNamespace(model=torch.nn.Identity(), stack=STACK)


def randn(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


A, B, WIDE = randn(40, 256), randn(256, 96, seed=1), randn(300, 200, seed=2)
HEADS = randn(1, 2, 24, 32)
PEAKED = [randn(1, 32, 64, 64, dtype=torch.float32, seed=seed) for seed in range(3)]
MASK = torch.zeros(24, 24).masked_fill(torch.ones(24, 24).triu(1).bool(), -torch.inf).bfloat16()
CANCELLING = torch.cat([1000 * A.float(), -1000 * A.float() + 1e-3], 1)


class Spoiling(TorchDispatchMode):
    def __init__(self, name, spoil):
        super().__init__()
        self.name, self.spoil = name, spoil

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.name in str(func):
            with torch.inference_mode():
                self.spoil(
                    result[-1 if "topk" in self.name else 0] if type(result) is tuple else result
                )
        return result


def judged(call, below=None, declared=()):
    with below or Spoiling("nothing", None), OperatorWatcher(LOADED, list(declared)) as watcher:
        call()
    return ranked_operators(watcher.operators)


def high(result):
    result.mul_(1.02)


def last_is(value):
    return lambda result: result[(-1,) * result.ndim].fill_(value)


# The operator's name, a call, a fault, and words of the message.
KINDS = {
    "in place": ("aten.add_", lambda: A.clone().add_(A, alpha=0.3), high, "2% high"),
    "out=": ("aten.mm", lambda: torch.mm(A, B, out=A.new_empty(0)), high, "2% high"),
    "a ragged last tile": ("aten.mm", lambda: WIDE @ WIDE.T, last_is(0), "ideal rounding"),
    "fused attention": (
        "attention",
        lambda: functional.scaled_dot_product_attention(HEADS, HEADS, HEADS, MASK),
        high,
        "2% high",
    ),
    "attention with large scores, in fp32": (
        "attention",
        lambda: functional.scaled_dot_product_attention(*PEAKED, scale=2.0),
        high,
        "2% high",
    ),
    "a copy": ("aten.cat", lambda: torch.cat([A, A]), last_is(7), "1 of 20,480 elements wrong"),
    "a view": ("aten.transpose", lambda: A.clone().transpose(0, 1), last_is(7), "must be exact"),
    "whole numbers": (
        "aten.cumsum",
        lambda: torch.arange(999).cumsum(0),
        last_is(498_500),
        "exact",
    ),
    "indices at a tie": ("aten.topk", lambda: A.round().topk(3), last_is(255), "must be exact"),
    "a mask": ("aten.add", lambda: MASK + MASK.T.exp(), lambda x: x[0, 1].fill_(0), "unmasked"),
    "softmax of a mask": ("softmax", lambda: MASK.softmax(1), last_is(torch.nan), "NaN"),
    "GELU's far tail": ("gelu", lambda: functional.gelu(A.float() / 4 - 4), high, "aten.gelu"),
    "a sum that cancels": ("aten.sum", lambda: CANCELLING.sum(1), lambda x: x.add_(9), "aten.sum"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_passes_and_its_fault_is_named(kind):
    name, call, spoil, words = KINDS[kind]
    healthy = judged(call)
    assert judge_operators(healthy).problem is None
    assert any(name in each.pooled.calls.name and each.by_shape for each in healthy)
    problem = judge_operators(judged(call, Spoiling(name, spoil))).problem
    assert name in problem
    assert words in problem


def test_an_operator_with_no_twin_is_not_passed():
    library = torch.library.Library("vendor", "DEF")
    library.define("rope(Tensor x) -> Tensor")
    library.impl("rope", torch.zeros_like, "CPU")
    operators = judged(lambda: (torch.ops.vendor.rope(A), torch.rand_like(A)))
    assert [(each.pooled.calls.judged, each.pooled.calls.why_not) for each in operators] == [
        (0, "it has no CPU version"),
        (0, "its result is random"),
    ]
    assert judge_operators(operators).judged.count == 0


LONG = randn(8, 4096), randn(4096, 64, seed=1)
APPROXIMATE = {
    Approximation.TF32: lambda: LONG[0].float().exp() @ LONG[1].float().sin(),
    Approximation.REDUCTIONS: lambda: LONG[0] @ LONG[1],
    Approximation.DENORMALS: lambda: A.half() * 2e-5,
}


@pytest.mark.parametrize("mode", Approximation)
def test_an_approximation_is_red_unless_it_is_the_declared_one(mode):
    for declared in Approximation:
        seen = judged(APPROXIMATE[mode], Approximating([mode]), [declared])
        assert (judge_operators(seen).problem is None) == (declared is mode), declared


@pytest.mark.parametrize("mode", Approximation)
def test_no_approximation_excuses_a_gain(mode):
    seen = judged(lambda: A @ B, Kernels({"mm": scaled(1.002)}), [mode])
    assert "% high" in judge_operators(seen).problem


def test_a_subclass_that_dispatches_nothing_itself_is_watched_as_a_plain_tensor():
    """As ipex-llm's packed weights are."""

    class Packed(torch.nn.Parameter):
        pass

    weight = Packed(torch.ones(2), requires_grad=False)
    with OperatorWatcher(LOADED, []):
        assert weight.data.sum() == 2
