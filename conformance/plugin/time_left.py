"""How far each target has come, and how long the rest of its cases will take."""

import time
from collections import Counter, defaultdict
from statistics import fmean

from conformance.results.case import Case, Verdict
from conformance.worker.protocol.frames import in_words

_LEAST_TIMED = 4
_TRIVIAL_SECONDS = 0.05


class TimeLeft:
    """The estimate for one target alone, since the others may be absent or far faster."""

    def __init__(self, checks: list[str]) -> None:
        self.total, self.done = len(checks), 0
        self._left = Counter(checks)
        self._seen: Counter[str] = Counter()
        self._spent: defaultdict[str, float] = defaultdict(float)  # seconds, by check
        self._began: float | None = None

    def add(self, case: Case) -> None:
        self.done += 1
        self._left[case.check] -= 1
        if self._began is None:
            self._began = time.monotonic() - case.seconds
        self._seen[case.check] += 1
        self._spent[case.check] += 0.0 if case.verdict is Verdict.SKIP else case.seconds

    @property
    def seconds(self) -> float | None:
        """A check is expected to take as long as in other cells, or else as long as most checks."""
        if self._began is None or self.done < _LEAST_TIMED:
            return None
        means = {check: self._spent[check] / count for check, count in self._seen.items()}
        later = list(means.values())[1:]  # a cell's first check pays for loading
        usual = fmean([mean for mean in later if mean > _TRIVIAL_SECONDS] or [0.0])
        work = sum(count * means.get(check, usual) for check, count in self._left.items())
        spent = sum(self._spent.values())
        share = min(1.0, (time.monotonic() - self._began) / (spent or 1))  # below 1 under -n
        return work * share or None

    def __str__(self) -> str:
        seconds = self.seconds
        return f"about {in_words(seconds)} left" if seconds else ""
