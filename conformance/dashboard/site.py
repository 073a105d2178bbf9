"""The static dashboard: a model × dtype grid for each target."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import jinja2

from conformance import shipped
from conformance.results.case import Case, CellId, Verdict
from conformance.results.folder import ModelRecord, Run, TargetRecord
from conformance.results.grid import Grid, grids_by_target


@dataclass
class Board:
    """One target of one lab, with the latest result of each case."""

    lab: str
    name: str
    target: TargetRecord | None = None
    started: datetime | None = None
    models: dict[str, ModelRecord] = field(default_factory=dict)
    cases: dict[tuple[CellId, str], Case] = field(default_factory=dict)

    @property
    def grid(self) -> Grid:
        return grids_by_target(self.cases.values())[self.name]

    @property
    def counts(self) -> dict[Verdict, int]:
        counted = Counter(case.verdict for case in self.cases.values())
        return {verdict: counted[verdict] for verdict in reversed(Verdict) if counted[verdict]}

    @property
    def all_skipped(self) -> bool:
        return list(self.counts) == [Verdict.SKIP]


def _boards(runs: list[Run]) -> list[Board]:
    boards: dict[tuple[str, str], Board] = {}
    for run in sorted(runs, key=lambda run: run.header.started):
        header = run.header
        for case in run.cases:
            board = boards.setdefault((header.lab, case.target), Board(header.lab, case.target))
            board.target, board.started = header.targets.get(case.target), header.started
            board.models[case.model] = header.models.get(case.model, ModelRecord())
            board.cases[case.identity] = case
    return sorted(boards.values(), key=lambda board: board.all_skipped)


def write_site(runs: list[Run], folder: Path) -> Path:
    """Returns the page to open."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped.TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    problems = [problem for run in runs for problem in run.problems]
    page = templates.get_template("index.html").render(
        boards=_boards(runs), runs=runs, problems=problems
    )
    folder.mkdir(parents=True, exist_ok=True)
    index = folder / "index.html"
    index.write_text(page, encoding="utf-8")
    return index
