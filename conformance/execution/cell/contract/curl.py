"""Write the request that shows a failure as a line that can be pasted, and holds no secret."""

import json
import re
import shlex

from conformance.execution.cell.cell import Cell
from conformance.matrix.schema import Target
from conformance.oracle.trace import Breach, Finding, worst
from conformance.results.reproduction import RequestToRepeat
from conformance.results.secrets.scrubber import Scrubber
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.exchanges import ApiRequest
from conformance.worker.protocol.server_command import (
    KEY_VARIABLE,
    LOOPBACK,
    filled_in,
    key_of,
    on_loopback,
    paths_of,
)

_PORT = "8080"
_LONGEST_ARGUMENT = 30_000  # characters; Linux allows a program's argument 128 KiB


def request_to_repeat(
    cell: Cell, findings: list[Finding], scrubber: Scrubber
) -> RequestToRepeat | None:
    if not (breach := worst([Finding(), *findings]).breach):
        return None
    return Shell(cell.plan.target, scrubber).repeating(breach, cell.checkpoint().files)


class Shell:
    """Writes commands for one target, with a variable in place of each secret."""

    def __init__(self, target: Target, scrubber: Scrubber) -> None:
        self._target, self._scrubber = target, scrubber
        options = target.stack_spec.options
        self._url: str | None = options.get("url")
        self._command: list[str] = options.get("command") or []
        self._key = options.get("api_key") or key_of(self._command, target.env)
        self._variables: dict[str, str] = {}

    def repeating(self, breach: Breach, files: ModelFiles) -> RequestToRepeat:
        start = self._start(files) if self._command else None
        first, *further = map(self._request, (breach, *breach.further))
        more = {"start": start, "variables": self._variables, "further": further}
        return first.model_copy(update=more)

    def _request(self, breach: Breach) -> RequestToRepeat:
        others = [f"{self._curl(each)} -o /dev/null &" for each in breach.beside]
        curl = " ".join([*others, self._curl(breach.request)])
        return RequestToRepeat(curl=curl, expected=breach.expected, came=breach.came)

    def _start(self, files: ModelFiles) -> str:
        values = {**paths_of(files), "port": _PORT}
        words = [
            f"{name}={self._word(value, name, 'its value in `env`')}"
            for name, value in self._target.env.items()
            if name.isidentifier()
        ]
        for place, word in enumerate(filled_in(on_loopback(self._command), values), 1):
            flag, equals, value = word.partition("=") if word[:1] == "-" else ("", "", word)
            if not equals:
                flag, value = "", word
            meaning = f"what follows `{words[-1]}` in `command`" if place > 1 else "the program"
            meaning = f"the value of `{flag}` in `command`" if flag else meaning
            words.append(shlex.quote(flag + equals) * len(equals))
            words[-1] += self._word(value, f"WORD_{place}", meaning)
        where = "  # on the host that `launcher` reaches" if self._target.launcher else ""
        return " ".join(words) + where

    def _word(self, text: str, name: str, meaning: str) -> str:
        if text == self._key:
            return f'"{self._api_key()}"'
        return shlex.quote(text) if self._is_public(text) else f'"{self._variable(name, meaning)}"'

    def _curl(self, request: ApiRequest) -> str:
        words = ["curl", "-sSgN", self._address(request), "-H", "'Content-Type: application/json'"]
        if self._key:
            words += ["-H", f'"Authorization: Bearer {self._api_key()}"']
        body = self._body(request)
        if len(body) > _LONGEST_ARGUMENT:  # printf is part of the shell, and has no such limit
            return " ".join(["printf", "%s", body, "|", *words, "-d", "@-"])
        return " ".join([*words, "-d", body])

    def _address(self, request: ApiRequest) -> str:
        url = f"http://{LOOPBACK}:{_PORT}/v1" if self._command else self._url
        ending = "/v1" if request.is_above_v1 else "/"
        if url and self._is_public(url):
            return shlex.quote(url.rstrip("/").removesuffix(ending) + request.route)
        in_process = "the address, up to /v1, of this engine's server with this model"
        self._variable("SERVER_URL", "the target's `url`" if url else in_process)
        return f'"${{SERVER_URL%{ending}}}{request.route}"'

    def _body(self, request: ApiRequest) -> str:
        fields = dict(request.body)
        if self._is_public(str(fields.get("model", ""))):
            return shlex.quote(_legible(fields))
        del fields["model"]
        name = self._variable("SERVER_MODEL", "the server's name for the model")
        return f"""'{{"model": "'"{name}"'", '""" + shlex.quote(_legible(fields)[1:])

    def _api_key(self) -> str:
        return self._variable(KEY_VARIABLE, "the server's API key")

    def _variable(self, name: str, meaning: str) -> str:
        self._variables[name] = self._scrubber.text(meaning)
        return f"${name}"

    def _is_public(self, text: str) -> bool:
        return self._scrubber.text(text) == text


def _legible(fields: object) -> str:
    """JSON that escapes only the characters that a terminal or a page would not show as such."""

    def shown(match: re.Match[str]) -> str:
        return match[0] if match[0].isprintable() else json.dumps(match[0])[1:-1]

    return re.sub("[^ -~]", shown, json.dumps(fields, ensure_ascii=False))
