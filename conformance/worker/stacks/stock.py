"""Stock torch: `model.to(device)`."""

from __future__ import annotations

import importlib
import importlib.util
import platform
from pathlib import Path
from typing import Any

import torch

_DRIVER_FILES = {
    "cuda": "/sys/module/nvidia/version",
    "hpu": "/sys/module/habanalabs/version",
}


class Stack:
    packages: tuple[str, ...] = ("habana-torch-plugin",)  # recorded where installed

    def __init__(self, device: str, options: dict[str, Any]) -> None:
        self.device = device
        self.options = options
        self.kind, _, index = device.partition(":")
        self.index = int(index or 0)
        if self.kind == "hpu" and importlib.util.find_spec("habana_frameworks"):
            importlib.import_module("habana_frameworks.torch.core")  # registers torch.hpu
        self.backend: Any = getattr(torch, self.kind, None)

    def why_absent(self) -> str | None:
        if self.kind == "cpu":
            return None
        if self.kind == "hpu" and not importlib.util.find_spec("habana_frameworks"):
            return "the Gaudi bridge (habana_frameworks) is not installed"
        asked = torch.backends.mps if self.kind == "mps" else self.backend
        if asked is None or not asked.is_available():
            return f"torch {torch.__version__} finds no {self.kind} device"
        count = self.backend.device_count() if hasattr(self.backend, "device_count") else 1
        if self.index >= count:
            return f"there is no {self.device}: torch finds {count} {self.kind} device(s)"
        return None

    def describe(self) -> dict[str, Any]:
        return {"device_name": self._device_name(), "driver": self._driver()}

    def place(self, model: Any) -> Any:
        return model.to(self.device)

    def generate(self, model: Any, input_ids: torch.Tensor, **arguments: Any) -> Any:
        return model.generate(input_ids=input_ids, **arguments)

    def memory_in_use(self) -> int | None:
        """Bytes held on the device, where it keeps a count."""
        for name in ("memory_allocated", "current_allocated_memory"):
            if self.kind != "cpu" and hasattr(self.backend, name):
                arguments = () if self.kind == "mps" else (self.index,)
                return int(getattr(self.backend, name)(*arguments))
        return None

    def release(self) -> None:
        if hasattr(self.backend, "empty_cache"):
            self.backend.empty_cache()

    def _device_name(self) -> str:
        if hasattr(self.backend, "get_device_name"):
            return str(self.backend.get_device_name(self.index))
        for line in _read("/proc/cpuinfo").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
        return platform.processor() or platform.machine()

    def _driver(self) -> str | None:
        if self.kind == "xpu":
            return getattr(self.backend.get_device_properties(self.index), "driver_version", None)
        if self.kind == "mps":
            return "macOS " + platform.mac_ver()[0]
        return _read(_DRIVER_FILES.get(self.kind, "")).strip() or None


def _read(path: str) -> str:
    return Path(path).read_text() if Path(path).is_file() else ""
