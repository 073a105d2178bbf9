"""A control sums half-precision products in fp32, and errs as much as torch's own kernels do."""

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.worker.reference.half_precision import SummingInFp32
from conformance.worker.reference.operator_kinds import Kind, kind_of

HALVES = (torch.float16, torch.bfloat16)
LENGTH = 300  # more than two blocks of queries
WINDOW = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril().triu(-40)


class SlowKernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.used = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if kind_of(func) in (Kind.PRODUCT, Kind.ATTENTION) and args[0].dtype in HALVES:
            self.used.append(func)
        return func(*args, **(kwargs or {}))


def attention(**how):
    shapes = [(2, 4, LENGTH, 32), (2, 2, LENGTH, 32), (2, 2, LENGTH, 32)]
    return shapes, lambda *qkv: functional.scaled_dot_product_attention(
        *qkv, enable_gqa=True, **how
    )


CALLS = {
    "a head of several tiles": ([(3, 64), (70_000, 64)], functional.linear),
    "a bias": ([(2, 9, 64), (48, 64), (48,)], functional.linear),
    "a batch": ([(3, 9, 64), (3, 64, 5)], torch.matmul),
    "a convolution": ([(1, 8, 30), (4, 8, 3), (4,)], functional.conv1d),
    "causal attention": attention(is_causal=True, scale=0.3),
    "a window": attention(attn_mask=WINDOW),
    "padding": attention(attn_mask=(torch.arange(LENGTH) > 7).view(1, 1, 1, -1)),
    "a row that sees no key": attention(attn_mask=WINDOW & (torch.arange(LENGTH) > 7)),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", CALLS)
def test_the_error_is_that_of_torchs_kernel(name, dtype):
    shapes, call = CALLS[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    true = call(*(each.double() for each in inputs))
    with SlowKernels() as slow, SummingInFp32():
        ours = call(*inputs)
    assert (ours.dtype, slow.used) == (dtype, [])
    assert 0.6 < (ours - true).norm() / (call(*inputs) - true).norm() < 1.2
