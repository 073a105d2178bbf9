"""Ask torch what the device has. The suite is not asked, so it cannot excuse its own alarms."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.accelerator import plan
from benchmarks.accelerator.records import SURVEY, Survey, lack_key
from benchmarks.faults import EXPERT_FAULTS, FAULTS
from benchmarks.inside.held_out import CASES
from benchmarks.variants import VARIANTS
from conformance import __version__
from conformance.worker import vendors
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.runtime.torch_dtypes import DTYPES
from conformance.worker.stacks import sdpa_backends
from conformance.worker.stacks.base import Stack, cpu_name

_PACKAGES = ("torch", "transformers", "tokenizers", "numpy", "triton", "flash-attn")
_FLASH_MODULES = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}


def survey(spec: StackSpec, compiler: str | None) -> Survey:
    if missing := vendors.missing_package(spec):
        return Survey(absent=f"{missing} is not installed")
    stack = vendors.create(spec)
    if absent := stack.why_absent():
        return Survey(absent=absent)
    stack.select_card()
    return Survey(
        name=stack.device_name(),
        driver=stack.driver(),
        has_tf32=_has_tf32(stack.torch_device),
        free_bytes=_free_bytes(stack),
        counts_memory=stack.memory_in_use() is not None,
        cpu=f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})",
        versions=_versions(),
        lacks=_lacks(stack, compiler),
        variants=list(VARIANTS),
        faults=list(FAULTS),
        expert_faults=list(EXPERT_FAULTS),
        inside_variants=list(CASES.healthy),
        inside_faults={name: fault.check for name, fault in CASES.faults.items()},
    )


def _versions() -> dict[str, str]:
    found = {"llm-conformance": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    if torch.cuda.is_available():
        found["cuda"] = str(torch.version.cuda or torch.version.hip)
        with contextlib.suppress(RuntimeError):  # a cuDNN that does not match; its cells say so
            found["cudnn"] = str(torch.backends.cudnn.version())
    return found


def _free_bytes(stack: Stack) -> int | None:
    with contextlib.suppress(AttributeError, RuntimeError):
        return stack.backend.module.mem_get_info()[0]
    return None


def _has_tf32(device: str) -> bool:
    values = torch.full((512, 512), 1 + 2.0**-12).to(device)  # TF32 loses that bit
    torch.set_float32_matmul_precision("high")
    product = values @ torch.eye(512).to(device)
    torch.set_float32_matmul_precision("highest")
    return float(product.cpu().min()) == 1


def _lacks(stack: Stack, compiler: str | None) -> dict[str, str]:
    compiler = compiler or stack.backend.compiler
    no_inductor = _why_no_inductor(stack.kind)
    lacks = {}
    for dtype in plan.DTYPES:
        always = {
            plan.STOCK: _why_no_dtype(stack.torch_device, dtype),
            plan.COMPILE: no_inductor if compiler == "inductor" else None,
            plan.FLEX: no_inductor,
            **{name: _why_no_flash(name, stack.kind, dtype) for name in _FLASH_MODULES},
        }
        for model, table in plan.MODELS.items():
            reasons, config = dict(always), table.get("config")
            for kernel, options in plan.KERNELS.items():
                if config and (backend := options.get("sdpa_backend")):
                    reasons[kernel] = _why_no_sdpa(stack.torch_device, backend, dtype, config)
            lacks |= {lack_key(name, model, dtype): why for name, why in reasons.items() if why}
    return lacks


def _why_no_dtype(device: str, dtype: str) -> str | None:
    try:
        ones = torch.ones(8, 8, dtype=DTYPES[dtype]).to(device)
        (ones @ ones).cpu()
    except (RuntimeError, TypeError) as error:
        if dtype == "fp32":  # then the device is broken, which no trial may be excused for
            raise
        return f"The device cannot multiply in {dtype}: {error}".partition("\n")[0]
    return None


def _why_no_sdpa(device: str, backend: str, dtype: str, config: dict[str, int]) -> str | None:
    """Tries an unpadded prompt. A kernel that raises is there, and its trials report the error."""
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
    head = config["hidden_size"] // heads
    if backend == "math" or _why_no_dtype(device, dtype):
        return None
    query, key = (
        torch.zeros(1, count, 16, head, dtype=DTYPES[dtype]).to(device) for count in (heads, groups)
    )
    attend = partial(scaled_dot_product_attention, is_causal=True, enable_gqa=heads != groups)
    try:
        with sdpa_backends.preferring(backend):
            if backend in sdpa_backends.kernels_used(partial(attend, query, key, key)):
                return None
    except RuntimeError:
        return None
    shape = f"{heads} heads of {head} in {groups} groups"
    return f"torch has no {backend} kernel on this device for {shape}, in {dtype}."


def _why_no_flash(name: str, kind: str, dtype: str) -> str | None:
    if not importlib.util.find_spec(_FLASH_MODULES[name]):
        return f"{_FLASH_MODULES[name]} is not installed."
    return (
        f"{name} needs a CUDA card and half precision."
        if kind != "cuda" or dtype == "fp32"
        else None
    )


def _why_no_inductor(kind: str) -> str | None:
    if kind not in ("cpu", "cuda", "xpu", "mps"):
        return f"Inductor has no code for {kind}. For `compile`, name a --compile-backend."
    if kind in ("cuda", "xpu") and not importlib.util.find_spec("triton"):
        return "Inductor needs triton, which is not installed."
    names = ("CXX", "g++", "clang++") if kind in ("cpu", "mps") else ("CC", "gcc", "clang")
    if not (os.environ.get(names[0]) or any(map(shutil.which, names[1:]))):
        return f"Inductor needs {names[1]} or {names[2]}, and neither is on the PATH."
    return None


if __name__ == "__main__":
    folder, device, compiler, *imports = sys.argv[1:]
    found = survey(StackSpec(device=device, imports=imports), compiler or None)
    Path(folder, SURVEY).write_text(found.model_dump_json())
