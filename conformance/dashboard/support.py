"""The support matrix: which dtypes of each model pass on each target."""

import csv
import io
from dataclasses import dataclass

from conformance.dashboard.history import History, TargetHistory
from conformance.results import markdown
from conformance.results.case import Verdict
from conformance.results.folder import ModelRecord
from conformance.results.grid import CellSummary
from conformance.results.secrets import without_passwords
from conformance.results.text import one_line

MARKDOWN_MARK = "<!-- The support matrix of llm-conformance. -->"
CSV_HEAD = ("model", "source", "kind")
_SIGNS = {Verdict.PASS: "✓", Verdict.KNOWN: "!", Verdict.FAIL: "✗"}
Square = dict[str, CellSummary]  # by dtype, without the cells that were skipped whole


@dataclass(frozen=True)
class Row:
    """One model. Two labs may give one name to different ones, which then have a row each."""

    name: str
    source: str
    kind: str
    is_miniature: bool
    squares: dict[TargetHistory, Square]

    @property
    def differs(self) -> bool:
        """Whether some dtype has another verdict on one target than on another."""
        verdicts = {(d, cell.verdict) for each in self.squares.values() for d, cell in each.items()}
        return len(verdicts) > len(dict(verdicts))


class SupportMatrix:
    """From each target's latest night."""

    def __init__(self, history: History) -> None:
        by_name = sorted(history.targets, key=lambda target: (target.lab, target.name))
        self.targets = [each for each in by_name if each.tally.skipped < each.tally.planned]
        self.absent = [each for each in by_name if each not in self.targets]
        rows: dict[tuple[str, str, str], Row] = {}
        for target in self.targets:
            for name, cells in target.grid.rows.items():
                record = target.night.models.get(name, ModelRecord())
                key = name, without_passwords(record.source or ""), kind_of(record)
                row = rows.setdefault(key, Row(*key, record.miniature, {}))
                tried = (d for d in target.grid.dtypes if d in cells)
                row.squares[target] = {
                    dtype: cells[dtype]
                    for dtype in tried
                    if cells[dtype].verdict is not Verdict.SKIP
                }
        self.rows = sorted(rows.values(), key=lambda row: (row.is_miniature, row.name.lower()))

    def as_markdown(self) -> str:
        code = markdown.code

        def entry(dtype: str, cell: CellSummary) -> str:
            sign = _SIGNS.get(cell.verdict, "?")
            return f"{sign}&nbsp;{code(dtype)}" + " (weak)" * bool(cell.weakness)

        def squares(row: Row) -> list[str]:
            found = (row.squares.get(target, {}).items() for target in self.targets)
            return [" ".join(entry(*pair) for pair in square) or "–" for square in found]

        rows = [
            [code(row.name) + f" ({row.kind})" * (row.kind != "real"), *squares(row)]
            for row in self.rows
        ]
        setups = [f"- {code(each.label)}: {code(_setup(each))}" for each in self.targets]
        absent = ", ".join(code(target.label) for target in self.absent)
        paragraphs = [
            MARKDOWN_MARK,
            rows and markdown.table(["Model", *(code(t.label) for t in self.targets)], rows),
            "Each model is compared with itself in fp32 on a CPU. ✓ passes every check that ran, "
            "✗ fails, ! fails as is known, ? undecided, – not tested. A weak pass compared no "
            "logits with a close reference.",
            "\n".join(setups),
            absent and f"Not tested: {absent}.",
        ]
        return "\n\n".join(str(each) for each in paragraphs if each) + "\n"

    def as_csv(self) -> str:
        """A square lists the dtypes that pass, or says `none`; an empty one was not tested."""

        def passing(square: Square) -> str:
            found = (
                dtype + " (weak)" * bool(cell.weakness)
                for dtype, cell in square.items()
                if cell.verdict is Verdict.PASS
            )
            return ", ".join(found) or ("none" if square else "")

        lines = [[*CSV_HEAD, *(target.label for target in self.targets)]]
        for row in self.rows:
            squares = (passing(row.squares.get(target, {})) for target in self.targets)
            lines.append([row.name, row.source, row.kind, *squares])
        csv.writer(text := io.StringIO()).writerows(map(_as_text, line) for line in lines)
        return text.getvalue()


def kind_of(record: ModelRecord) -> str:
    if record.layers:
        return f"first {record.layers} layers"
    return "wide miniature" if record.wide else "miniature" if record.miniature else "real"


def _setup(target: TargetHistory) -> str:
    origin = target.origin
    versions = ", ".join(" ".join(pair) for pair in origin.versions.items())
    return f"{origin.started:%Y-%m-%d}, {origin.target.stack} stack, {versions}"


def _as_text(value: str) -> str:
    """A spreadsheet would run what begins like a formula."""
    line = one_line(value)
    return "'" + line if line.startswith(("=", "+", "-", "@")) else line
