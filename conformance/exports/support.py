"""The support matrix: which dtypes of each model pass on each target."""

import csv
import io
from dataclasses import dataclass
from typing import NamedTuple

from conformance.history.nights import Origin
from conformance.history.targets import History, TargetHistory
from conformance.results.case import Verdict
from conformance.results.folder import ModelRecord
from conformance.results.grid import CellSummary
from conformance.results.opinions import has_one_opinion, one_opinion_remark
from conformance.results.wording import markdown
from conformance.results.wording.loss import loss_figures
from conformance.results.wording.phrases import some_of
from conformance.results.wording.text import one_line

MARKDOWN_MARK = "<!-- The support matrix of llm-conformance. -->"
CSV_HEAD = ("model", "source", "kind")
_OTHERS = ": not passing"  # ends the name of a target's second column in the CSV
_SIGNS = {Verdict.PASS: "✓", Verdict.KNOWN: "!", Verdict.FAIL: "✗", Verdict.NOT_RUN: "○"}
Square = dict[str, CellSummary]  # by dtype, without the cells that were skipped whole


@dataclass(frozen=True)
class Row:
    """One model. Two labs may give one name to different ones, which then have a row each."""

    name: str
    source: str
    kind: str
    is_miniature: bool
    squares: dict[TargetHistory, Square]


class SupportMatrix:
    """From each target's latest night, and its earlier failures that were not run again."""

    LOSS_LEGEND = (
        "KL is a quantised model's mean divergence from its float parent on a fixed text, in nats."
    )

    def __init__(self, history: History) -> None:
        by_name = sorted(history.targets, key=lambda target: (target.lab, target.name))
        self.targets = [each for each in by_name if each.tally.skipped < each.tally.planned]
        self.absent = [each for each in by_name if each not in self.targets]
        rows: dict[tuple[str, str, str], Row] = {}
        for target in self.targets:
            for name, cells in target.grid.rows.items():
                record = target.standing.models.get(name, ModelRecord())
                key = name, record.source or "", kind_of(record)
                row = rows.setdefault(key, Row(*key, record.miniature, {}))
                tried = (d for d in target.grid.dtypes if d in cells)
                row.squares[target] = {
                    dtype: cells[dtype]
                    for dtype in tried
                    if cells[dtype].verdict is not Verdict.SKIP
                }
        self.rows = sorted(rows.values(), key=lambda row: (row.is_miniature, row.name.lower()))

    @property
    def has_losses(self) -> bool:
        return any(loss_figures(cell.loss) for each in self.targets for cell in each.grid.cells)

    def as_markdown(self) -> str:
        code = markdown.code

        def entry(target: TargetHistory, dtype: str, cell: CellSummary) -> str:
            sign, words = _SIGNS.get(cell.verdict, "?"), ", ".join(_qualifiers(target, cell))
            setups = ",".join(map(str, target.standing.setups_of(cell)))
            mark = f"{sign}&nbsp;{code(dtype)}" + f"<sup>{setups}</sup>" * bool(setups)
            return mark + f" ({words})" * bool(words)

        def squares(row: Row) -> list[str]:
            return [
                " ".join(entry(target, *pair) for pair in row.squares.get(target, {}).items())
                or "–"
                for target in self.targets
            ]

        rows = [
            [code(row.name) + f" ({row.kind})" * (row.kind != "real"), *squares(row)]
            for row in self.rows
        ]
        setups = [
            f"- {code(target.label)}"
            + f"<sup>{number}</sup>" * (len(target.standing.setups) > 1)
            + f": {code(_setup(target, origin), limit=2000)}"
            + " (out of date)" * target.is_late
            for target in self.targets
            for number, origin in enumerate(target.standing.setups, 1)
        ]
        head = [
            code(target.label)
            + f" (out of date, {target.origin.started:%Y-%m-%d})" * target.is_late
            for target in self.targets
        ]
        alone = one_opinion(self.targets)
        absent = ", ".join(code(target.label) for target in self.absent)
        paragraphs = [
            MARKDOWN_MARK,
            rows and markdown.table(["Model", *head], rows),
            "Each model is compared with itself in fp32 on a CPU. ✓ passes every check that ran, "
            "✗ fails, ! is a known failure, ? could not be decided, ○ did not run, – not tested. "
            "A pass is weak if it compared only tokens or text, used a wider tolerance, or left "
            "out part of a check. A pass is partial if some of its checks have not run.",
            self.has_losses and self.LOSS_LEGEND,
            "\n".join(setups),
            alone and f"One opinion on {code(alone.where)}: {markdown.prose(alone.remark)}",
            absent and f"Not tested: {absent}.",
        ]
        return "\n\n".join(str(each) for each in paragraphs if each) + "\n"

    def as_csv(self) -> str:
        """A column for each target lists the dtypes that pass. A second one has the others."""

        def entry(target: TargetHistory, dtype: str, cell: CellSummary) -> str:
            words = [cell.verdict.value] * (cell.verdict is not Verdict.PASS)
            words += _qualifiers(target, cell) + ["one opinion"] * cell.has_one_opinion
            words += ["out of date"] * target.is_late
            for number in target.standing.setups_of(cell):
                words.append(" ".join(target.standing.differences(number)))
            # A comma parts the dtypes of a square.
            return dtype + f" ({'; '.join(words).replace(',', '')})" * bool(words)

        def listed(row: Row, target: TargetHistory, passes: bool) -> str:
            square = row.squares.get(target, {})
            cells = (pair for pair in square.items() if (pair[1].verdict is Verdict.PASS) is passes)
            entries = ", ".join(entry(target, *pair) for pair in cells)
            return entries or ("none" if square and passes else "")

        columns = [(target, passes) for passes in (True, False) for target in self.targets]
        lines = [[*CSV_HEAD, *(t.label + _OTHERS * (not passes) for t, passes in columns)]]
        for row in self.rows:
            lines.append([row.name, row.source, row.kind, *(listed(row, *it) for it in columns)])
        csv.writer(text := io.StringIO()).writerows(map(_as_text, line) for line in lines)
        return text.getvalue()


def kind_of(record: ModelRecord) -> str:
    if record.layers:
        return f"first {record.layers} layers"
    return "wide miniature" if record.wide else "miniature" if record.miniature else "real"


class OneOpinion(NamedTuple):
    """Where `software` had nothing to compare with, and how to get a second opinion."""

    where: str
    remark: str


def one_opinion(targets: list[TargetHistory]) -> OneOpinion | None:
    places, cases = [], []
    for target in targets:
        alone = list(filter(has_one_opinion, target.standing.cases.values()))
        models = dict.fromkeys(case.model for case in alone)
        if models:
            is_whole = len(models) == len(target.grid.rows)
            places.append(target.label if is_whole else f"{target.label} with {some_of(models)}")
        cases += alone
    remark = one_opinion_remark(cases)
    return OneOpinion("; ".join(places), remark) if remark else None


def _qualifiers(target: TargetHistory, cell: CellSummary) -> list[str]:
    found = {"weak": cell.weakness, "partial": target.standing.missing_checks(cell)}
    return [word for word, applies in found.items() if applies] + loss_figures(cell.loss)


def _setup(target: TargetHistory, origin: Origin) -> str:
    """Describe a setup. A setting is listed only if the target's setups differ in it."""
    others = target.standing.setups
    facts = origin.versions | {
        name: value
        for name, value in origin.settings.items()
        if name != "stack" and any(other.settings.get(name) != value for other in others)
    }
    listed = ", ".join(" ".join(pair) for pair in facts.items())
    return f"{origin.started:%Y-%m-%d}, {origin.target.stack} stack, {listed}"


def _as_text(value: str) -> str:
    """A spreadsheet would run what begins like a formula."""
    line = one_line(value, 30_000)  # a spreadsheet's cell holds 32,767 characters
    return "'" + line if line.startswith(("=", "+", "-", "@")) else line
