"""The files behind deferred tensors: checkpoints, and a scratch file for what is computed."""

from __future__ import annotations

import json
import mmap
import os
import struct
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any, Callable

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..protocol.channel import Countdown
from ..protocol.disk import require_disk
from ..runtime.tensor_table import tensor_table
from .deferred import Piece, deferred, is_large, read, row_blocks, set_pieces, zeros
from .heap import return_free_memory

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "BOOL": "bool",
    "U8": "uint8",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
}
_SCRATCH_FILE_BYTES = 256 << 20  # each holds a descriptor while it is mapped


def _mapped(memory: mmap.mmap, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    if not count:
        return torch.zeros(0, dtype=dtype)
    with warnings.catch_warnings():  # that it is read-only
        warnings.simplefilter("ignore")
        return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset)


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


class Scratch:
    """Nameless files for computed weights. Each goes when its last piece does."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._memory: mmap.mmap

    def piece(self, values: torch.Tensor) -> Piece:
        """In half precision where that loses nothing."""
        return_free_memory()
        flat = values.detach().reshape(-1)
        narrower = (flat.to(d) for d in (torch.bfloat16, torch.float16) if flat.element_size() > 2)
        kept = next((each for each in narrower if each.to(flat.dtype).equal(flat)), flat)
        data = _bytes_of(kept)
        if self._file is None or self._file.tell() + data.nbytes > len(self._memory):
            self._begin(max(data.nbytes, _SCRATCH_FILE_BYTES))
        assert self._file is not None
        offset = self._file.tell()
        self._file.write(data)  # not through the map, where a full disk is a SIGBUS
        self._file.write(bytes(-data.nbytes % 64))
        self._file.flush()
        return Piece(
            0, len(flat), _mapped(self._memory, offset, len(flat), kept.dtype), (flat.dtype,)
        )

    def deferred(self, values: torch.Tensor) -> torch.Tensor:
        tensor = zeros(values.shape, values.dtype)
        for rows in row_blocks(values):
            set_pieces(tensor[rows], [self.piece(values[rows])])
        return tensor

    def _begin(self, size: int) -> None:
        folder = os.environ.get("CONFORMANCE_SCRATCH") or tempfile.gettempdir()
        require_disk(folder, size, "The streamed model's scratch file", "TMPDIR")
        if self._file:
            self._file.close()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._file.truncate(size)
        self._memory = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ)


class SafetensorsFile:
    """What transformers uses of `safe_open`.

    The map is read-only, since a system counts a writable one against its memory.
    """

    def __init__(self, file: str | Path, *_: Any, **__: Any) -> None:
        self._table = tensor_table(Path(file))
        with open(file, "rb") as stream:
            self._memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        self._data = 8 + struct.unpack("<Q", self._memory[:8])[0]

    def __enter__(self) -> SafetensorsFile:
        return self

    def __exit__(self, *_: Any) -> None:
        """The map lives as long as its tensors."""

    def keys(self) -> list[str]:
        return sorted(self._table)

    def metadata(self) -> Any:
        return json.loads(self._memory[8 : self._data]).get("__metadata__")

    def mapped(self, name: str) -> torch.Tensor:
        entry = self._table[name]
        dtype, (start, stop) = getattr(torch, _DTYPES[entry["dtype"]]), entry["data_offsets"]
        flat = _mapped(self._memory, self._data + start, (stop - start) // dtype.itemsize, dtype)
        return flat.view(entry["shape"])

    def get_tensor(self, name: str) -> torch.Tensor:
        stored = self.mapped(name)
        return deferred(stored) if is_large(stored.shape, stored.dtype) else stored.clone()

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self.get_tensor(name), self._table[name]["dtype"])


class _Slice:
    def __init__(self, tensor: torch.Tensor, dtype: str) -> None:
        self._tensor = tensor
        self.get_dtype, self.get_shape = (lambda: dtype), (lambda: list(tensor.shape))

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor[index]


def load_safetensors(file: str | Path, *_: Any, **__: Any) -> dict[str, torch.Tensor]:
    opened = SafetensorsFile(file)
    return {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118


def load_pickled(
    torch_load: Callable[..., Any], scratch: Scratch, file: Any, *args: Any, **kwargs: Any
) -> Any:
    """A file of torch's older format cannot be mapped, so it passes through memory once."""
    if not isinstance(file, (str, os.PathLike)) or str(kwargs.get("map_location")) == "meta":
        return torch_load(file, *args, **kwargs)
    is_mapped = zipfile.is_zipfile(file)
    with _disable_current_modes():
        tensors = torch_load(os.fspath(file), *args, **{**kwargs, "mmap": is_mapped})
        for name, value in tensors.items() if isinstance(tensors, dict) else ():
            if torch.is_tensor(value) and is_large(value.shape, value.dtype):
                stays = is_mapped and value.is_contiguous()
                tensors[name] = deferred(value.detach()) if stays else scratch.deferred(value)
    return tensors


def save_safetensors(tensors: dict[str, torch.Tensor], file: str | Path, **_: Any) -> None:
    """Written a block at a time, which safetensors' own writer cannot do."""
    names = {f"torch.{name}": code for code, name in _DTYPES.items()}
    order = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # aligned
    table: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    size = 0
    for name in order:
        tensor = tensors[name]
        start, size = size, size + tensor.numel() * tensor.element_size()
        code, shape = names[str(tensor.dtype)], list(tensor.shape)
        table[name] = {"dtype": code, "shape": shape, "data_offsets": [start, size]}
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 64 + 56)
    require_disk(Path(file).parent, size, "The checkpoint", "CONFORMANCE_CACHE")
    countdown = Countdown("writing its weights", size)
    with _disable_current_modes(), open(file, "wb") as stream:
        stream.write(struct.pack("<Q", len(header)) + header)
        for tensor in (torch.atleast_1d(tensors[name]) for name in order):
            for rows in row_blocks(tensor):
                return_free_memory()
                countdown.advance(stream.write(_bytes_of(read(tensor[rows]))))
