"""Compare a run with a baseline, and report the result as text or Markdown."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from conformance.dashboard.history import History, TargetHistory
from conformance.dashboard.speed import LEAST_NIGHTS, MEASURES, slowdown
from conformance.results.changes import Change, Changes, compare
from conformance.results.markdown import code
from conformance.results.nights import Key
from conformance.results.phrases import counted, extent
from conformance.results.signatures import grouped, signatures
from conformance.results.text import one_line

_MOST_IN_MARKDOWN = 50  # lines in a section; GitHub drops a summary of over 1 MiB whole


@dataclass(frozen=True)
class _Line:
    target: str
    what: str
    cases: str = ""
    extent: str = ""


class Gate:
    """The comparison of a run with a baseline: it fails on a regression or on lost coverage.

    With `max_slowdown`, a share such as 0.1, it fails on a drop in speed too.
    """

    def __init__(self, baseline: History, run: History, max_slowdown: float | None = None) -> None:
        # A lab's name defaults to the host name, which may change with every container.
        by_lab = any(len({target.lab for target in side.targets}) > 1 for side in (baseline, run))
        before, after = (_by_name(side, by_lab) for side in (baseline, run))
        self._changes = {
            name: compare(*(side[name].night if name in side else None for side in (before, after)))
            for name in before | after
        }
        self._slower: list[_Line] = []
        self._speed_verdict = ""
        if max_slowdown is not None:
            self._compare_speed(before, after, max_slowdown)
        self._tested = sum(target.tally.tested for target in run.targets)
        self._red = sum(target.tally.red for target in run.targets)

    @property
    def is_open(self) -> bool:
        worse = any(changes.regressions or changes.lost for changes in self._changes.values())
        return self._tested > 0 and not worse and not self._slower

    def text(self) -> str:
        rows = []
        for title, lines in self._sections():
            rows.append(title)
            for line in lines:
                about = f"{line.cases} ({line.extent})" if line.cases else line.what
                rows.append(one_line(f"- {line.target}: {about}"))
                if line.cases:
                    rows.append(f"  {one_line(line.what)}")
            rows.append("")
        return "\n".join([*rows, self._verdict()])

    def markdown(self) -> str:
        rows = [f"## {self._verdict()}"]
        for title, lines in self._sections():
            rows += ["", f"### {title}", ""]
            for line in lines[:_MOST_IN_MARKDOWN]:
                about = f" {line.cases} ({code(line.extent)}):" if line.cases else ""
                rows.append(f"- **{code(line.target)}**{about} {code(line.what)}")
            if len(lines) > _MOST_IN_MARKDOWN:
                rows.append(f"- and {counted(len(lines) - _MOST_IN_MARKDOWN, 'more line')}")
        return "\n".join(rows)

    def _compare_speed(
        self, before: dict[str, TargetHistory], after: dict[str, TargetHistory], most: float
    ) -> None:
        timed = judged = slower = 0
        for name, target in after.items():
            past = before[name].past if name in before else ()
            nights = [night for night in past if night.origin.run_id != target.origin.run_id]
            for cell, speed in target.past[-1].speeds.items():
                earlier = [night.speeds[cell] for night in nights if cell in night.speeds]
                drops = list(filter(None, (slowdown(m, earlier, speed, most) for m in MEASURES)))
                self._slower += [_Line(name, f"{' '.join(cell)}: {drop}") for drop in drops]
                timed, judged = timed + 1, judged + (len(earlier) >= LEAST_NIGHTS)
                slower += bool(drops)
        self._speed_verdict = f"{slower} of {counted(judged, 'timed cell')} slower"
        if timed > judged:
            lack = f"the baseline has under {LEAST_NIGHTS} nights of them"
            self._speed_verdict += f" ({timed - judged} more not judged: {lack})"

    def _verdict(self) -> str:
        changes = self._changes.values()
        facts = [
            counted(sum(len(each.regressions) for each in changes), "regression"),
            counted(sum(len(each.lost) for each in changes), "case") + " lost from coverage",
            counted(sum(len(each.fixes) for each in changes), "fix", "fixes"),
        ]
        facts += filter(None, [self._speed_verdict])
        state = f"{counted(self._red, 'case')} red in all" if self._tested else "nothing was tested"
        return f"Gate {'passed' if self.is_open else 'failed'}: {', '.join(facts)}; {state}."

    def _sections(self) -> Iterator[tuple[str, list[_Line]]]:
        describers: dict[str, Callable[[str, Changes], list[_Line]]] = {
            "Regressions": _regressions,
            "Lost coverage": lambda target, changes: _alike(target, changes.lost),
            "Slower": lambda target, _: [line for line in self._slower if line.target == target],
            "Fixes": lambda target, changes: _alike(target, changes.fixes),
            "Other changes of verdict": lambda target, changes: _alike(target, changes.others),
            "Changed references": lambda target, changes: _alike(target, changes.references),
            "Version changes": lambda target, c: [_Line(target, str(each)) for each in c.versions],
            "Changed settings": lambda target, c: [_Line(target, str(each)) for each in c.settings],
        }
        for title, describe in describers.items():
            if lines := [line for item in self._changes.items() for line in describe(*item)]:
                yield title, lines


def _by_name(side: History, by_lab: bool) -> dict[str, TargetHistory]:
    return {
        f"{target.name} ({target.lab})" if by_lab else target.name: target
        for target in side.targets
    }


def _regressions(target: str, changes: Changes) -> list[_Line]:
    hows = {change.case.identity: change.how for change in changes.regressions.values()}
    signed = signatures(change.case for change in changes.regressions.values())
    lines = []
    for group in grouped(signed, lambda pair: (pair[1], hows[pair[0].identity])):
        cases = [case for case, _ in group]
        first = cases[0]
        what = f"{hows[first.identity]}, now {first.verdict.value} ({first.cause}): {first.message}"
        what += f" {first.note}" if first.note else ""
        lines.append(_Line(target, what, counted(len(cases), "case"), extent(cases)))
    return lines


def _alike(target: str, changes: dict[Key, Change]) -> list[_Line]:
    return [
        _Line(target, group[0].how, counted(len(group), "case"), extent([c.case for c in group]))
        for group in grouped(changes.values(), lambda change: change.how)
    ]
