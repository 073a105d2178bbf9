"""The reciter, trained once for a session of tests."""

import functools
import tempfile
from pathlib import Path

from benchmarks.servers.gguf_files import write_gguf
from benchmarks.servers.reciter import write_reciter


@functools.cache
def _session_folder():
    return tempfile.TemporaryDirectory(prefix="reciter-")


@functools.cache
def reciter_checkpoint():
    return write_reciter(Path(_session_folder().name, "reciter"))


@functools.cache
def reciter_gguf():
    folder = reciter_checkpoint()
    return write_gguf(folder, folder.with_suffix(".gguf"))
