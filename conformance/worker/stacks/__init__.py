"""Stacks: the software that puts a model on a device, a file each."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .base import Stack

STOCK_CPU = {"name": "torch", "device": "cpu", "options": {}}

# The distribution without which a target is absent. Listed here, so that asking imports nothing.
PACKAGES = {
    "optimum-habana": "optimum-habana",
    "ipex": "intel-extension-for-pytorch",
    "ipex-llm": "ipex-llm",
    "npu-library": "intel-npu-acceleration-library",
    "openvino": "optimum-intel",
    "torchao": "torchao",
    "chatglm-cpp": "chatglm-cpp",
}


def lacks_its_package(name: str) -> bool:
    return name in PACKAGES and not any(importlib.metadata.distributions(name=PACKAGES[name]))


def create(name: str, device: str, options: dict[str, Any], own: Any = None) -> Stack:
    if own:
        from .own import Stack as OwnStack

        return OwnStack(device, options, own)
    module = "stock" if name == "torch" else name.replace("-", "_")
    if name == "torch" and "WORLD_SIZE" in os.environ:  # set by the guard, for `cards`
        module = "tensor_parallel"
    stack: Stack = importlib.import_module("." + module, __name__).Stack(device, options)
    return stack
