"""Compare a run with a baseline, and report the result as text or Markdown."""

import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import timezone

from conformance.exports.baseline import Pair, pairs
from conformance.history.changes import Change, Changes, alike, compare
from conformance.history.nights import Origin
from conformance.history.signatures import grouped, signatures
from conformance.history.slowdown import LEAST_NIGHTS, drops_by_cell
from conformance.history.targets import History, TargetHistory
from conformance.results.case import Case
from conformance.results.opinions import software_differs
from conformance.results.wording.markdown import code
from conformance.results.wording.phrases import counted, extent, some_of
from conformance.results.wording.text import one_line

_MOST_IN_MARKDOWN = 50  # lines in a section; GitHub drops a summary of over 1 MiB whole
_LONGEST_LINE = 1000  # room for a whole message, or for two modified versions
_ACCEPT = (
    "The gate fails for as long as the software's answer differs from the trusted one. If the "
    "software is wrong, restore it or list the case as known. If it is right, run this on the "
    "machine that keeps the references: {}"
)


@dataclass(frozen=True)
class _Line:
    target: str
    what: str
    cases: str = ""
    extent: str = ""


class Gate:
    """The comparison of a run with a baseline: it fails on a regression or on lost coverage.

    It also fails when a flaky case fails, while `software` differs, and with `max_slowdown`, a
    share such as 0.1, on a drop in speed.
    """

    def __init__(self, baseline: History, run: History, max_slowdown: float | None = None) -> None:
        self._pairs = {pair.name: pair for pair in pairs(baseline, run)}
        self._changes = {name: _changes(pair) for name, pair in self._pairs.items()}
        self._differing = {name: _differing_software(pair) for name, pair in self._pairs.items()}
        self._slower: list[_Line] = []
        self._speed_verdict = ""
        if max_slowdown is not None:
            self._compare_speed(max_slowdown)
        self._judged = [pair.after for pair in self._pairs.values() if pair.after]
        self._tested = sum(target.past[-1].tally.tested for target in self._judged)

    @property
    def is_open(self) -> bool:
        worse = any(c.regressions or c.flaky_failures or c.lost for c in self._changes.values())
        return self._tested > 0 and not (worse or self._slower or any(self._differing.values()))

    def text(self) -> str:
        rows = []
        for title, lines in self._sections():
            rows.append(title)
            for line in lines:
                about = f"{line.cases} ({line.extent})" if line.cases else line.what
                rows.append(one_line(f"- {line.target}: {about}", _LONGEST_LINE))
                if line.cases:
                    rows.append(f"  {one_line(line.what, _LONGEST_LINE)}")
            rows.append("")
        steps = [one_line(_ACCEPT.format(command), _LONGEST_LINE) for command in self._accepting()]
        return "\n".join([*rows, *steps, " ".join(filter(None, [self._verdict(), self._dates()]))])

    def markdown(self) -> str:
        rows = [f"## {self._verdict()}"]
        for paragraph in (self._dates(), *(_ACCEPT.format(code(c)) for c in self._accepting())):
            rows += ["", paragraph] if paragraph else []
        for title, lines in self._sections():
            rows += ["", f"### {title}", ""]
            for line in lines[:_MOST_IN_MARKDOWN]:
                about = f" {line.cases} ({code(line.extent)}):" if line.cases else ""
                rows.append(f"- **{code(line.target)}**{about} {code(line.what, _LONGEST_LINE)}")
            if len(lines) > _MOST_IN_MARKDOWN:
                rows.append(f"- and {counted(len(lines) - _MOST_IN_MARKDOWN, 'more line')}")
        return "\n".join(rows)

    def _compare_speed(self, most: float) -> None:
        timed = judged = slower = shared = 0
        for name, pair in self._pairs.items():
            earlier = [night.speeds for night in pair.before.past] if pair.before else []
            tonight = pair.after.past[-1].speeds if pair.after else {}
            found = drops_by_cell(earlier, tonight, most)
            for (model, dtype), drops in found.items():
                self._slower += [_Line(name, f"{model} in {dtype} is slower. {it}") for it in drops]
            timed, judged = timed + len(tonight), judged + len(found)
            slower += sum(map(bool, found.values()))
            shared += sum(speed.host_was_shared for speed in tonight.values())
        self._speed_verdict = f"{slower} of {counted(judged, 'timed cell')} slower"
        if unjudged := timed - judged - shared:
            lack = f"the baseline has under {LEAST_NIGHTS} nights of them"
            self._speed_verdict += f" ({unjudged} more not judged: {lack})"
        if shared:
            lack = "they shared the host; run with -n 0 to time CPU cells"
            self._speed_verdict += f" ({shared} more not judged: {lack})"

    def _verdict(self) -> str:
        changes = self._changes.values()
        facts = [
            counted(sum(len(each.regressions) for each in changes), "regression"),
            counted(sum(len(each.lost) for each in changes), "case") + " lost from coverage",
            counted(sum(len(each.fixes) for each in changes), "fix", "fixes"),
        ]
        if flaky := sum(len(each.flaky_failures) for each in changes):
            facts.append(counted(flaky, "flaky failure"))
        facts += filter(None, [self._speed_verdict])
        if differing := sum(map(len, self._differing.values())):
            facts.append(f"the software differs in {counted(differing, 'cell')}")
        red = sum(target.tally.red for target in self._judged)
        state = f"{counted(red, 'case')} red in all" if self._tested else "nothing was tested"
        if weak := sum(len(target.standing.weak_cells) for target in self._judged):
            state += f", {counted(weak, 'cell')} passed on weak evidence"
        return f"Gate {'passed' if self.is_open else 'failed'}: {', '.join(facts)}; {state}."

    def _dates(self) -> str:
        both = [(pair.after, pair.before) for pair in self._pairs.values()]
        starts = [(a.origin.started, b.origin.started) for a, b in both if a and b]
        if not starts:
            return ""
        times = (f"{time.astimezone(timezone.utc):%Y-%m-%d %H:%M}" for time in max(starts))
        return "Compared the run of {} with that of {} UTC.".format(*times)

    def _accepting(self) -> list[str]:
        """The command that accepts the software, for each matrix in which it differs."""
        matrices = {origin.matrix for each in self._differing.values() for _, origin in each}
        words = (["conformance", "references", m or "MATRIX", "--accept"] for m in sorted(matrices))
        return list(map(shlex.join, words))

    def _still_differing(self, target: str, changes: Changes) -> list[_Line]:
        new = {c.case.identity for c in (changes.regressions | changes.flaky_failures).values()}
        cases = (case for case, _ in self._differing[target] if case.identity not in new)
        return _alike(target, (Change(case, case.message) for case in cases))

    def _sections(self) -> Iterator[tuple[str, list[_Line]]]:
        describers: dict[str, Callable[[str, Changes], list[_Line]]] = {
            "Regressions": lambda target, c: _failures(target, c.regressions.values()),
            "Flaky failures": lambda target, c: _failures(target, c.flaky_failures.values()),
            "Software that still differs": self._still_differing,
            "Lost coverage": lambda target, c: _alike(target, c.lost.values()),
            "Slower": lambda target, _: [line for line in self._slower if line.target == target],
            "Fixes": lambda target, c: _alike(target, c.fixes.values()),
            "Other changes": lambda target, c: _alike(target, c.others.values()),
            "Changed references": lambda target, c: _alike(target, c.references.values()),
            "Version changes": lambda target, c: [_Line(target, str(each)) for each in c.versions],
            "Changed settings": lambda target, c: [_Line(target, str(each)) for each in c.settings],
            "Weak passes": lambda target, _: _weak(target, self._pairs[target].after),
        }
        for title, describe in describers.items():
            if lines := [line for item in self._changes.items() for line in describe(*item)]:
                yield title, lines


def _changes(pair: Pair) -> Changes:
    before, after = (side.night if side else None for side in (pair.before, pair.after))
    if pair.before is None:
        return compare(before, after, {})
    flaky = pair.after.flaky | pair.before.flaky_with(pair.after.night) if pair.after else set()
    return compare(before, after, pair.before.earlier, flaky)


def _differing_software(pair: Pair) -> list[tuple[Case, Origin]]:
    """The failed `software` cases, including those that the judged run did not repeat."""
    standings = [side.standing for side in (pair.before, pair.after) if side]
    cases = {
        key: (case, each.origins[key]) for each in standings for key, case in each.cases.items()
    }
    return [(case, origin) for case, origin in cases.values() if software_differs(case)]


def _weak(target: str, history: TargetHistory | None) -> list[_Line]:
    lines = []
    for cells in grouped(history.standing.weak_cells if history else (), lambda c: c.why_weak):
        names = some_of(f"{cell.worst.model} {cell.worst.dtype}" for cell in cells)
        lines.append(_Line(target, cells[0].why_weak, counted(len(cells), "cell"), names))
    return lines


def _failures(target: str, changes: Collection[Change]) -> list[_Line]:
    hows = {change.case.identity: change.how for change in changes}
    signed = signatures(change.case for change in changes)
    lines = []
    for group in grouped(signed, lambda pair: (pair[1], hows[pair[0].identity])):
        cases = [case for case, _ in group]
        first = cases[0]
        what = f"{hows[first.identity]} {first.message}"
        what += f" {first.note}" if first.note else ""
        lines.append(_Line(target, what, counted(len(cases), "case"), extent(cases)))
    return lines


def _alike(target: str, changes: Iterable[Change]) -> list[_Line]:
    return [
        _Line(target, how, counted(len(cases), "case"), extent(cases))
        for cases, how in alike(changes)
    ]
