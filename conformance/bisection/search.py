"""A binary search over releases, some of which cannot be tried."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from packaging.version import Version


class State(Enum):
    """What a release does with the case."""

    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Boundary:
    """The last good and the first bad release, with those between that could not be tried."""

    good: Version
    untried: list[Version]
    bad: Version


def first_bad(releases: list[Version], state_of: Callable[[Version], State]) -> Boundary:
    """The releases are in order, from a good one to a bad one."""
    good, bad, skipped = 0, len(releases) - 1, set[int]()
    while left := [at for at in range(good + 1, bad) if at not in skipped]:
        # Broken releases come in runs, so stay away from those that were skipped.
        edges = [good, bad, *skipped]
        at = max(left, key=lambda each: min(abs(each - edge) for edge in edges))
        match state_of(releases[at]):
            case State.GOOD:
                good = at
            case State.BAD:
                bad = at
            case State.SKIPPED:
                skipped.add(at)
    return Boundary(releases[good], releases[good + 1 : bad], releases[bad])
