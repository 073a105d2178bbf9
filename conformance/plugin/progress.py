"""What is shown while cases run: verdicts, a line for each finished cell, and a terminal's bar."""

import contextlib
import os
import time
from collections import Counter, deque
from typing import Any

import pytest
from rich import progress as rich_progress
from rich.console import Console
from rich.table import Column

from conformance.history.signatures import grouped
from conformance.plugin.time_left import TimeLeft
from conformance.plugin.verdict_lines import VerdictLines, as_line, for_a_terminal
from conformance.results.case import Case, CaseId, CellId, Verdict
from conformance.results.secrets.scrubber import Scrubber
from conformance.results.wording.pace import is_due_a_step
from conformance.results.wording.text import one_line
from conformance.worker.protocol.frames import in_words

_SECONDS_BETWEEN_REPEATS = 300.0
_SECONDS_OF_SILENCE = 30.0


class Progress:
    """Writes verdicts, finished cells, slow steps and warnings to pytest's terminal."""

    def __init__(self, config: pytest.Config, scrubber: Scrubber) -> None:
        self._config = config
        self._scrubber = scrubber
        self._terminal: Any = None
        self._bar: rich_progress.Progress | None = None
        self._due: Counter[CellId] = Counter()
        self._finished: dict[CellId, list[Case]] = {}
        self._weak: Counter[CellId] = Counter()
        self._targets: dict[str, TimeLeft] = {}
        self._last_written = time.monotonic()
        self._warnings: set[str] = set()
        self._later: deque[str] = deque()
        self._last_step = ("", 0.0)
        shows_each = config.getoption("conformance_each_verdict", False)
        self._verdicts = VerdictLines() if shows_each else None

    def begin(self, planned: list[CaseId]) -> None:
        self._due.update(case.cell for case in planned)
        for cases in grouped(planned, lambda case: case.target):
            self._targets[cases[0].target] = TimeLeft([case.check for case in cases])
        self._terminal = self._config.pluginmanager.get_plugin("terminalreporter")
        if self._terminal is None:
            return
        self._terminal.showfspath = False  # it would change with every case
        has_it_alone = self._config.get_verbosity() <= 0 and self._config.option.capture != "no"
        if planned and has_it_alone and self._config.get_terminal_writer().hasmarkup:
            self._bar = _start_bar()

    def end(self) -> None:
        self.catch_up()
        bar, self._bar = self._bar, None
        if bar:
            bar.stop()
            bar.console.file.close()

    def enter(self, cell: CellId, check: str) -> None:
        self._show(description=f"{_in_words(cell)}: {check}")
        self._show_count(cell.target)
        is_silent = time.monotonic() - self._last_written >= _SECONDS_OF_SILENCE
        if is_silent and not self._bar and (left := self._targets.get(cell.target)):
            rest = f"; {left} on {cell.target}" if left.seconds else ""
            self._line(f"  {_in_words(cell)}: checking {check}{rest}")

    def finish(self, case: Case, is_absent: bool, is_weak: bool) -> None:
        """An absent target gets its one line in the summary."""
        if self._verdicts:
            self._show_verdict(self._verdicts, case)
        if is_absent or not self._due[case.cell]:
            return
        left = self._targets[case.target]
        left.add(case)
        self._show_count(case.target)
        cases = self._finished.setdefault(case.cell, [])
        cases.append(case)
        self._weak[case.cell] += is_weak
        if len(cases) == self._due[case.cell]:
            rest = f"; {left} on {case.target}" if left.seconds else ""
            colour = "red" if any(each.verdict.is_red for each in cases) else None
            outcome = _outcome(cases, self._weak.pop(case.cell))
            self._line(f"{_in_words(case.cell)}: {outcome}{rest}", colour)
            del self._finished[case.cell]
        elif not self._verdicts and case is next((c for c in cases if c.verdict.is_red), None):
            # Only a cell's first: its later failures often only follow from it.
            verb = "fails" if case.verdict is Verdict.FAIL else "is undecided"
            self._line(f"  {_in_words(case.cell)}: {case.check} {verb}. {case.message}", "red")

    def step(self, text: str) -> None:
        now, (last, shown) = time.monotonic(), self._last_step
        is_new = text != last or now - shown >= _SECONDS_BETWEEN_REPEATS
        if text and self._bar:
            self._show(description=one_line(self._scrubber.text(text)))
        elif text and is_new and is_due_a_step(self._last_written):
            self._last_step = text, now
            self._line(f"  {text}")

    def say(self, text: str) -> None:
        self._line(text)

    def warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._line(text, "yellow")

    def warn_later(self, text: str) -> None:
        """For other threads, and for the time before the terminal is there."""
        self._later.append(text)

    def catch_up(self) -> None:
        while self._later:
            self.warn(self._later.popleft())

    def _show_verdict(self, verdicts: VerdictLines, case: Case) -> None:
        """A case's secrets are hidden already."""
        if verdicts.needs_heading(case):
            self._write("")
            self._line(f"{_in_words(case.cell)} (check, verdict, tolerance used)", "bold")
        row = verdicts.row(case)
        if bar := self._bar:
            bar.console.print(for_a_terminal(row))
        else:
            self._write(as_line(row))

    def _show_count(self, target: str) -> None:
        if left := self._targets.get(target):
            self._show(completed=left.done, total=left.total, left=str(left))

    def _show(self, **fields: Any) -> None:
        if bar := self._bar:
            bar.update(bar.task_ids[0], **fields)

    def _line(self, text: str, colour: str | None = None) -> None:
        text = text[: len(text) - len(text.lstrip())] + one_line(self._scrubber.text(text))
        self._write(text, colour)

    def _write(self, text: str, colour: str | None = None) -> None:
        self._last_written = time.monotonic()
        if bar := self._bar:
            bar.console.out(text, style=colour, highlight=False)
        elif self._terminal is not None:
            capture: Any = self._config.pluginmanager.get_plugin("capturemanager")
            writer = self._config.get_terminal_writer()
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                writer.write(
                    ("\n" if writer.width_of_current_line else "") + text + "\n", flush=True
                )


def _start_bar() -> rich_progress.Progress | None:
    if not os.isatty(1):
        return None
    # A descriptor of its own, since pytest redirects the usual one while a case runs.
    console = Console(file=open(os.dup(1), "w", errors="replace"))  # noqa: SIM115
    doing = Column(ratio=1, no_wrap=True, overflow="ellipsis")
    bar = rich_progress.Progress(
        rich_progress.BarColumn(16),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeElapsedColumn(),
        rich_progress.TextColumn("{task.fields[left]}", style="cyan", markup=False),
        rich_progress.TextColumn("{task.description}", markup=False, table_column=doing),
        console=console,
        refresh_per_second=2,
        transient=True,
        expand=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("starting", total=None, left="")
    bar.start()
    return bar


def _in_words(cell: CellId) -> str:
    return f"{cell.model} on {cell.target} in {cell.dtype}"


def _outcome(cases: list[Case], weak: int) -> str:
    counts = Counter(case.verdict for case in cases)
    words = {
        Verdict.FAIL: "failed",
        Verdict.ERROR: "undecided",
        Verdict.KNOWN: "failed as known",
        Verdict.PASS: f"passed ({weak} on weak evidence)" if weak else "passed",
        Verdict.SKIP: "skipped",
    }
    parts = [f"{counts[verdict]} {word}" for verdict, word in words.items() if counts[verdict]]
    return f"{', '.join(parts)} in {in_words(sum(case.seconds for case in cases))}"
