"""A worker's process and its host: memory, files in transit, scripts and forks."""

from typing import Optional

from .checkpoints import ModelFiles, ModelSize
from .frames import Request
from .records import Integers, Record

CHUNK_BYTES = 4 << 20  # a file crosses the pipe in pieces of this size, as it may be gigabytes
# Files in the worker's working folder.
SPOOL_FILE = "spool.bin"  # the tensors that `layers` or `operators` recorded
MATRIX_FILE = "matrix.bin"  # one dequantised matrix


class Memory(Record):
    """The size of a checkpoint, and the bytes that the worker's host has."""

    size: ModelSize
    total: int
    free: int


class HostReport(Record):
    """What a host has free, and how fast it computes."""

    memory: int
    hub_disk: int
    operations_per_second: float  # of a product of fp32 matrices
    bytes_per_second: float  # of a matrix times a vector


class ScriptResult(Record):
    """How a script ended."""

    status: Optional[int]  # None if it hangs
    output: str = ""
    errors: str = ""


class ResidentBytes(Request[int]):
    """Measure the worker's host memory."""


class UseThreads(Request[None]):
    """Have torch compute with this many threads from now on."""

    count: int


class MemoryFor(Request[Memory]):
    """Count a checkpoint's parameters, and the memory that this process could be given."""

    files: ModelFiles


class RunScript(Request[ScriptResult]):
    """Run a script with the worker's Python and variables."""

    source: str
    variables: dict[str, str]


class BeginFolder(Request[str]):
    """Delete the folder that was received last, and give the path for a new one."""

    name: str
    size: int


class ListFolder(Request[dict[str, int]]):
    """Give the size of each file in a folder, by its relative path."""

    folder: str


class ReadFile(Request[Integers]):
    """Send one piece of a file. A piece shorter than CHUNK_BYTES is the last, and deletes it."""

    path: str
    offset: int


class WriteFile(Request[None]):
    """Write one piece of a file. Offset 0 starts the file anew."""

    path: str
    offset: int
    chunk: Integers


class WarmUp(Request[bool]):
    """Import torch and transformers, and say whether workers can be forked from this process."""


class Fork(Request[None]):
    """Fork this process. The copy gets these variables, and answers requests until `EndFork`."""

    variables: dict[str, str]


class EndFork(Request[None]):
    """End the forked copy. Its parent replies when the copy has exited and so freed its card."""


class MeasureHost(Request[HostReport]):
    """Measure the host's free memory, free disk and speed, in a fraction of a second."""
