"""The statements of a site, and their addresses."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from markupsafe import Markup

from conformance.catalogue import CHECKS
from conformance.dashboard.case_pages import Page
from conformance.dashboard.statement.answer import answer_of
from conformance.dashboard.statement.faults import FaultRow, fault_rows
from conformance.dashboard.statement.omissions import omissions_of
from conformance.dashboard.statement.record import Record, base_name
from conformance.history.targets import History, TargetHistory, fold
from conformance.results.case import Verdict
from conformance.results.folder import Run
from conformance.results.wording.loss import kl_in_words
from conformance.results.wording.text import one_line

MOST_CELLS_IN_FULL = 6  # with more, a case gets its verdict and margin, and no sentence
_PLAIN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,119}")
_WINDOWS_DEVICE = re.compile(r"(?:con|prn|aux|nul|com\d|lpt\d)(?:\..*)?", re.IGNORECASE)


class Statement:
    """All that one target's page says."""

    def __init__(self, target: TargetHistory) -> None:
        self.record = Record(target)
        self.omissions = omissions_of(self.record)
        self.answer = answer_of(self.record, self.omissions)

    @cached_property
    def faults(self) -> list[FaultRow]:
        return list(fault_rows(self.record))

    @property
    def running_foot(self) -> Markup:
        """For the foot of each printed page, as a CSS string in which every letter is escaped."""
        text = f"{one_line(self.record.target.name, 40)}: {self.answer.label}"
        return Markup('"{}"').format("".join(f"\\{ord(letter):06x}" for letter in text))

    @property
    def questions(self) -> dict[str, str]:
        """What passing means, for each check that the page names."""
        named = {case.check for case in self.record.cases}
        named |= {c for each in self.omissions for extent in each.extents for c in extent.checks}
        shipped = {name: CHECKS[name].test.__doc__ or "" for name in CHECKS if name in named}
        return shipped | dict.fromkeys(sorted(named - set(CHECKS)), "A check of the lab's own.")

    @property
    def proofs(self) -> list[str]:
        """That a feature acted: the last of each model and dtype, since the counts grow."""
        passes = self.record.having(Verdict.PASS)
        return list(dict.fromkeys({c.cell: c.proof for c in passes if c.proof}.values()))


def statement_page(target: TargetHistory, history: History) -> str:
    """The target's own name, unless that is unsafe as a file's or another target's too."""
    name = target.name
    namesakes = sum(other.name.lower() == name.lower() for other in history.targets)
    is_safe = _PLAIN_NAME.fullmatch(name) and not _WINDOWS_DEVICE.fullmatch(name)
    return f"statements/{name if is_safe and namesakes == 1 else target.stem}.html"


def statement_file(run: Run, folder: Path) -> Path | None:
    """In the dashboard of a run of one target. None if it could not be written."""
    history = fold([run])
    files = (folder / "dashboard" / statement_page(each, history) for each in history.targets)
    return next(filter(Path.is_file, files), None)


def statement_pages(history: History) -> Iterator[Page]:
    statements = {target: Statement(target) for target in history.targets}
    features: dict[TargetHistory, dict[str, Statement]] = {}
    for target, statement in statements.items():
        if target.plain and (feature := target.origin.target.feature):
            features.setdefault(target.plain, {})[feature] = statement
    for target, statement in statements.items():
        values: dict[str, Any] = {
            "statement": statement,
            "features": dict(sorted(features.get(target, {}).items())),
            "in_full": len(statement.record.cells) <= MOST_CELLS_IN_FULL,
            "base_name": base_name,
            "kl_in_words": kl_in_words,
        }
        yield statement_page(target, history), "statement.html", values
