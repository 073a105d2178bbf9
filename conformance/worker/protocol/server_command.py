"""Read the command with which the suite starts a server."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .checkpoints import ModelFiles

LOOPBACK = "127.0.0.1"
# Not OPENAI_API_KEY, which on many machines holds a key that no server under test should get.
KEY_VARIABLE = "SERVER_API_KEY"
PLACEHOLDER = re.compile(r"\{(port|artifact|source|tokenizer)\}")
_KEY = re.compile(r"""--api[-_]key[= ]+["']?([^\s,"']+)""")  # llama-server takes several: a,b
_KEY_VARIABLES = ("LLAMA_API_KEY", "VLLM_API_KEY")
_VLLM = re.compile(r"(.*[/\\])?vllm(\.exe|\.entrypoints\.[\w.]+)?")


def paths_of(files: ModelFiles) -> dict[str, str]:
    """What each placeholder but {port} stands for."""
    return {"artifact": files.artifact or "", "source": files.folder, "tokenizer": files.tokenizer}


def filled_in(command: list[str], values: Mapping[str, str]) -> list[str]:
    """Other braces, as in a JSON argument, stay as they are."""
    return [PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in command]


def why_unusable(command: list[str], artifact: str | None) -> str | None:
    if artifact or not any("{artifact}" in word for word in command):
        return None
    return (
        "The target's `command` has {artifact}, and this model has no `artifact`. "
        "Add it to the model, or exclude the model from this target."
    )


def on_loopback(command: list[str]) -> list[str]:
    """vLLM listens on every address of its host, unless it is told not to."""
    flags = [word.partition("=")[0] for word in command]
    if "--host" in flags or "--port" not in flags:
        return command
    at = flags.index("--port")
    host = ["--host", LOOPBACK] if any(map(_VLLM.fullmatch, command[:at])) else []
    return [*command[:at], *host, *command[at:]]


def key_of(command: list[str], variables: Mapping[str, str]) -> str | None:
    """The API key that the server will ask for."""
    if found := _KEY.search(" ".join(command)):
        return found[1]
    return next((variables[n].split(",")[0] for n in _KEY_VARIABLES if variables.get(n)), None)
