"""Frames of JSON and `.npy` arrays: what crosses a pipe, and what the store keeps."""

from __future__ import annotations

import functools
import io
import json
import math
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

MARK = b"\x00conformance-frame\n"
_LENGTH = struct.Struct("<Q")
_ARRAY = "__array__"
_NPY_PREFIX = 10  # the bytes before a header's one line of text


def encode(message: Any) -> bytes:
    arrays = io.BytesIO()

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"cannot send a {type(value).__name__}")
        offset = arrays.tell()
        np.save(arrays, value, allow_pickle=False)
        return {_ARRAY: offset}

    text = json.dumps(message, default=set_aside).encode()
    return text + b"\n" + arrays.getvalue()


def decode(payload: bytes) -> Any:
    text, _, binary = payload.partition(b"\n")

    def restore(table: dict[str, int]) -> Any:
        return _array_at(binary, table[_ARRAY]) if _ARRAY in table else table

    return json.loads(text, object_hook=restore)


def _array_at(binary: bytes, offset: int) -> np.ndarray:
    """As `np.load`, which would spend most of its time on parsing the same few headers."""
    start = binary.index(b"\n", offset + _NPY_PREFIX) + 1
    shape, is_by_column, dtype = _npy_header(binary[offset:start])
    flat = np.frombuffer(binary, dtype, math.prod(shape), start).copy()
    return flat.reshape(shape, order="F" if is_by_column else "C")


@functools.lru_cache(maxsize=1024)
def _npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    file = io.BytesIO(header)
    np.lib.format.read_magic(file)
    return np.lib.format.read_array_header_1_0(file)


def frame(message: Any) -> bytes:
    payload = encode(message)
    return MARK + _LENGTH.pack(len(payload)) + payload


def send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(frame(message))
    pipe.flush()


class Frames:
    """Finds the messages in a stream that arrives in pieces, past any banner."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, piece: bytes) -> Iterator[Any]:
        pending = self._pending
        pending += piece
        while (at := pending.find(MARK)) >= 0:
            start = at + len(MARK) + _LENGTH.size
            if len(pending) < start:
                return
            end = start + _LENGTH.unpack_from(pending, at + len(MARK))[0]
            if len(pending) < end:
                return
            yield decode(bytes(pending[start:end]))
            del pending[:end]
        del pending[: -len(MARK)]


def receive(pipe: IO[bytes]) -> Any:
    """The next message, past any banner that precedes it. Raises EOFError at the pipe's end."""
    seen = b""
    while not seen.endswith(MARK):
        line = pipe.readline(1 << 16)
        if not line:
            raise EOFError
        seen = seen[-len(MARK) :] + line
    (length,) = _LENGTH.unpack(_read_exactly(pipe, _LENGTH.size))
    return decode(_read_exactly(pipe, length))


def _read_exactly(pipe: IO[bytes], length: int) -> bytes:
    data = pipe.read(length)
    if len(data) < length:
        raise EOFError
    return data
