"""A reply that an engine wrote freely, with the truth along it."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from conformance.oracle.trace import Expected
from conformance.results.visible_faults import FaultKind, VisibleFault
from conformance.worker.protocol.decoding import Trace
from conformance.worker.protocol.replies import FreeReply, Wanted

LEAST_FAULTS = 3  # where this many are expected, at least one occurs in 95% of runs


class FreePath(NamedTuple):
    """What was asked, what came, and the path whose tokens are the reply's."""

    wanted: Wanted
    reply: FreeReply
    path: Expected


def least_rate(kind: FaultKind, tokens: int) -> tuple[VisibleFault, ...]:
    """The rate of wrong tokens that 95% of runs meet, if each of so many would show one."""
    one_in = tokens // LEAST_FAULTS
    return (VisibleFault(kind=kind, size=1 / one_in),) if one_in else ()


def why_too_short(written: int, due: int) -> str | None:
    """A gap, if an engine that may end its replies wrote under half of the tokens asked for."""
    if 2 * written >= due:
        return None
    return f"The engine ended its replies after {written:,} of the {due:,} tokens asked for."


def is_banned(path: Expected, banned: list[int]) -> np.ndarray:
    """For each watched token: whether the engine had ruled it out, so that it would not stop."""
    found: np.ndarray = np.isin(path.watched, banned) & (path.watched != np.c_[path.tokens])
    return found


def without(path: Expected, banned: list[int]) -> Expected:
    """The path whose watched tokens are those that the engine could choose; the last fills up."""
    if not (is_out := is_banned(path, banned)).any():
        return path
    columns = np.argsort(is_out, axis=1, kind="stable")
    columns = np.maximum.accumulate(columns, axis=1)
    watched = np.take_along_axis(path.watched, columns, 1)

    def kept(trace: Trace) -> Trace:
        return replace(trace, logits=np.take_along_axis(trace.logits, columns, 1))

    return replace(
        path,
        watched=watched,
        trace=replace(kept(path.trace), best=watched[:, 0]),
        control=path.control and kept(path.control),
    )
