"""Counts, shares and lists in words."""

import math
from collections.abc import Iterable, Sequence

from conformance.results.case import CaseId


def share(used: float | None) -> str:
    """Of a tolerance, such as 42% or 3.0×."""
    if used is None:
        return ""
    if used >= 1e6:
        return "∞" if math.isinf(used) else f"{used:.0e}×"
    return f"{used:.0%}" if used <= 1 else f"{used:,.1f}×" if used < 100 else f"{used:,.0f}×"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some_of(names: Iterable[str], most: int = 3) -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) <= most + 1:
        return ", ".join(distinct)
    return f"{', '.join(distinct[:most])} and {len(distinct) - most:,} more"


def extent(cases: Sequence[CaseId], most: int = 3) -> str:
    """Such as `llama, qwen · bf16 · decode, chat`."""
    axes = ("model", "dtype", "check")
    return " · ".join(some_of((getattr(case, axis) for case in cases), most) for axis in axes)
