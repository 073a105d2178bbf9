"""Counts, shares, lists and blames in words."""

import math
from collections.abc import Iterable, Sequence

from conformance.results.case import Case, CaseId
from conformance.worker.protocol.verdicts import Blame

BLAMES: dict[str | None, str] = {
    Blame.MODEL: "the model's own code or files",
    Blame.STACK: "the software that runs the model on this target",
    Blame.DEVICE: "the device, its driver or its kernels",
    Blame.TRANSFORMERS: "this release of transformers, on a CPU too",
    Blame.ENVIRONMENT: "this machine's packages or settings",
    Blame.SUITE: "llm-conformance itself",
    Blame.UNKNOWN: "nothing shows whose fault it is",
}


def blame_in_words(case: Case) -> str:
    if case.blame == Blame.FEATURE:
        return f"{case.blame}: {case.feature}, since the target does not fail so without it"
    meaning = BLAMES.get(case.blame)
    return f"{case.blame}: {meaning}" if meaning else str(case.blame or "")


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
