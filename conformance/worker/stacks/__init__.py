"""Stacks: the software that puts a model on a device, a file each."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .base import Stack

STOCK_CPU = {"name": "torch", "device": "cpu", "options": {}}


def create(name: str, device: str, options: dict[str, Any], own: Any = None) -> Stack:
    if own:
        from .own import Stack as OwnStack

        return OwnStack(device, options, own)
    module = "stock" if name == "torch" else name.replace("-", "_")
    if name == "torch" and "WORLD_SIZE" in os.environ:  # set by the guard, for `cards`
        module = "tensor_parallel"
    stack: Stack = importlib.import_module("." + module, __name__).Stack(device, options)
    return stack
