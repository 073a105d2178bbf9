"""What an engine says of its own work, besides its replies."""

from typing import Optional

from .frames import ModelRequest
from .records import Record


class EngineReport(Record):
    """An engine's counters, and the new part of its log."""

    counters: dict[str, float]  # those that it has, each summed over its labels
    log: Optional[str]  # None unless the engine is a server that the suite started


class ReadEngineReport(ModelRequest[EngineReport]):
    """Read these Prometheus counters, and the server's log from this character on."""

    counters: list[str]
    log_from: int
