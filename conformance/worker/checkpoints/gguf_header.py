"""Read the header of a GGUF file, or of all the parts of a split one.

The `gguf` package's own reader takes seconds over a vocabulary, which every run would wait for.
"""

from __future__ import annotations

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..protocol.artifacts import WeightsSize
from ..protocol.frames import Refusal
from ..protocol.records import Settings
from ..protocol.verdicts import Cause
from .gguf_types import TYPES, GgmlType

_MAGIC = b"GGUF"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_STRING, _ARRAY = 8, 9
_NUMBERS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}  # struct's codes
_USUAL_ALIGNMENT = 32


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies. Its shape is in torch's order."""

    shape: tuple[int, ...]
    type_number: int
    file: Path
    offset: int

    @property
    def type(self) -> GgmlType:
        return TYPES[self.type_number]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.count // self.type.block * self.type.block_bytes


@dataclass(frozen=True)
class Header:
    """A model's metadata, without its lists of strings, and its tensors by name."""

    metadata: Settings
    tensors: dict[str, StoredTensor]

    @property
    def of_unknown_types(self) -> list[str]:
        return [name for name, each in self.tensors.items() if each.type_number not in TYPES]

    @property
    def size(self) -> WeightsSize:
        tensors = self.tensors.values()
        return WeightsSize(sum(t.count for t in tensors), sum(t.bytes for t in tensors))


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return path.suffix.lower() == ".gguf" or stream.read(len(_MAGIC)) == _MAGIC


def parts_of(path: Path) -> list[Path]:
    """As llama.cpp does, it finds the parts of a split file by their names."""
    if not (named := _PART.fullmatch(path.name)):
        return [path]
    numbers = range(1, max(1, int(named[2])) + 1)
    return [path.with_name(f"{named[1]}-{at:05}-of-{named[2]}.gguf") for at in numbers]


def read_header(path: Path) -> Header:
    """Raises Refusal."""
    first, *others = headers = [_read_part(part) for part in parts_of(path)]
    if (count := first.metadata.get("split.count") or 1) != 1 + len(others):
        problem = f"{path} is one of {count} parts: give them back the names that they were given."
        raise Refusal(problem, Cause.MODEL_UNAVAILABLE)
    return Header(first.metadata, {k: v for each in headers for k, v in each.tensors.items()})


def _read_part(file: Path) -> Header:
    try:
        with file.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header, size = _Parser(data).header(file), len(data)
    except FileNotFoundError:
        raise _damaged(file, "is missing") from None
    except (struct.error, ValueError, LookupError, TypeError, ArithmeticError):
        raise _damaged(file, "is cut short in its header, or is not a GGUF file") from None
    ends = (t.offset + (t.bytes if t.type_number in TYPES else 1) for t in header.tensors.values())
    if size < (whole := max(ends, default=0)):
        raise _damaged(file, f"has {size:,} bytes where its header promises {whole:,}")
    return header


def _damaged(file: Path, fault: str) -> Refusal:
    return Refusal(f"{file} {fault}: download or copy it again.", Cause.MODEL_UNAVAILABLE)


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, 0

    def header(self, file: Path) -> Header:
        magic, version, tensors, keys = self._take("4sIQQ")
        if magic != _MAGIC:
            raise ValueError(magic)
        if version not in (2, 3):
            problem = "only little-endian files of GGUF's versions 2 and 3 can be read"
            raise Refusal(problem, Cause.UNREADABLE_WEIGHTS)
        metadata = {self._text(): self._value() for _ in range(keys)}
        table: list[tuple[Any, ...]] = [
            (self._text(), self._take(f"{self._take('I')[0]}Q")[::-1], *self._take("IQ"))
            for _ in range(tensors)
        ]
        start = self._at + -self._at % metadata.get("general.alignment", _USUAL_ALIGNMENT)
        stored = {n: StoredTensor(shape, kind, file, start + at) for n, shape, kind, at in table}
        return Header(metadata, stored)

    def _take(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self._at)
        self._at += struct.calcsize(f"<{codes}")
        return values

    def _text(self) -> str:
        return self._take(f"{self._take('Q')[0]}s")[0].decode(errors="replace")

    def _value(self) -> Any:
        (kind,) = self._take("I")
        if kind != _ARRAY:
            return self._text() if kind == _STRING else self._take(_NUMBERS[kind])[0]
        kind, count = self._take("IQ")
        if kind != _STRING:
            return list(self._take(f"{count}{_NUMBERS[kind]}"))
        for _ in range(count):
            self._at += 8 + struct.unpack_from("<Q", self._data, self._at)[0]
        return None
