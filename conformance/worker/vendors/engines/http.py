"""Requests to an OpenAI-compatible server, with a name for each way in which they fail."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import time
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from typing import Any

from ...protocol import channel
from ...protocol.frames import Refusal
from ...protocol.records import Settings
from ...protocol.verdicts import Blame, Cause

_TRIES = 4
_LONGEST_WAIT = 30.0
_LARGEST_REPLY = 64 << 20


class ServerError(Exception):
    """The server answered 5xx, or hung up."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class RequestRejected(Exception):
    """The server answered 4xx."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class UnusableReply(Refusal):
    """The server answered 200, with something that is not what the route should give."""

    def __init__(self, what: str) -> None:
        said = f"The server's reply {what}"
        super().__init__(f"{said}, so it cannot be judged.", Cause.BAD_REPLY, Blame.STACK)
        self.what = f"{said}."


def unusable(what: str) -> Refusal:
    return UnusableReply(what)


class Client:
    """A JSON-over-HTTP client that retries while the server is busy."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = url.rstrip("/")
        self._api_key = api_key

    def above(self, ending: str) -> Client:
        return Client(self._url.removesuffix(ending), self._api_key)

    def ask(self, route: str, body: Settings | None = None) -> Settings:
        with self._naming_failures(route), self._open(route, body) as response:
            return _object(response.read(_LARGEST_REPLY), route)

    def text(self, route: str) -> str:
        with self._naming_failures(route), self._open(route, None) as response:
            return str(response.read(_LARGEST_REPLY).decode(errors="replace"))

    def events(self, route: str, body: Settings) -> Generator[Settings, None, None]:
        """Yield server-sent events. Closing the generator closes the connection."""
        with self._naming_failures(route), self._open(route, body) as response:
            while (line := response.readline(_LARGEST_REPLY)) and line.strip() != b"data: [DONE]":
                if line.startswith(b"data:"):
                    yield _object(line[len("data:") :], route)

    def _open(self, route: str, body: Settings | None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + route, data)
        request.add_header("Content-Type", "application/json")
        if self._api_key:  # the key must not follow a redirect to another host
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        for attempt in range(1, _TRIES + 1):
            channel.progress("")
            try:
                return urllib.request.urlopen(request, timeout=_patience())
            except urllib.error.HTTPError as error:
                if error.code not in (429, 503) or attempt == _TRIES:
                    raise _named(error, route) from None
                asked = error.headers.get("Retry-After", "")
                wait = float(asked) if asked.isdigit() else 2.0 ** (attempt - 2)
                time.sleep(min(wait, _LONGEST_WAIT, channel.timeout / 2))
        raise AssertionError("unreachable")

    @contextlib.contextmanager
    def _naming_failures(self, route: str) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, socket.timeout):
                raise TimeoutError(f"the server gave no answer in {_patience():.3g} s") from None
            if isinstance(error, urllib.error.URLError):
                problem = f"No server answers at `url` ({reason}). Start it, or correct `url`."
                raise Refusal(problem, Cause.UNREACHABLE) from None
            raise ServerError(f"the server hung up on {route} ({reason})") from None


def _patience() -> float:
    return 0.9 * channel.timeout  # time out before the supervisor, to blame the server


def _object(text: bytes, route: str) -> Settings:
    try:
        reply = json.loads(text)
    except ValueError:
        raise unusable(f"to {route} is not JSON") from None
    if not isinstance(reply, dict):
        raise unusable(f"to {route} is not a JSON object")
    return reply


def _named(error: urllib.error.HTTPError, route: str) -> Exception:
    said = f"HTTP {error.code} from {route}: {error.read(1000).decode(errors='replace').strip()}"
    if error.code == 429:
        return Refusal(f"The server refused {_TRIES} tries ({said}).", Cause.RATE_LIMITED)
    if error.code in (401, 403):
        return Refusal(f"The server rejects the API key ({said}): set `options.api_key`.")
    return ServerError(said, error.code) if error.code >= 500 else RequestRejected(error.code, said)
