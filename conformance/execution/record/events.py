"""The events that go from the processes that run cases to the one that records the run."""

from collections.abc import Callable
from typing import Any, Protocol, get_type_hints

from conformance.worker.protocol.records import from_plain, to_plain
from conformance.worker.protocol.servers import ServerFacts
from conformance.worker.protocol.software import ProbeReport


class RunEvents(Protocol):
    """The events of a run. Under `-n` they cross a pipe, through an `EventForwarder`."""

    def planned(self, cases: list[tuple[str, str, str | None]]) -> None:
        """The cell, the check and the kind of reference of each selected case."""

    def entered(self, cell: str, check: str) -> None: ...

    def probed(self, target: str, report: ProbeReport) -> None: ...

    def card_is_sick(self, card: str, why: str) -> None: ...

    def card_time(self, target: str, held: float, loading: float, working: float) -> None: ...

    def served(self, digest: str, is_new: bool, computer: str) -> None: ...

    def rank_logs(self, case: str, logs: list[str]) -> None: ...

    def server_described(self, target: str, model: str, facts: ServerFacts) -> None: ...

    def server_log(self, cell: str, lines: str) -> None: ...

    def step(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def warn_later(self, text: str) -> None:
        """For a background thread, which must not write to the terminal."""


class EventForwarder:
    """Has the methods of `RunEvents`, and sends each call on as plain data."""

    def __init__(self, send: Callable[[tuple[str, list[Any]]], None]) -> None:
        self._send = send

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: self._send((name, to_plain(arguments)))


def deliver(events: RunEvents, call: tuple[str, list[Any]]) -> None:
    """Make the call that an `EventForwarder` sent."""
    kinds = get_type_hints(getattr(RunEvents, call[0])).values()
    getattr(events, call[0])(*map(from_plain, kinds, call[1]))
