"""Ask a server what it is: its version, the file that it serves, and its settings."""

from __future__ import annotations

import re
from typing import Any

from ...protocol.frames import Refusal
from ...protocol.records import Settings
from ...protocol.replies import EngineKind
from ...protocol.servers import UNNAMED, ServerFacts
from ..engines.http import Client, RequestRejected, ServerError
from .abilities import kind_of

_LONGEST = 200


def listed_models(client: Client) -> list[Settings]:
    try:
        return [each for each in client.ask("/models")["data"] if "id" in dict(each)]
    except (RequestRejected, LookupError, TypeError, ValueError):
        return []


def entry_of(models: list[Settings], model: str | None) -> Settings:
    """A server with one model may take any name for it."""
    return next((each for each in models if len(models) == 1 or model in (None, each["id"])), {})


def context_of(entry: Settings) -> int | None:
    """vLLM and SGLang list it with the model, and llama-server lists that of a slot."""
    told = _inside(entry, "meta", "n_ctx") or entry.get("max_model_len")
    return told if type(told) is int and told > 0 else None


def llama_property(client: Client, *keys: str) -> Any:
    """From llama-server's /props. None if the server does not tell."""
    return _inside(_answer(client.above("/v1"), "/props"), *keys)


def facts_of(client: Client, model: str | None, may_generate: bool) -> ServerFacts:
    """Only named fields are read, since a server's report of itself may hold its key."""
    models = listed_models(client)
    entry = entry_of(models, model)
    root, kind = client.above("/v1"), kind_of(models)
    if kind is EngineKind.LLAMA_SERVER:
        props = llama_property(client)
        return _facts(
            kind.value,
            props.get("build_info"),
            file=props.get("model_path"),
            context=_inside(props, "default_generation_settings", "n_ctx"),
            slots=props.get("total_slots"),
        )
    if kind is not EngineKind.OTHER:
        told = _answer(root, "/version" if kind is EngineKind.VLLM else "/get_server_info")
        return _facts(kind.value, told.get("version"), entry.get("root"), context=context_of(entry))
    if not may_generate:
        return ServerFacts(UNNAMED)
    name = model or entry.get("id")
    request = {"model": name, "prompt": "Hello", "max_tokens": 1, "temperature": 0}
    version = _answer(client, "/completions", request).get("system_fingerprint")
    if version == "fp_ollama":
        return _facts("ollama", _answer(root, "/api/version").get("version"), model=name)
    return _facts(UNNAMED, version, model=name)


def _facts(name: str, version: Any, file: Any = None, **settings: Any) -> ServerFacts:
    if isinstance(file, str):  # its folder may be a new one in each run
        file = re.sub(r"^(?:[A-Za-z]:)?[/\\](?:.*[/\\](?=.))?", "", file)
    told = {key: _text(value) for key, value in {"file": file, **settings}.items()}
    return ServerFacts(name, _text(version), {key: text for key, text in told.items() if text})


def _text(value: Any) -> str:
    return str(value) if isinstance(value, (str, int)) and len(str(value)) <= _LONGEST else ""


def _inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _answer(client: Client, route: str, body: Settings | None = None) -> Settings:
    """Empty if the server does not tell. Whether it works is for the checks to say."""
    try:
        return client.ask(route, body)
    except (Refusal, RequestRejected, ServerError, TimeoutError):
        return {}
