"""Find the defaults of a server that the suite turns off, and that its users' replies have."""

from __future__ import annotations

import json
from pathlib import Path

from ....protocol.exchanges import ApiRequest
from ....protocol.records import Settings
from ....protocol.templates import DefaultSetting
from ...engines.http import Client
from .. import exchanges
from ..api import Api
from ..identity import llama_property


def changing_defaults(
    client: Client, api: Api, folder: str, request: ApiRequest
) -> list[DefaultSetting]:
    """Leave out all neutral settings, and if the reply then changes, each one in turn.

    An error in place of the reply is a change too.
    """

    def reply(*left_out: str) -> str | None:
        settings = {name: value for name, value in api.settings.items() if name not in left_out}
        (answer,) = exchanges.send(client, api.model, settings, [request], False)
        return None if answer.error else answer.thoughts + answer.content

    names = [name for name in api.settings if name != "temperature"]
    neutral = reply()
    # A reply that changes by itself, as at a near-tie, shows nothing.
    if neutral is None or reply(*names) == neutral or reply() != neutral:
        return []
    sources = {
        "the server": _reported(client),
        "the checkpoint's generation_config.json": _checkpoints(folder),
    }
    return [_with_value(name, sources) for name in names if reply(name) != neutral]


def _with_value(name: str, sources: dict[str, Settings]) -> DefaultSetting:
    for source, settings in sources.items():
        if isinstance(value := settings.get(name), (int, float)):
            return DefaultSetting(name, value, source)
    return DefaultSetting(name)


def _reported(client: Client) -> Settings:
    """Only llama-server reports its defaults."""
    params = llama_property(client, "default_generation_settings", "params")
    return params if isinstance(params, dict) else {}


def _checkpoints(folder: str) -> Settings:
    """vLLM and SGLang take theirs from here."""
    file = Path(folder, "generation_config.json")
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}
