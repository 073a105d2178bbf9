"""Counts and lists in words."""

from collections.abc import Iterable, Sequence

from conformance.results.case import CaseId


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some_of(names: Iterable[str], most: int = 3) -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) <= most + 1:
        return ", ".join(distinct)
    return f"{', '.join(distinct[:most])} and {len(distinct) - most:,} more"


def extent(cases: Sequence[CaseId]) -> str:
    """Such as `llama, qwen · bf16 · decode, chat`."""
    axes = ("model", "dtype", "check")
    return " · ".join(some_of(getattr(case, axis) for case in cases) for axis in axes)
