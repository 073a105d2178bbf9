"""Read an engine's metrics and its log, which show whether a feature acted."""

from __future__ import annotations

import re
from typing import Any

from ..protocol.engine_report import EngineReport, ReadEngineReport
from ..protocol.handlers import handles_with_model


@handles_with_model(ReadEngineReport)
def read_engine_report(loaded: Any, counters: list[str], log_from: int) -> EngineReport:
    metrics = loaded.stack.metrics() if counters else ""
    log = loaded.stack.server_log()
    return EngineReport(sums_in(metrics, counters), None if log is None else log[log_from:])


def sums_in(metrics: str, counters: list[str]) -> dict[str, float]:
    """`metrics` is in Prometheus' text format: a name, perhaps labels in braces, and a value."""
    sums = {}
    for name in counters:
        line = rf"^{re.escape(name)}(?:\{{.*\}})?[ \t]+([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)"
        if values := re.findall(line, metrics, re.M):
            sums[name] = sum(map(float, values))
    return sums
