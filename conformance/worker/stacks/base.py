"""The class `Stack`, for the shipped stacks and for a lab's own."""

from __future__ import annotations

import contextlib
import platform
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..devices.backends import Backend, backend_for
from ..protocol.checkpoints import ModelFiles
from ..protocol.quantisation import WantedScheme
from ..protocol.records import Settings
from ..runtime.torch_dtypes import DTYPES, name_of
from . import quantised_matrices as matrices

_DRIVER_FILES = {
    "cuda": "/sys/module/nvidia/version",
    "hpu": "/sys/module/habanalabs/version",
}
# What docs/extending.md lets a lab's class define. Each has the same name and signature in `Stack`.
PUBLIC_MEMBERS = ("why_absent", "load", "place", "generate", "fallbacks", "shows_layers")


class Stack:
    """Finds the device, then loads, places and runs a model on it, as stock transformers does.

    A shipped stack overrides members in a subclass. A lab's stack overrides them through `adopt`.
    """

    packages: tuple[str, ...] = ("habana-torch-plugin",)  # a run records their versions too
    shows_weights = True  # the model's weights are torch parameters
    shows_layers = True  # the model's modules call their forward hooks
    reports_missing = True  # loading tells which weights the checkpoint lacks
    reports_placement = False  # `fallbacks` can confirm the device when no tensor is visible
    loads_with_transformers = True  # so it takes adapters, and models of every kind
    has_its_model_already = False  # a server holds the model, in another process
    has_the_process_alone = True  # so it may reset the process's counters
    shares_torchs_cards = True  # it numbers cards as torch does: its `xpu:1` is torch's `xpu:1`
    # `load(folder, dtype)` returns the model, in a stack that loads it in its own way.
    load: Callable[[str, str], Any] | None = None
    _import_vendor: Callable[[], object] | None = None

    def __init__(self, device: str, options: Settings) -> None:
        self.device = self.torch_device = device
        self.options = options
        self.kind, _, index = device.partition(":")
        self.index = int(index or 0)
        if self.kind == "hpu":  # a process sees one Gaudi, which its lease has chosen
            self.torch_device, self.index = "hpu", 0
        self._backend = backend_for(self.kind, self.index)
        self.dtype = "fp32"  # set when a model is loaded; a named quantization gives int4 or int8
        self.wanted: WantedScheme = {}  # that quantization's entry in [quantizations]

    def adopt(self, theirs: object) -> None:
        """Use the public members that a lab's object has, in place of this stack's.

        The lab's class is not mixed in, because its other attributes could clash with ours.
        """
        for name in PUBLIC_MEMBERS:
            if hasattr(theirs, name):
                setattr(self, name, getattr(theirs, name))
        self.reports_placement = hasattr(theirs, "fallbacks")
        self._import_vendor = getattr(theirs, "why_absent", None)  # labs import their package there

    @property
    def shows_operators(self) -> bool:
        """Whether the device's work passes through torch's dispatcher, call by call."""
        return self.shows_layers

    def register_device(self) -> None:
        """Import whatever makes the device known to torch."""
        self._backend.register()
        if self._import_vendor and self._backend.module is None:
            self._import_vendor()

    @cached_property
    def backend(self) -> Backend:
        self.register_device()
        return self._backend

    def select_card(self) -> None:
        """Make the leased card the current one, for code such as IPEX's `model.to("xpu")`."""
        names_a_card = self.shares_torchs_cards and ":" in self.torch_device
        if names_a_card and self.index < (self.card_count() or 0):
            self.backend.select_card(self.index)

    def pins(self) -> list[str]:
        """Requirements that its packages' metadata leaves out."""
        return []

    def missing_package(self) -> str | None:
        """A package that is not installed, and that `why_absent` then names."""
        return self._backend.missing_package()  # `backend` would register the device

    def why_absent(self) -> str | None:
        return None if self.kind == "cpu" else self.backend.why_absent()

    def own_versions(self) -> dict[str, str] | None:
        """In place of this Python's packages, for a stack whose model runs in another program."""
        return None

    def card_count(self) -> int | None:
        return self.backend.card_count()

    def device_name(self) -> str | None:
        return cpu_name() if self.kind in ("cpu", "mps") else self.backend.card_name(self.index)

    def driver(self) -> str | None:
        if self.kind == "xpu" and hasattr(module := self.backend.module, "get_device_properties"):
            return getattr(module.get_device_properties(self.index), "driver_version", None)
        if self.kind == "mps":
            return "macOS " + platform.mac_ver()[0]
        return _read(_DRIVER_FILES.get(self.kind, "")).strip() or None

    @property
    def compute(self) -> str:
        """The float dtype to compute in."""
        if self.dtype in DTYPES:
            return self.dtype
        usual = {"cpu": "fp32", "cuda": "bf16", "hpu": "bf16", "xla": "bf16"}.get(self.kind, "fp16")
        return str(self.wanted.get("compute") or ("auto" if self.dtype == "native" else usual))

    @property
    def weights_dtype(self) -> str:
        """The dtype of the weights that are not quantised."""
        return self.compute

    def engine(self, files: ModelFiles) -> Any:
        """The `Engine` that holds the model, in a stack that has no torch model."""
        return None

    def server_log(self) -> str | None:
        """All that the stack's server has written so far. None unless the suite has started it."""
        return None

    def metrics(self) -> str:
        """The engine's counters in Prometheus' text format, if it keeps any."""
        return ""

    def answering(self) -> contextlib.AbstractContextManager[Any]:
        """The context for each request about the model."""
        return contextlib.nullcontext()

    def read(self, files: ModelFiles, **arguments: Any) -> tuple[Any, list[str]]:
        """The model on the host, and the weights that its checkpoint lacks."""
        folder = files.artifact or files.folder
        if self.load is None:
            from ..checkpoints.pretrained import load_model  # late: transformers is slow to import

            self.register_device()  # Gaudi's bridge must be imported before a model exists
            return load_model(replace(files, folder=folder), self.weights_dtype, **arguments)
        with _noting_missing_weights() as noted:
            model = self.load(folder, self.dtype)
        # The stack may itself fill in what transformers cannot read of an artifact.
        self.reports_missing = bool(noted) and not (files.artifact and any(noted))
        return model, [name for names in noted for name in names] if self.reports_missing else []

    def place(self, model: Any, dtype: str) -> Any:
        """The model, moved to the device, and converted or quantised to `dtype`."""
        return self.with_step_marks(model.to(self.torch_device))

    def with_step_marks(self, model: Any) -> Any:
        """On a lazy device, end the graph before and after each forward pass."""
        if (backend := self._backend).needs_step_marks:
            model.register_forward_pre_hook(lambda *_: backend.mark_step())
            model.register_forward_hook(lambda *_: backend.mark_step())
        return model

    def input_device(self, model: Any) -> Any:
        return model.device

    def generate(self, model: Any, input_ids: torch.Tensor, **arguments: Any) -> Any:
        with self.computing():
            return model.generate(input_ids=input_ids, **arguments)

    def computing(self) -> contextlib.AbstractContextManager[Any]:
        """The context for each call of the model, such as autocast."""
        return contextlib.nullcontext()

    def synchronize(self, model: Any) -> None:
        """Wait for the device, so that an error is raised in the step that caused it."""
        if self.kind != "cpu" and getattr(getattr(model, "device", None), "type", "") == self.kind:
            self._backend.mark_step()
            self._backend.synchronize()

    def fallbacks(self, model: Any) -> list[str]:
        """After a generation, a sentence for each way in which the stack silently fell back."""
        return []

    def compilations(self) -> int | None:
        """How many graphs have been compiled so far; None if nothing compiles."""
        if (count := self._backend.compilations()) is not None:
            return count
        dynamo = sys.modules.get("torch._dynamo.utils")
        return (dynamo and dynamo.counters["stats"]["unique_graphs"]) or None

    def quantised(self, model: Any) -> list[matrices.Matrix]:
        return matrices.found_in(model) if self.shows_weights else []

    def computes_in(self, model: Any) -> str:
        return name_of(model.dtype) if self.compute == "auto" else self.compute

    def kv_cache(self, model: Any) -> str | None:
        """The cache's dtype, where it is not the one computed in."""
        return None

    def memory_in_use(self) -> int | None:
        """Bytes held on the device, where it keeps a count."""
        return self.backend.memory_in_use()

    def release(self) -> None:
        self.backend.release()


@contextlib.contextmanager
def _noting_missing_weights() -> Iterator[list[list[str]]]:
    """Collect a list of missing weights for each model that transformers loads in this block."""
    from unittest import mock

    from transformers import PreTrainedModel

    noted: list[list[str]] = []
    stock = PreTrainedModel.from_pretrained.__func__

    def from_pretrained(cls: type, *args: Any, **kwargs: Any) -> Any:
        model, report = stock(cls, *args, **{**kwargs, "output_loading_info": True})
        noted.append(sorted(report["missing_keys"]))
        return (model, report) if kwargs.get("output_loading_info") else model

    with mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(from_pretrained)):
        yield noted


def cpu_name() -> str:
    for line in _read("/proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _read(path: str) -> str:
    return Path(path).read_text() if Path(path).is_file() else ""
