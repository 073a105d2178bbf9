"""A proxy on loopback that plants faults in a real server, and counts the requests to it.

    class Mute(Fault):
        def reply(self, call, reply):
            if call.path.endswith("/chat/completions"):
                reply["choices"][0]["message"]["content"] = ""
            return reply

    with proxy("http://127.0.0.1:8080/v1", Mute()) as served:
        ...  # served.url ends in /v1 too, and served.calls lists what was sent to it

As a command, it starts the server too. UPSTREAM_PORT stands for that server's port:

    python benchmarks/servers/proxy.py --port 8080 --fault MODULE:Mute -- \
        llama-server -m model.gguf --port UPSTREAM_PORT
"""

import argparse
import contextlib
import copy
import http.client
import json
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import urllib.parse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]
_DONE = b"data: [DONE]"


@dataclass
class Call:
    """One request to the proxy."""

    path: str  # such as /v1/completions
    asked: Json  # as the client sent it; empty for a GET
    body: Json  # as the server will get it
    upstream: str  # the server's host and port
    headers: dict[str, str]  # those that the server will get

    def ask(self, body: Json, path: str | None = None) -> Json:
        """Send the server a request of the fault's own, and return the whole reply."""
        with contextlib.closing(http.client.HTTPConnection(self.upstream)) as server:
            headers = {**self.headers, "Content-Type": "application/json"}
            server.request("POST", path or self.path, json.dumps(body), headers)
            return json.load(server.getresponse())


class Refuse(Exception):
    """Raise it in `Fault.request` or `Fault.reply` to answer with an error."""

    def __init__(self, status: int, message: str = "not supported") -> None:
        super().__init__(message)
        self.status = status


class Fault:
    """The hooks, which change nothing until a subclass overrides them. They run in threads."""

    def request(self, call: Call) -> None:
        """Change `call.body` or `call.path`."""

    def reply(self, call: Call, reply: Json) -> Json:
        """A whole reply that is a JSON object, with status 200."""
        return reply

    def events(self, call: Call, events: Iterator[Json]) -> Iterable[Json]:
        """A stream's events, without the closing [DONE]."""
        return events


class Proxy(ThreadingHTTPServer):
    """`fault` may be replaced between requests."""

    request_queue_size = 128

    def __init__(self, url: str, fault: Fault, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Relay)
        parts = urllib.parse.urlsplit(url)
        self.upstream, self.fault = parts.netloc, fault
        self.url = f"http://127.0.0.1:{self.server_port}{parts.path}"
        self.calls: list[Call] = []


class _Relay(BaseHTTPRequestHandler):
    server: Proxy

    def do_POST(self) -> None:
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        asked = json.loads(sent or "{}")
        passed = {key: self.headers[key] for key in ("Content-Type", "Authorization")}
        headers = {key: value for key, value in passed.items() if value}
        call = Call(self.path, asked, copy.deepcopy(asked), self.server.upstream, headers)
        self.server.calls.append(call)
        # If either side hangs up, so does the proxy.
        with (
            contextlib.suppress(ConnectionError, http.client.IncompleteRead),
            contextlib.closing(http.client.HTTPConnection(call.upstream)) as server,
        ):
            try:
                self.server.fault.request(call)
                body = json.dumps(call.body) if sent else None
                server.request(self.command, call.path, body, headers)
                self._relay(call, server.getresponse())
            except Refuse as refusal:
                self._send_error(refusal.status, str(refusal))
            except ConnectionRefusedError:
                self._send_error(503, "the server is not up")

    do_GET = do_POST

    def _relay(self, call: Call, response: http.client.HTTPResponse) -> None:
        kind = response.getheader("Content-Type", "")
        if response.status == 200 and "event-stream" in kind:
            return self._relay_events(call, response)
        content = response.read()
        if response.status == 200 and "json" in kind and content.lstrip().startswith(b"{"):
            content = json.dumps(self.server.fault.reply(call, json.loads(content))).encode()
        return self._send(response.status, kind, content)

    def _relay_events(self, call: Call, response: http.client.HTTPResponse) -> None:
        ending = []

        def events() -> Iterator[Json]:
            for line in response:
                if line.strip() == _DONE:
                    ending.append(_DONE + b"\n\n")
                elif line.startswith(b"data:"):
                    yield json.loads(line.removeprefix(b"data:"))

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in self.server.fault.events(call, events()):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
        self.wfile.writelines(ending)

    def _send_error(self, status: int, message: str) -> None:
        error = {"error": {"code": status, "message": message}}
        self._send(status, "application/json", json.dumps(error).encode())

    def _send(self, status: int, kind: str, content: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        """Only the server's own log is of interest."""


@contextlib.contextmanager
def proxy(url: str, fault: Fault | None = None, port: int = 0) -> Iterator[Proxy]:
    with Proxy(url, fault or Fault(), port) as served:
        threading.Thread(target=served.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield served
        finally:
            served.shutdown()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--fault", type=pkgutil.resolve_name, default=Fault, metavar="MODULE:CLASS")
    parser.add_argument("command", nargs="+")
    given = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    with proxy(f"http://127.0.0.1:{port}", given.fault(), given.port):
        server = subprocess.Popen([word.replace("UPSTREAM_PORT", port) for word in given.command])
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
        return server.wait()


if __name__ == "__main__":
    # A fault's module imports this one by its name, and both must share one `Refuse`.
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    sys.exit(pkgutil.resolve_name("benchmarks.servers.proxy:main")())
