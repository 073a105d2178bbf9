"""Find out where a running server has its API, and in which dtype it serves its model."""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from ...checkpoints.config import config_of
from ...checkpoints.gguf_header import is_gguf, read_header
from ...protocol.artifacts import NamedFile
from ...protocol.checkpoints import ModelFiles
from ...protocol.frames import Refusal
from ...protocol.replies import EngineKind
from ...protocol.servers import ServerSurvey
from ...protocol.verdicts import Cause
from ...reference.gguf.schemes import float_dtype_of, scheme_of
from ..engines.http import Client, RequestRejected, UnusableReply
from .abilities import kind_of
from .identity import listed_models
from .served_file import named_file

_TYPE_IN_A_NAME = re.compile(r"(?i)(?<![a-z\d])(?:i?q([48])_|(bf16|f16|f32)(?![a-z\d]))")
_BITS = {"int4": (4, 7), "int8": (8, 10), "fp16": (16, 18), "bf16": (16, 18), "fp32": (32, 33)}


def survey(
    urls: list[str], api_key: str | None, model: str | None, artifact: str | None
) -> ServerSurvey:
    try:
        url, ids = _api_among(urls, api_key)
    except Refusal as refusal:
        if refusal.cause != Cause.BAD_INPUT:
            raise
        return ServerSurvey(urls[0], [], rejects_key=True)
    found = ServerSurvey(url, ids)
    if artifact:
        dtype, origin = _of_file(Path(artifact)), Path(artifact).name
    else:
        named = named_file(Client(url, api_key), model or "", {"url": url})
        dtype, origin = _of_named(named)
    return replace(found, dtype=dtype, dtype_from=origin)


def _api_among(urls: list[str], api_key: str | None) -> tuple[str, list[str]]:
    for url in urls:
        client = Client(url, api_key)
        with contextlib.suppress(UnusableReply, RequestRejected):
            if models := listed_models(client):
                if kind_of(models) is EngineKind.LLAMA_SERVER:  # it lists them to anybody
                    with contextlib.suppress(UnusableReply, RequestRejected):
                        client.above("/v1").ask("/props")
                return url, [str(each["id"]) for each in models]
    return urls[0], []


def _of_named(named: NamedFile) -> tuple[str | None, str]:
    """A file here by that name counts only if it is surely the server's."""
    if named.path:
        path = Path(named.path)
        with contextlib.suppress(Refusal):
            if named.runs_here or (is_gguf(path) and read_header(path).size == named.size):
                return _of_file(path), path.name
    name = re.split(r"[/\\]", named.name or "")[-1]
    if named.size and named.size.parameters and (found := _TYPE_IN_A_NAME.search(name)):
        dtype = f"int{found[1]}" if found[1] else re.sub("^f", "fp", found[2].lower())
        least, most = _BITS[dtype]
        if least <= 8 * named.size.bytes / named.size.parameters < most:
            return dtype, f"the name and the size of {name}"
    return None, ""


def _of_file(path: Path) -> str | None:
    """A folder of floats does not say, since a server casts them as it loads."""
    if not is_gguf(path):
        return "native" if config_of(ModelFiles(str(path))).get("quantization_config") else None
    header = read_header(path)
    if header.of_unknown_types or not any(len(t.shape) > 1 for t in header.tensors.values()):
        return "native"  # the run says what is wrong with it
    if scheme := scheme_of(header):
        return scheme.format if scheme.format in ("int4", "int8") else "native"
    return float_dtype_of(header)
