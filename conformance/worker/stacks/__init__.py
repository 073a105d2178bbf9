"""Stacks: the software that puts a model on a device, a file each."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .stock import Stack

_MODULES = {"torch": "stock"}


def create(name: str, device: str, options: dict[str, Any]) -> Stack:
    module = importlib.import_module("." + _MODULES[name], __name__)
    stack: Stack = module.Stack(device, options)
    return stack
