"""A real llama-server, and a tiny Llama that it serves."""

import contextlib
import functools
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.servers.gguf_files import quantise, write_gguf
from benchmarks.servers.mended import mended
from tests.support.checkpoints import small_checkpoint

needs_llama_server = pytest.mark.skipif(
    not os.environ.get("LLAMA_SERVER"), reason="LLAMA_SERVER does not name llama.cpp's server"
)
_PARTS_OF_CHARACTERS = slice(4 + 128, 4 + 256)  # the bytes past ASCII, after four special tokens


@functools.cache
def _session_folder():
    return tempfile.TemporaryDirectory(prefix="tiny-llama-")


@functools.cache
def tiny_checkpoint(splits_characters=False):
    """The folder of a Llama with random weights, 2 layers, 1,024 tokens and a chat template.

    Its widths are multiples of 256, as K-quants need. Unless `splits_characters` is set, it gives
    no chance to a byte that is not a whole character, so that its replies are valid text.
    """
    folder = Path(_session_folder().name, "bytes" if splits_characters else "tiny")
    small_checkpoint(
        folder, num_key_value_heads=2, intermediate_size=512, max_position_embeddings=4096
    )
    for file in (folder / "tokenizer").iterdir():
        file.rename(folder / file.name)
    (folder / "tokenizer").rmdir()
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] *= 2  # about as sure of its choice as a trained model
    if not splits_characters:
        _rule_out(weights, _PARTS_OF_CHARACTERS)
    exact = {name: w.to(torch.bfloat16).half().float() for name, w in weights.items()}
    save_file(exact, folder / "model.safetensors", {"format": "pt"})
    return folder


def _rule_out(weights, tokens):
    """Keeps the first feature positive in every layer, and sets it against these tokens."""
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
    weights["model.embed_tokens.weight"][:, 0] = 0.25
    weights["model.norm.weight"][0] = 8
    weights["lm_head.weight"][tokens] = 0
    weights["lm_head.weight"][tokens, 0] = -8


@functools.cache
def tiny_gguf(kind="F16", splits_characters=False):
    """The tiny checkpoint's file, in F16 or in a type of llama-quantize, such as Q4_K_M."""
    folder = tiny_checkpoint(splits_characters)
    path = folder.with_name(f"{folder.name}-{kind}.gguf")
    if kind == "F16":
        return write_gguf(folder, path)
    return quantise(tiny_gguf("F16", splits_characters), path, kind)


@contextlib.contextmanager
def llama_server(file, *flags):
    """Yields the URL, which ends in /v1. A flag given here overrides those below."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [os.environ["LLAMA_SERVER"], "-m", file, "--host", "127.0.0.1", "--port", port]
    command += ["--threads", "1", "-c", "4096", "--parallel", "4"]
    command += ["--flash-attn", "off"]  # it sums in fp16, which `long` finds: see docs/tested.md
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen([*map(str, (*command, *flags))], stdout=log, stderr=log)
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.05)
            if server.poll() is not None:
                log.seek(0)
                raise RuntimeError(f"llama-server ended:\n{log.read()}")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
            server.wait()


@contextlib.contextmanager
def mended_llama_server(file, *flags):
    """The same, behind the proxy that makes it keep the whole chat contract."""
    with llama_server(file, *flags) as url, mended(url) as through:
        yield through
