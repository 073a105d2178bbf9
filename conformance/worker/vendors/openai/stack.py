"""Any OpenAI-compatible server: one that runs at `url`, or one that `command` starts."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ...protocol.checkpoints import ModelFiles
from ...protocol.engines import NO_SERVER
from ...protocol.server_command import PLACEHOLDER, key_of
from ...protocol.servers import ServerFacts
from ...stacks import base
from ..engines.http import Client, RequestRejected, ServerError
from .identity import facts_of
from .placement import Shown, differences, shown_in
from .process import ServerProcess, found_program


class Stack(base.Stack):
    """The `openai` stack. Once it has started a server, its `options` hold that URL and key."""

    packages = ()
    loads_with_transformers = False
    has_its_model_already = True
    _server: ServerProcess | None = None
    _shown = Shown()

    def client(self) -> Client:
        return Client(self.options["url"], self.options["api_key"])

    def server_log(self) -> str | None:
        return self._server.log() if self._server else None

    def metrics(self) -> str:
        with contextlib.suppress(RequestRejected, ServerError):  # llama-server needs --metrics
            return self.client().above("/v1").text("/metrics")
        return ""

    def why_absent(self) -> str | None:
        """Raises if the server does not answer: the user has named it, so that is no skip."""
        if command := self.options.get("command"):
            if not PLACEHOLDER.search(command[0]):
                found_program(command[0])
            return None
        if self.options["url"] == NO_SERVER:
            return "`url` names no server"
        with contextlib.suppress(RequestRejected):  # not every server lists its models
            self.client().ask("/models")
        return None

    def facts(self, may_generate: bool = True) -> ServerFacts:
        return facts_of(self.client(), self.options["model"], may_generate)

    def own_versions(self) -> dict[str, str]:
        """A server that the suite starts tells its version when it has started."""
        return self.facts(may_generate=False).versions if self.options["url"] else {}

    def fallbacks(self, model: Any) -> list[str]:
        return differences(self._shown, self.kind, self.dtype)

    def memory_in_use(self) -> None:
        """The worker leaves the card to the server."""

    def device_name(self) -> str:
        return f"a server on {self.kind}"

    def driver(self) -> str | None:
        return None

    def engine(self, files: ModelFiles) -> Any:
        from .engine import Server

        if command := self.options.get("command"):
            self._server = ServerProcess(command, files)
            self._server.start()
            self._shown = shown_in(self._server.log())
            if self._shown.compute:
                self.wanted = {"compute": self._shown.compute, **self.wanted}
            self.reports_placement = self._shown.is_whole
            key = self.options["api_key"] or key_of(command, os.environ)
            self.options = {**self.options, "url": self._server.url, "api_key": key}
        with self.answering():
            return Server(self, files)

    def answering(self) -> contextlib.AbstractContextManager[Any]:
        return self._server.answering() if self._server else super().answering()

    def release(self) -> None:
        """A server at `url` keeps its model."""
        if self._server:
            self._server.stop()
