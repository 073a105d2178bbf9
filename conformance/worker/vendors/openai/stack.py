"""Any OpenAI-compatible server: one that runs at `url`, or one that `command` starts."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from ...protocol.checkpoints import ModelFiles
from ...protocol.engines import NO_SERVER
from ...protocol.frames import Inapplicable
from ...protocol.server_command import key_of
from ...stacks import base
from ..engines.http import Client, RequestRejected
from .process import ServerProcess


class Stack(base.Stack):
    """The `openai` stack. Once it has started a server, its `options` hold that URL and key."""

    packages = ()
    loads_with_transformers = False
    has_its_model_already = True
    _server: ServerProcess | None = None

    def client(self) -> Client:
        return Client(self.options["url"], self.options["api_key"])

    def server_log(self) -> str | None:
        return self._server.log() if self._server else None

    def why_absent(self) -> str | None:
        """Raises if the server does not answer: the user has named it, so that is no skip."""
        if self.options.get("command"):
            return None
        if self.options["url"] == NO_SERVER:
            return "`url` names no server"
        with contextlib.suppress(RequestRejected):  # not every server lists its models
            self.client().ask("/models")
        return None

    def device_name(self) -> str:
        return f"a server on {self.kind}"

    def driver(self) -> str | None:
        return None

    def engine(self, files: ModelFiles) -> Any:
        from .engine import Server

        if command := self.options.get("command"):
            self._server = ServerProcess(command, files)
            self._server.start()
            key = self.options["api_key"] or key_of(command, os.environ)
            self.options = {**self.options, "url": self._server.url, "api_key": key}
        with self.answering():
            return Server(self, files)

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """The server's death is the cause of whatever a request makes of it."""
        if self._server is None:
            yield
            return
        self._server.require_running()
        try:
            yield
        except Exception as error:
            self._server.require_running(not isinstance(error, (Inapplicable, TimeoutError)))
            raise
        self._server.require_running()

    def release(self) -> None:
        """A server at `url` keeps its model."""
        if self._server:
            self._server.stop()
