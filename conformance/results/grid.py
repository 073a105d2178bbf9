"""Cases rolled up into cells, and cells into a model × dtype grid for each target."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from conformance.results.case import EVIDENCE, Case, Stage, Verdict
from conformance.results.opinions import has_one_opinion, software_differs
from conformance.results.weakness import device_evidence, why_weak
from conformance.results.wording.phrases import some_of
from conformance.worker.protocol.dtypes import FLOAT_DTYPES
from conformance.worker.protocol.verdicts import Evidence

_BEST_TO_WORST = list(Verdict)
_COLUMN_ORDER = {dtype: at for at, dtype in enumerate(FLOAT_DTYPES)}
_WHY_WEAK = {
    Evidence.COARSE: "with wider limits",
    Evidence.TOKENS: "only tokens compared",
    Evidence.TEXT: "only text compared",
    None: "no answer compared",
}


@dataclass
class CellSummary:
    """The cases of one cell, and their overall verdict."""

    cases: list[Case] = field(default_factory=list)

    @property
    def worst(self) -> Case:
        """The earliest case with the worst verdict: later ones often only follow from it.

        `software` runs late, but a difference that it finds explains earlier wrong answers too.
        """
        first = max(self.cases, key=lambda case: _BEST_TO_WORST.index(case.verdict))
        if first.verdict is not Verdict.FAIL or first.stage is Stage.LOAD:
            return first
        return next(filter(software_differs, self.cases), first)

    @property
    def verdict(self) -> Verdict:
        return self.worst.verdict

    @property
    def red(self) -> list[Case]:
        return [case for case in self.cases if case.verdict.is_red]

    @property
    def passed(self) -> int:
        return sum(case.verdict is Verdict.PASS for case in self.cases)

    @property
    def count(self) -> int:
        """How many of the cases have the cell's verdict."""
        return [case.verdict for case in self.cases].count(self.verdict)

    @property
    def tolerance_used(self) -> float | None:
        used = (case.tolerance_used for case in self.cases)
        return max((share for share in used if share is not None), default=None)

    @property
    def shown_share(self) -> float | None:
        """The tolerance used by the check that a page names, or the largest if the cell passes."""
        return self.tolerance_used if self.verdict is Verdict.PASS else self.worst.tolerance_used

    @property
    def closest_pass(self) -> Case | None:
        """The pass that used the most of its tolerance, if any has such a figure."""
        passes = (c for c in self.cases if c.verdict is Verdict.PASS and c.tolerance_used)
        return max(passes, key=lambda case: case.tolerance_used or 0.0, default=None)

    @property
    def not_passing(self) -> list[Case]:
        """The cases that are red or known."""
        return [case for case in self.cases if case.verdict not in (Verdict.PASS, Verdict.SKIP)]

    @property
    def _best_evidence(self) -> Evidence | None:
        found = set(map(device_evidence, self.cases))
        return next((evidence for evidence in EVIDENCE if evidence in found), None)

    @property
    def weak_passes(self) -> dict[str, str]:
        """Why each weak pass is weak, by its check."""
        has_logits = self._best_evidence is Evidence.LOGITS
        return {case.check: why for case in self.cases if (why := why_weak(case, has_logits))}

    @property
    def weakness(self) -> str | None:
        """Why the cell's pass is worth less than it looks, in a few words."""
        if self.verdict is not Verdict.PASS:
            return None
        if (best := self._best_evidence) is not Evidence.LOGITS:
            return f"weak, {_WHY_WEAK[best]}"
        return f"weak in {some_of(checks)}" if (checks := self.weak_passes) else None

    @property
    def why_weak(self) -> str:
        """Each reason why the cell is weak, once, after the checks to which it applies."""
        checks: dict[str, list[str]] = {}
        for check, why in self.weak_passes.items():
            checks.setdefault(why, []).append(check)
        sentences = [f"{some_of(names)}: {why}" for why, names in checks.items()]
        if self._best_evidence is None:
            sentences.insert(0, "No check compared the device's answer with the reference.")
        return " ".join(sentences)

    @property
    def loss(self) -> Case | None:
        """The case that measured what quantising loses."""
        return next(filter(has_loss, self.cases), None)

    @property
    def has_one_opinion(self) -> bool:
        return any(map(has_one_opinion, self.cases))


@dataclass
class Grid:
    """One target's cells, with a row for each model and a column for each dtype."""

    dtypes: list[str] = field(default_factory=list)
    rows: dict[str, dict[str, CellSummary]] = field(default_factory=dict)

    @property
    def cells(self) -> list[CellSummary]:
        return [cell for row in self.rows.values() for cell in row.values()]


def grids_by_target(cases: Iterable[Case]) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    for case in cases:
        grid = grids.setdefault(case.target, Grid())
        if case.dtype not in grid.dtypes:
            grid.dtypes.append(case.dtype)
            grid.dtypes.sort(key=lambda dtype: _COLUMN_ORDER.get(dtype, len(_COLUMN_ORDER)))
        row = grid.rows.setdefault(case.model, {})
        row.setdefault(case.dtype, CellSummary()).cases.append(case)
    return grids


def has_loss(case: Case) -> bool:
    return (case.kl, case.top1_agreement, case.quality) != (None, None, None)


def reached_a_device(cases: Iterable[Case]) -> bool:
    return any(case.verdict in (Verdict.PASS, Verdict.KNOWN, Verdict.FAIL) for case in cases)
