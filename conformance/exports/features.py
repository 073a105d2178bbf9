"""The feature table: which serving features pass on each engine, and what a server refuses."""

from dataclasses import dataclass
from typing import NamedTuple

from conformance.history.targets import History, TargetHistory
from conformance.matrix.stacks import STACKS
from conformance.results.case import Case, Verdict
from conformance.results.features import FAILING, plain_identity, plain_target
from conformance.results.grid import CellSummary
from conformance.results.wording import markdown
from conformance.results.wording.phrases import some_of
from conformance.worker.protocol.verdicts import Blame, Cause

MARKDOWN_MARK = "<!-- The feature table of llm-conformance. -->"
_NONE = "No target of these runs has `features`, and no server was asked for a part of the API."
API_CHECKS = ("stops", "stream", "schema", "tools")  # these have a row though nothing is refused
_SIGNS = {Verdict.PASS: "✓", Verdict.KNOWN: "!", Verdict.FAIL: "✗", Verdict.SKIP: "–"}


class Column(NamedTuple):
    """A plain target. It has no history of its own if only its features were run."""

    lab: str
    name: str
    label: str


@dataclass(frozen=True)
class Square:
    """One feature, or one part of the API, on one target, over all models and dtypes."""

    target: TargetHistory
    case: Case  # the worst
    words: str
    details: list[str]

    @property
    def verdict(self) -> Verdict:
        return self.case.verdict


class FeatureTable:
    """From each target's standing, as the support matrix is."""

    LEGEND = (
        "A feature passes only if the engine reported that it acted during the judged requests; "
        "otherwise there is no evidence. A feature is blamed if the same check passes without it. "
        "What an engine lacks or cleanly refuses is not supported, which is neither green nor red."
    )

    def __init__(self, history: History) -> None:
        self.features: dict[str, dict[Column, Square]] = {}
        self.api: dict[str, dict[Column, Square]] = {}
        targets = {(each.lab, each.name): each for each in history.targets}
        for (lab, name), target in sorted(targets.items()):
            record, cases = target.origin.target, list(target.standing.cases.values())
            if feature := record.feature:
                plain = plain_target(name, feature)
                column = Column(lab, plain, plain + target.label.removeprefix(name))
                square = _square(target, cases, targets.get((lab, plain)))
                self.features.setdefault(feature, {})[column] = square
            elif record.stack in STACKS and STACKS[record.stack].is_server and not record.absent:
                refusing = (case.check for case in cases if case.unsupported)
                for check in dict.fromkeys([*API_CHECKS, *refusing]):
                    if own := [case for case in cases if case.check == check]:
                        column = Column(lab, name, target.label)
                        self.api.setdefault(check, {})[column] = _square(target, own, None)
        rows = (*self.features.values(), *self.api.values())
        self.columns = sorted({column for row in rows for column in row})

    def column_of(self, target: TargetHistory) -> Column | None:
        """The column that has this target, be it the plain one or one of its features."""
        plain = plain_target(target.name, target.origin.target.feature or "")
        return next((it for it in self.columns if (it.lab, it.name) == (target.lab, plain)), None)

    def as_markdown(self) -> str:
        def entry(square: Square | None) -> str:
            if square is None:
                return "–"
            late = " (out of date)" * square.target.is_late
            return f"{_SIGNS.get(square.verdict, '?')}&nbsp;{square.words}{late}"

        code = markdown.code
        rows = [(code(name), row) for name, row in self.features.items()]
        rows += [(f"API: {code(name)}", row) for name, row in self.api.items()]
        head = ["Feature", *(code(column.label) for column in self.columns)]
        table = [[name, *(entry(row.get(each)) for each in self.columns)] for name, row in rows]
        notes = [
            f"- {name} on {code(column.label)}: {code(' '.join(square.details), limit=2000)}"
            for name, row in rows
            for column, square in row.items()
            if square.details
        ]
        body = [markdown.table(head, table), self.LEGEND, "\n".join(notes)] if rows else [_NONE]
        return "\n\n".join(filter(None, [MARKDOWN_MARK, *body])) + "\n"


def _square(target: TargetHistory, cases: list[Case], plain: TargetHistory | None) -> Square:
    # Of two failures, the one that the feature is blamed for says more.
    worst = CellSummary(sorted(cases, key=lambda case: case.blame != Blame.FEATURE)).worst
    alike = [case for case in cases if case.verdict is worst.verdict]
    refused = [each.what for case in cases for each in case.unsupported]
    skipped = [case for case in cases if case.cause == Cause.NOT_SUPPORTED]
    if worst.verdict is Verdict.SKIP:
        worst = skipped[0] if skipped else worst
        return Square(target, worst, "not supported" if skipped else "not tested", [worst.message])
    if worst.verdict is Verdict.PASS:
        words, details = "passes", [*_proof(alike), f"Tested with {_cells(alike)}."]
        cells = [target.grid.rows[case.model][case.dtype] for case in alike]
        weak = [cell.weak_passes.get(case.check) for cell, case in zip(cells, alike, strict=True)]
        if refused or skipped:
            words = "passes, but partly not supported"
        elif any(weak):
            words = "passes (weak)"
            details.append(next(filter(None, weak)))
        if worst.feature and any(map(target.standing.missing_checks, cells)):
            words += " (partial)"
    else:
        words, details = _red_words(worst, plain), [worst.message, f"Seen with {_cells(alike)}."]
    if refused:
        details.append(f"Not supported: {some_of(refused, most=12)}.")
    elif skipped:
        details.append(f"Not supported with {_cells(skipped)}. {skipped[0].message}")
    return Square(target, worst, words, details)


def _cells(cases: list[Case]) -> str:
    """Such as `llama in fp16, int4`. The checks follow for a feature, which may have several."""
    models, dtypes, checks = (
        some_of(getattr(case, axis) for case in cases) for axis in ("model", "dtype", "check")
    )
    return f"{models} in {dtypes}" + f" ({checks})" * bool(cases[0].feature)


def _proof(passes: list[Case]) -> list[str]:
    return [case.proof for case in passes if case.proof][-1:]


def _red_words(case: Case, plain: TargetHistory | None) -> str:
    if case.verdict is Verdict.NOT_RUN:
        return "did not run"
    if case.verdict not in FAILING:
        return "no evidence" if case.cause == Cause.NO_EVIDENCE else "undecided"
    fails = "fails" if case.verdict is Verdict.FAIL else "fails as known"
    if not case.feature:
        return fails
    if case.blame == Blame.FEATURE:
        return f"{fails}, only with this feature"
    (model, _, dtype), check = plain_identity(case)
    other = plain.standing.cases.get((model, dtype, check)) if plain else None
    if other and other.verdict in FAILING:
        return f"{fails}, and without it too"
    return f"{fails}; not judged without it"
