"""What this Python has: packages, and the device that a target names."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import sys
from typing import Any

from . import stacks
from .channel import Refusal, lacking


def _require_packages() -> None:
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    if missing:
        raise Refusal(lacking(sys.executable, missing), cause="missing-library")


def probe(stack: dict[str, Any]) -> dict[str, Any]:
    """Whether the device is there. Run in a throwaway process: asking may acquire a card."""
    _require_packages()
    chosen = stacks.create(**stack)
    versions = {"python": platform.python_version()}
    for package in ("torch", "transformers", "numpy", *chosen.packages):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    absent = chosen.why_absent()
    if absent:
        return {"absent": absent, "versions": versions}
    return {"versions": versions, **chosen.describe()}


def describe_environment() -> dict[str, str]:
    """What a reference or control computed here depends on."""
    _require_packages()
    import torch
    import transformers

    return {
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "instructions": _instruction_set(),
    }


def _instruction_set() -> str:
    import torch

    parts = [platform.machine()]
    if hasattr(torch.backends, "cpu"):
        parts.append(torch.backends.cpu.get_cpu_capability())
    # oneDNN takes over half-precision matmuls where the CPU has instructions for them.
    for dtype in ("bf16", "fp16"):
        supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype}_supported", None)
        if supported is not None and supported():
            parts.append(dtype)
    return " ".join(parts)
