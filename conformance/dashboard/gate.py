"""Compare a run with a baseline, and report the result as text or Markdown."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from conformance.dashboard.history import History
from conformance.results.changes import Change, Changes, compare
from conformance.results.markdown import code
from conformance.results.nights import Key, Night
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
    """The comparison of a run with a baseline: it fails on a regression or on lost coverage."""

    def __init__(self, baseline: History, run: History) -> None:
        # A lab's name defaults to the host name, which may change with every container.
        by_lab = any(len({target.lab for target in side.targets}) > 1 for side in (baseline, run))
        before, after = (_nights(side, by_lab) for side in (baseline, run))
        self._changes = {
            name: compare(before.get(name), after.get(name)) for name in before | after
        }
        self._tested = sum(target.tally.tested for target in run.targets)
        self._red = sum(target.tally.red for target in run.targets)

    @property
    def is_open(self) -> bool:
        worse = any(changes.regressions or changes.lost for changes in self._changes.values())
        return self._tested > 0 and not worse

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

    def _verdict(self) -> str:
        changes = self._changes.values()
        facts = [
            counted(sum(len(each.regressions) for each in changes), "regression"),
            counted(sum(len(each.lost) for each in changes), "case") + " lost from coverage",
            counted(sum(len(each.fixes) for each in changes), "fix", "fixes"),
        ]
        state = f"{counted(self._red, 'case')} red in all" if self._tested else "nothing was tested"
        return f"Gate {'passed' if self.is_open else 'failed'}: {', '.join(facts)}; {state}."

    def _sections(self) -> Iterator[tuple[str, list[_Line]]]:
        describers: dict[str, Callable[[str, Changes], list[_Line]]] = {
            "Regressions": _regressions,
            "Lost coverage": lambda target, changes: _alike(target, changes.lost),
            "Fixes": lambda target, changes: _alike(target, changes.fixes),
            "Other changes of verdict": lambda target, changes: _alike(target, changes.others),
            "Changed references": lambda target, changes: _alike(target, changes.references),
            "Version changes": lambda target, c: [_Line(target, str(each)) for each in c.versions],
        }
        for title, describe in describers.items():
            if lines := [line for item in self._changes.items() for line in describe(*item)]:
                yield title, lines


def _nights(side: History, by_lab: bool) -> dict[str, Night]:
    return {
        f"{target.name} ({target.lab})" if by_lab else target.name: target.night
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
