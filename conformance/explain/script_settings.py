"""A cell's settings as a script holds them: a hidden value is read from a variable."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from conformance.matrix.cells import CellPlan
from conformance.results.secrets.harmless import Place
from conformance.results.secrets.scrubber import Scrubber
from conformance.worker.protocol.records import Settings
from conformance.worker.protocol.server_command import KEY_VARIABLE, key_of, on_loopback


@dataclass(frozen=True)
class _FromVariable:
    """Stands for a hidden value. A template writes it as the expression that reads it."""

    name: str
    is_text: bool

    def __repr__(self) -> str:
        text = f"os.environ[{self.name!r}]"
        return text if self.is_text else f"json.loads({text})"


class ScriptSettings:
    """The target's `options` and the model's `load`, and the variables that they need."""

    def __init__(self, plan: CellPlan, scrubber: Scrubber) -> None:
        self.variables: dict[str, str] = {}  # holds the hidden values, to try the script with
        options, load = dict(plan.target.options), plan.model.load
        if plan.target.declaration.is_remote:
            command = cast(list[str], options.get("command") or [])
            if key := options.pop("api_key", None) or key_of(command, plan.target.env):
                self.variables[KEY_VARIABLE] = str(key)
            options["command"] = [*on_loopback(command)]
        shown = scrubber.table(options, Place.of_options(plan.target.stack))
        self.options = self._held(options, shown, "OPTION")
        self.load = self._held(load, scrubber.table(load, Place.LOAD), "LOAD")
        bits = plan.quantization.get("bits") if plan.quantization else None
        self.shared_values: Settings = {  # what every stack's template may use
            "stack": plan.target.stack,
            "kind": plan.target.kind,
            "options": self.options,
            "plain_dtype": f"int{bits}" if bits else plan.id.dtype,
            "quantization": plan.quantization or {},
            "reads_settings": bool(self.variables),
        }

    def _held(self, table: Mapping[str, Any], shown: Mapping[str, Any], of: str) -> dict[str, Any]:
        held: dict[str, Any] = {}
        for name, value in table.items():
            variable = f"{of}_{re.sub(r'[^A-Za-z0-9]', '_', name).upper()}"
            if value is None or shown[name] == value:
                held[name] = value
            elif isinstance(shown[name], dict):
                held[name] = self._held(value, shown[name], variable)
            elif isinstance(shown[name], list):
                places = [f"{name}_{at}" for at in range(len(value))]
                words = (dict(zip(places, each, strict=True)) for each in (value, shown[name]))
                held[name] = list(self._held(next(words), next(words), of).values())
            elif value == self.variables.get(KEY_VARIABLE):
                held[name] = _FromVariable(KEY_VARIABLE, is_text=True)
            else:
                while variable in self.variables:
                    variable += "_"
                held[name] = _FromVariable(variable, isinstance(value, str))
                self.variables[variable] = value if isinstance(value, str) else json.dumps(value)
        return held
