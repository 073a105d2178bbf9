"""A PrivateUse1 device in Python. Importing it registers the device that DEVICE_NAME names.

Its tensors are plain ones, with the device's dispatch key and memory of their own. As on a card,
operators wait in a queue until a result is read, and an error shows only then.

DEVICE_FAULTS plants faults, such as `fallback:silu missing:cumsum lost:500`:
- fallback:OP   the kernel copies its inputs to the CPU, and computes there
- missing:OP    there is no kernel
- skewed:OP     its result is 1% too large
- lost:N        the device is gone after N products
DEVICE_CARDS gives its module a name, a count of cards and one of memory. It has none without.
"""

import os
import types
import weakref
from collections import deque
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = os.environ.get("DEVICE_NAME", "chip")
FAULTS = os.environ.get("DEVICE_FAULTS", "").split()
_CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_queue = deque()
_allocations = weakref.WeakSet()
_products_left = next((int(each[5:]) for each in FAULTS if each.startswith("lost:")), float("inf"))


def synchronize(device=None):
    with torch.no_grad():
        while _queue:
            _queue.popleft()()
    if _products_left < 0:
        raise RuntimeError(f"{NAME}: device lost")


def _bind(tensor, host):
    """Make the host tensor's memory the device tensor's."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), tensor.device, memory.nbytes()
    )
    storage.memory = memory
    _allocations.add(storage)
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)
    return tensor


def _on_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    return _bind(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def _inside(value):
    """What a kernel sees of an argument."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().memory, *layout)


def _written_by(operator, args, kwargs):
    names = (each.name for each in operator._schema.arguments)
    given = dict(zip(names, args, strict=False), **kwargs)
    return [given[each.name] for each in operator._schema.arguments if each.is_write]


def _refuse_host_tensors(operator, tensors):
    takes_indices = operator.overloadpacket in (aten.index, aten._index_put_impl_)
    if any(t.is_cpu and t.ndim and (t.is_floating_point() or not takes_indices) for t in tensors):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{NAME}:0 and cpu! ({operator})"
        )


def _overload_for(operator, args):
    """A number that torch had wrapped in a tensor reaches Python as a number again."""
    pairs = zip(operator._schema.arguments, args, strict=False)
    has_number = any(str(each.type) == "Tensor" and not torch.is_tensor(x) for each, x in pairs)
    return operator.overloadpacket if has_number else operator


def _fall_back(operator, args, kwargs, written):
    def download(value):
        return value.cpu() if isinstance(value, torch.Tensor) else value

    result = operator(*tree_map(download, args), **tree_map(download, kwargs))
    return written[0].resize_(result.shape).copy_(result) if written else result.to(NAME)


def _kernel(operator, *args, **kwargs):
    global _products_left
    name = operator.overloadpacket.__name__
    if operator.is_view:
        return operator.redispatch(_CPU_KERNEL, *args, **kwargs)
    if f"missing:{name}" in FAULTS:
        raise NotImplementedError(
            f"Could not run 'aten::{operator.__name__}' with arguments from the '{NAME}' backend."
        )
    _refuse_host_tensors(operator, filter(torch.is_tensor, tree_leaves((args, kwargs))))
    written = _written_by(operator, args, kwargs)
    if f"fallback:{name}" in FAULTS:
        return _fall_back(operator, args, kwargs, written)
    _products_left -= name == "mm"
    args, kwargs = tree_map(_inside, (args, kwargs))

    def run():
        result = _overload_for(operator, args)(*args, **kwargs)
        return result.mul_(1.01) if f"skewed:{name}" in FAULTS else result

    if written and all(tensor.numel() for tensor in written):
        _queue.append(run)
    else:  # the result's shape is not known yet
        synchronize()
        result = run()
        if not written:
            return tree_map(_on_device, result)
        for tensor, host in zip(written, _written_by(operator, args, kwargs), strict=True):
            _bind(tensor, host)
    return written[0] if len(written) == 1 else tuple(written)


def _copy_from(source, destination, non_blocking=False):
    target, values = _inside(destination), source.clone() if source.is_cpu else _inside(source)
    _queue.append(lambda: target.copy_(values))
    if destination.is_cpu:
        synchronize()
    return destination


def _empty(size, dtype=None, memory_format=None, **_):
    return _on_device(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    return _on_device(torch.empty_strided(size, stride, dtype=dtype))


def _resize(tensor, size, memory_format=None):
    synchronize()
    return _bind(tensor, _inside(tensor).resize_(size))


def _histc(tensor, *args):
    """transformers counts on a card to take whole numbers, as the CPU's kernel does not."""
    return _kernel(aten.histc.default, tensor.float(), *args).to(tensor.dtype)


def _in_autocast_dtype(operator, *args, **kwargs):
    def cast(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(torch.get_autocast_dtype(NAME)) if is_float else value

    with torch.autocast(NAME, enabled=False):
        return operator(*tree_map(cast, args), **tree_map(cast, kwargs))


module = types.SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: 0,
    manual_seed_all=lambda seed: None,
    _is_in_bad_fork=lambda: False,
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    synchronize=synchronize,
)
if cards := os.environ.get("DEVICE_CARDS"):
    module.device_count = lambda: int(cards)
    module.get_device_name = lambda index=0: f"Python {NAME}"
    module.memory_allocated = lambda index=0: sum(each.nbytes() for each in _allocations)
_setup_privateuseone_for_python_backend(NAME, module)
_kernels, _others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_kernels.impl("empty.memory_format", _empty, "PrivateUse1")
_kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
_kernels.impl("resize_", _resize, "PrivateUse1")
_kernels.impl("histc", _histc, "PrivateUse1")
_others.fallback(_kernel, "PrivateUse1")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _operator in (aten.linear, aten.matmul, aten.scaled_dot_product_attention):
    _kernels.impl(_operator.default, partial(_in_autocast_dtype, _operator), "AutocastPrivateUse1")

# torch would copy the storage, which these tensors lack; for `lazy` and XLA it clones too.
_deepcopy = torch.Tensor.__deepcopy__
torch.Tensor.__deepcopy__ = lambda tensor, memo: (
    _deepcopy(tensor, memo) if tensor.is_cpu or tensor.is_meta else tensor.clone()
)
