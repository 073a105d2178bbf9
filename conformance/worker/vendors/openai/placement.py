"""Read from a server's log where it runs the model, and in which dtype."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...protocol.dtypes import FLOAT_DTYPES

ANY_GPU = "gpu"  # a backend that runs on the cards of several makers
# By the start of the name of a ggml buffer. Any other is a GPU's.
_GGML_KINDS = {
    "CPU": "cpu",
    "AMX": "cpu",
    "BLAS": "cpu",
    "CUDA": "cuda",
    "ROCm": "cuda",
    "SYCL": "xpu",
    "Metal": "mps",
    "MTL": "mps",
    "CANN": "npu",
    "MUSA": "musa",
}
_FLOATS = {
    "all F32": "fp32",
    "F16": "fp16",
    "BF16": "bf16",
    **{f"torch.{name}": dtype for dtype, name in FLOAT_DTYPES.items()},
}
_BUFFER = re.compile(r"(\S+) (?:model )?buffer size = +(?!0\.00 )[\d.]+ MiB")
_LISTED_DEVICE = re.compile(r"^.* - (\w+) *: .*\(\d+ MiB, \d+ MiB free\)", re.M)
_VLLM = re.compile(
    r"LLM engine .* dtype=(?P<dtype>[\w.]+), .* quantization=(?P<quantization>[\w-]+), "
    r".* device_config=(?P<device>\w+)"
)


@dataclass(frozen=True)
class Shown:
    """What a log shows. None stands for what it does not."""

    kind: str | None = None  # of device
    stored: str | None = None  # a float dtype, or the server's name for a quantised format
    layers: tuple[int, int] | None = None  # how many are on the card, and how many there are
    compute: str | None = None  # the float dtype, if it is not one that a file decides

    @property
    def is_whole(self) -> bool:
        return bool(self.kind and self.stored)


def shown_in(log: str) -> Shown:
    if vllm := _VLLM.search(log):
        kind, compute = (
            {"tpu": "xla"}.get(vllm["device"], vllm["device"]),
            _FLOATS.get(vllm["dtype"]),
        )
        stored = compute if vllm["quantization"] == "None" else vllm["quantization"]
        return Shown(kind, stored, compute=compute)
    # llama-server first tries loads that allocate nothing. A draft model comes after the model.
    for load in log.split("loaded meta data with")[1:]:
        lines = "\n".join(line for line in load.splitlines() if "load_tensors: " in line)
        if buffers := _BUFFER.findall(lines):
            found = re.search(r"file type += (.*?)(?: \(guessed\))?\s*$", load, re.M)
            layers = re.search(r"offloaded (\d+)/(\d+) layers", lines)
            return Shown(
                _kind_of(buffers),
                _FLOATS.get(found[1], found[1]) if found else None,
                (int(layers[1]), int(layers[2])) if layers else None,
            )
    listed = _LISTED_DEVICE.findall(log)  # a terse log has only the devices that it could use
    return Shown("cpu" if listed and _kind_of(listed) == "cpu" else None)


def _kind_of(buffers: list[str]) -> str:
    """The embeddings stay on the host, also when all layers are on a card."""
    kinds = (
        next((kind for start, kind in _GGML_KINDS.items() if name.startswith(start)), ANY_GPU)
        for name in buffers
        if not name.endswith("_Host")
    )
    return next((kind for kind in kinds if kind != "cpu"), "cpu")


def differences(shown: Shown, kind: str, dtype: str) -> list[str]:
    """A sentence for each way in which the server is not as the cell declares."""
    found = []
    if shown.kind not in (None, kind) and (kind == "cpu" or shown.kind != ANY_GPU):
        where = "a GPU" if shown.kind == ANY_GPU else shown.kind
        found.append(f"The server's log shows that the model runs on {where}, not on {kind}.")
    elif kind != "cpu" and shown.layers and shown.layers[0] < shown.layers[1]:
        there, total = shown.layers
        found.append(
            f"The server's log shows that only {there} of {total} layers are on {kind}. "
            "The others run on the CPU."
        )
    is_float = dtype in FLOAT_DTYPES or shown.stored in FLOAT_DTYPES
    if is_float and dtype != "native" and shown.stored not in (None, dtype):
        found.append(f"The server's log shows that the model is in {shown.stored}, not in {dtype}.")
    return found
