"""How far each target has come, and how long the rest of its cases will take."""

import time
from collections import Counter
from statistics import fmean

from conformance.results.case import Case, Verdict
from conformance.worker.protocol import in_words

_LEAST_TIMED = 4
_TRIVIAL_SECONDS = 0.05


class TimeLeft:
    """Of one target: the others may turn out to be absent, or far faster."""

    def __init__(self, checks: list[str]) -> None:
        self.total, self.done = len(checks), 0
        self._left = Counter(checks)
        self._seconds: dict[str, list[float]] = {}
        self._began: float | None = None

    def add(self, case: Case) -> None:
        self.done += 1
        self._left[case.check] -= 1
        if self._began is None:
            self._began = time.monotonic() - case.seconds
        self._seconds.setdefault(case.check, []).append(
            0.0 if case.verdict is Verdict.SKIP else case.seconds
        )

    @property
    def seconds(self) -> float | None:
        """A check costs what it did in other cells; one not yet seen, the mean of the rest."""
        if self._began is None or self.done < _LEAST_TIMED:
            return None
        means = {check: fmean(each) for check, each in self._seconds.items()}
        later = list(means.values())[1:]  # a cell's first check pays for its references
        usual = fmean([mean for mean in later if mean > _TRIVIAL_SECONDS] or [0.0])
        work = sum(count * means.get(check, usual) for check, count in self._left.items())
        spent = sum(map(sum, self._seconds.values()))
        share = min(1.0, (time.monotonic() - self._began) / (spent or 1))  # below 1 under -n
        return work * share or None

    def __str__(self) -> str:
        seconds = self.seconds
        return f"about {in_words(seconds)} left" if seconds else ""
