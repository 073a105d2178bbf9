"""Time the free generations that a check runs anyway, in which nothing of ours is in the loop."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ..protocol.handlers import handles_with_model
from ..protocol.placement import TakeTiming, Timing

if TYPE_CHECKING:
    from ..stacks.base import Stack

_LEAST_TOKENS = 8
_MOST_LAPS = 3  # the shipped prompts, so that every night times the same work
_BEGINS_A_STEP = "prepare_inputs_for_generation"


@dataclass
class Lap:
    """One generation. Its caller fills in the tokens, or it does not count."""

    tokens: int = 0
    first_token: float | None = None  # as a reading of the clock


class Stopwatch:
    """Keeps the timings of one loaded model."""

    def __init__(self, stack: Stack) -> None:
        self.is_warm = False  # the same prompts have been decoded before
        self._stack = stack
        self._timings: list[Timing] = []

    @contextlib.contextmanager
    def lap(self, model: Any = None) -> Iterator[Lap]:
        """An engine has no `model`, and shows neither its first token nor its graphs."""
        lap, compiled = Lap(), (lambda: 0) if model is None else self._stack.compilations
        if not self.is_warm or len(self._timings) == _MOST_LAPS:
            yield lap
            return
        graphs, has_peak = compiled(), self._reset_peak()
        with self._noting_first_token(model, lap):
            started = perf_counter()
            yield lap
            ended = perf_counter()
        if lap.tokens >= _LEAST_TOKENS and compiled() == graphs:
            first = lap.first_token
            rate = (lap.tokens - 1) / (ended - first) if first else lap.tokens / (ended - started)
            peak = self._peak() if has_peak else None
            self._timings.append(Timing(rate, first and first - started, peak))

    def take(self) -> Timing | None:
        timings, self._timings = self._timings, []
        if not timings:
            return None
        firsts = [each.first_token_seconds for each in timings if each.first_token_seconds]
        return Timing(
            median(each.tokens_per_second for each in timings),
            median(firsts) if firsts else None,
            max(each.peak_bytes or 0 for each in timings) or None,
        )

    @contextlib.contextmanager
    def _noting_first_token(self, model: Any, lap: Lap) -> Iterator[None]:
        """The second step begins once the first token is chosen."""
        own, steps = getattr(model, "__dict__", None), 0
        if own is None or not (_BEGINS_A_STEP in own or hasattr(type(model), _BEGINS_A_STEP)):
            yield
            return
        prepare, had_its_own = getattr(model, _BEGINS_A_STEP), _BEGINS_A_STEP in own

        @functools.wraps(prepare)  # generate() reads its signature
        def noting(*args: Any, **kwargs: Any) -> Any:
            nonlocal steps
            if (steps := steps + 1) == 2:
                if not self._stack.backend.is_lazy:  # there, waiting would cut the graph
                    self._stack.synchronize(model)
                lap.first_token = perf_counter()
            return prepare(*args, **kwargs)

        own[_BEGINS_A_STEP] = noting  # past `__setattr__`, which a lab's wrapper may redirect
        try:
            yield
        finally:
            if had_its_own:
                own[_BEGINS_A_STEP] = prepare
            else:
                del own[_BEGINS_A_STEP]

    def _reset_peak(self) -> bool:
        """Whether the peak could be reset. A failure to measure speed must never end a case."""
        stack = self._stack
        if not stack.has_the_process_alone:
            return False
        with contextlib.suppress(Exception):
            if stack.kind == "cpu" and not stack.has_its_model_already:
                Path("/proc/self/clear_refs").write_text("5")
                return True
            if stack.shares_torchs_cards and not stack.has_its_model_already:
                stack.backend.reset_peak_memory()
                return True
        return False

    def _peak(self) -> int | None:
        with contextlib.suppress(Exception):
            if self._stack.kind != "cpu":
                return self._stack.backend.peak_memory()
            (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
            return int(kib) << 10
        return None


@handles_with_model(TakeTiming)
def take_timing(loaded: Any) -> Timing | None:
    return loaded.stopwatch.take()
