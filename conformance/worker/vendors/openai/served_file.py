"""Ask a server which file it has loaded, and find that file on this host."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from ...protocol.artifacts import NamedFile, WeightsSize
from ...protocol.frames import Refusal
from ...protocol.guard import running_processes
from ...protocol.records import Settings
from ...protocol.server_command import LOOPBACK
from ..engines.http import Client, ServerError
from . import ports
from .identity import entry_of, listed_models, llama_property

_THIS_HOST = (LOOPBACK, "localhost", "::1", "0.0.0.0")
_ENGINES = (b"libtorch", b"ggml", b".gguf")  # a tunnel's or a proxy's process maps none of these


def named_file(client: Client, model: str, options: Settings) -> NamedFile:
    """vLLM names it in /v1/models, and llama-server in /props."""
    entry: Settings = {}
    size = None
    with contextlib.suppress(ServerError, Refusal, TimeoutError):
        entry = entry_of(listed_models(client), model)
    with contextlib.suppress(LookupError, TypeError, ValueError):
        size = WeightsSize(int(entry["meta"]["n_params"]), int(entry["meta"]["size"]))
    name = None if entry.get("parent") else entry.get("root")  # an adapter has a parent
    name = llama_property(client, "model_path") if size else name
    if not (name and isinstance(name, str)):
        return NamedFile(size=size)
    with contextlib.suppress(OSError, ValueError):
        if options.get("command") and os.path.exists(name):
            return NamedFile(name, os.path.abspath(name), size, runs_here=True)
        if path := _of_local_server(name, options["url"]):
            return NamedFile(name, path, size, runs_here=True)
        if os.path.isabs(name) and os.access(name, os.R_OK):
            return NamedFile(name, name, size)
    return NamedFile(name, size=size)


def _of_local_server(name: str, url: str) -> str | None:
    """The path, if a process of this host was given that name and listens at the URL."""
    address = urlsplit(url)
    if sys.platform != "linux" or address.hostname not in _THIS_HOST:
        return None
    for pid in (each.pid for each in running_processes()):
        folder = Path("/proc", str(pid))
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            words = os.fsdecode((folder / "cmdline").read_bytes()).split("\0")
            if not any(word == name or word.endswith(f"={name}") for word in words):
                continue
            is_engine = any(each in (folder / "maps").read_bytes() for each in _ENGINES)
            if is_engine and ports.is_held_by(ports.family_of(pid), address.port or 80):
                path = os.path.normpath(os.path.join(os.readlink(folder / "cwd"), name))
                # In a container, the same path may lead to another file.
                return path if os.path.samefile(path, f"{folder}/root{path}") else None
    return None
