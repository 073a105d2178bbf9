"""What a handler sends ahead of its reply, and the time that its request allows."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Callable

from .frames import Answer, Part, in_words

listeners: list[Callable[[Answer], None]] = []
timeout = 600.0  # the current request's


def _send(answer: Answer) -> None:
    for listener in listeners:
        listener(answer)


def progress(text: str) -> None:
    """Report a step of long work. It also restarts the request's time-out."""
    _send(Answer(progress=text))


def send_part(part: Part) -> None:
    _send(Answer(progress="", part=part))


@contextlib.contextmanager
def repeating(look: Callable[[], None], pause: float) -> Iterator[None]:
    """Call `look` after each pause, in a thread, while the block does work that reports nothing."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause):
            look()

    watcher = threading.Thread(target=repeat, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


class Countdown:
    """Reports how far some work has come and how long the rest will take, once a second."""

    def __init__(self, what: str, total: float, quiet_seconds: float = 1.0) -> None:
        self._what, self._total, self._done = what, total, 0.0
        self._started = time.monotonic()
        self._due = self._started + quiet_seconds

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        if (now := time.monotonic()) >= self._due and 0 < self._done < self._total:
            self._due, share = now + 1, self._done / self._total
            left = (now - self._started) * (1 / share - 1)
            progress(f"{self._what}, {share:.0%} done, about {in_words(left)} left")
