"""Leases on cards, so that no two workers on a host share one, unless their targets ask to."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock

from conformance.supervisor.locks import POLL_SECONDS, holding, host_lock, lock_at, try_to_take


@dataclass(frozen=True)
class Pool:
    """The interchangeable cards that a target can lease."""

    host: str
    kind: str
    ids: list[str]
    mask: str | None  # the variable that hides all other cards from a worker
    has_canary: bool
    workers_per_card: int = 1

    def key(self, card: str) -> str:
        return f"card-{self.host}-{self.kind}-{card}"

    def label(self, cards: list[str]) -> str:
        return f"{self.kind}:{','.join(cards)}"

    def variables(self, cards: list[str]) -> dict[str, str]:
        return {self.mask: ",".join(cards)} if self.mask else {}


@dataclass(frozen=True)
class Lease:
    """The cards that this process holds, and their locks."""

    pool: Pool
    cards: list[str]
    locks: list[BaseFileLock]

    def release(self) -> None:
        for lock in self.locks:
            lock.release()


def lease(
    pool: Pool, count: int, is_sick: Callable[[str], bool], waiting: Callable[[], None]
) -> Lease | None:
    """Waits for `count` cards, holding none until all are free. None if too few are healthy."""
    turn = host_lock(f"turn-{pool.host}")  # or two processes could each keep getting half the cards
    # Every card gets one worker before any gets a second.
    places = [(card, seat) for seat in range(pool.workers_per_card) for card in pool.ids]
    while sum(not is_sick(card) for card in pool.ids) >= count:
        taken: dict[str, BaseFileLock] = {}
        with holding(turn):
            for card, seat in places:
                if len(taken) < count and (lock := _take(pool, card, seat)):
                    # Check under the lock: a card is marked sick before it is released.
                    if is_sick(card):
                        lock.release()
                    else:
                        taken[card] = lock
            held = Lease(pool, list(taken), list(taken.values()))
            if len(taken) == count:
                return held
            held.release()
        waiting()
        time.sleep(4 * POLL_SECONDS)
    return None


def _take(pool: Pool, card: str, seat: int) -> BaseFileLock | None:
    """The whole card if nobody shares it, or a seat on it if nobody has it whole."""
    whole = host_lock(pool.key(card))
    file = Path(whole.lock_file)
    if pool.workers_per_card > 1:
        wanted, rivals = host_lock(f"{file.name}.seat{seat}"), [whole]
    else:
        wanted, rivals = whole, list(map(lock_at, file.parent.glob(f"{file.name}.seat*")))
    return wanted if all(map(_is_free, rivals)) and try_to_take(wanted) else None


def _is_free(lock: BaseFileLock) -> bool:
    is_free = try_to_take(lock)
    lock.release()
    return is_free
