"""The workers that have no device: they download, build miniatures and compute references."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from conformance.supervisor.process import Environment
from conformance.supervisor.slot import Slot

_MOST_WORKERS = 2  # a target's own Python, and the reference's if that is another


class Helpers:
    def __init__(self, progress: Callable[[str], None]) -> None:
        self._progress = progress
        self._slots: defaultdict[Environment, Slot] = defaultdict(Slot)
        self._descriptions: dict[Environment, dict[str, str]] = {}

    def ask(
        self, environment: Environment, task: str, operation: str, timeout: float, **arguments: Any
    ) -> Any:
        if environment not in self._slots and len(self._slots) == _MOST_WORKERS:
            self._slots.pop(next(iter(self._slots))).close()
        worker = self._slots[environment].get(environment)
        worker.forget_log()
        self._progress(task)
        return worker.ask(
            operation, timeout, lambda step: self._progress(f"{task}: {step}"), **arguments
        )

    def describe(self, environment: Environment, timeout: float) -> dict[str, str]:
        if environment not in self._descriptions:
            self._descriptions[environment] = self.ask(
                environment, "starting the reference's Python", "describe_environment", timeout
            )
        return self._descriptions[environment]

    def close(self) -> None:
        while self._slots:
            self._slots.popitem()[1].close()
