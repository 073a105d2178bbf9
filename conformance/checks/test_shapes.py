"""The `shapes` check."""

from dataclasses import replace
from itertools import cycle, islice

import pytest

from conformance import shipped
from conformance.catalogue import Cost, Reproduction
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.engine_steps import later_steps, require_prefill
from conformance.oracle.forced import judge_forced
from conformance.oracle.stretches import pooled
from conformance.oracle.trace import Expected, Finding, worst
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.results.wording.phrases import some_of
from conformance.worker.protocol.decoding import Generate
from conformance.worker.protocol.truth import ShapePaths, TrueShapes
from conformance.worker.protocol.verdicts import Evidence

BATCHES = (2, 7, 8, 9, 15, 16, 17, 31, 32, 33)
_LENGTHS = (1, 2, *(edge + side for edge in (8, 16, 32, 64, 128, 256) for side in (-1, 0, 1)))
# What a larger shape leaves behind shows most just above an edge, where a tile is nearly all
# padding. So only those sizes are tried again on the way down, and the smallest, which cost little.
_AGAIN = (129, 65, 33, 17, 9, 8, 7, 2, 1)
_LENGTH, _BATCH = "prompt length", "batch size"


def _request(lengths: list[int]) -> TrueShapes:
    return TrueShapes(shipped.fixture("prompts")["long"]["text"], list(_LENGTHS), rows=5, steps=3)


@pytest.mark.conformance_check(
    "shapes",
    order=112,
    reference="shapes",
    request=_request,
    cost=lambda lengths: Cost(tokens=2300, passes=30),
    explain=Reproduction(own_paths=True, pooled=True),
)
def test_shapes(conformance_cell: Cell) -> None:
    """The model is right on both sides of the usual tile sizes, also after larger shapes."""
    cell, trials = conformance_cell, ShapeTrials(conformance_cell)
    reference = cell.reference("shapes")
    truth, paths = reference.reply_as(ShapePaths), pooled(reference.paths)
    prompts, rows = paths[: -truth.rows], paths[-truth.rows :]
    batches = BATCHES if cell.load().takes_batches else ()

    for path in prompts:
        trials.prompt(path)
    require_prefill(cell, cell.state.answers)
    if truth.beyond and not cell.is_engine:
        trials.unjudged(prompts[-1], truth.beyond)
    trials.prompt(rows[0], "after the longest")
    for path in prompts[-2::-1]:
        if len(path.prompt) in _AGAIN:
            trials.prompt(path, "going down", was_prefilled=True)
    for size in batches:
        trials.batch(rows, size)
    for size in batches[-2::-1]:
        if size in _AGAIN:
            trials.batch(rows, size, "going down")

    trials.conclude()
    sizes = f" and batches of up to {batches[-1]}" if batches else ""
    summary = f"Prompts of 1 to {len(prompts[-1].prompt)} tokens{sizes} are within tolerance."
    cell.passed(" ".join([*later_steps(cell), summary]))


class ShapeTrials:
    """Tries every shape even after a mismatch: the pattern of failures points to the kernel."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self._findings: list[Finding] = []
        self._tried: set[tuple[str, int]] = set()
        self._skipped: dict[tuple[str, int], str] = {}  # with the reason
        self._failed: dict[tuple[str, int], str] = {}  # with the occasion of its first failure

    def prompt(self, path: Expected, when: str = "", was_prefilled: bool = False) -> None:
        self._try([path], (_LENGTH, len(path.prompt)), when, was_prefilled)

    def batch(self, rows: list[Expected], size: int, when: str = "") -> None:
        self._try(list(islice(cycle(rows), size)), (_BATCH, size), when)

    def unjudged(self, path: Expected, length: int) -> None:
        """Make a call that has no single right answer, since it may corrupt the later ones."""
        self._cell.ask(Generate(list(islice(cycle(path.prompt), length)), 2))

    def conclude(self) -> None:
        """Raises an Outcome if any shape failed."""
        findings = self._findings
        if skipped := {at: why for at, why in self._skipped.items() if at not in self._tried}:
            shapes = some_of(f"{kind} {size}" for kind, size in sorted(skipped))
            self._cell.leaves_gap(f"Not tested: {shapes}. {next(iter(skipped.values()))}")
        if self._failed:
            first = worst(findings)
            findings = [replace(first, problem=f"{self._failures()} {first.problem}")]
        elif self._cell.state.is_coarse or any(each.evidence for each in findings):
            findings = _as_one(findings)
        self._cell.judge(*findings, evidence=Evidence.LOGITS)

    def _try(
        self, rows: list[Expected], shape: tuple[str, int], when: str, was_prefilled: bool = False
    ) -> None:
        name = f"{shape[0]} {shape[1]}" + (f", {when}" if when else "")
        try:
            answers = self._cell.force(*rows, was_prefilled=was_prefilled)
        except Outcome as outcome:
            if outcome.verdict is Verdict.SKIP and self._tried:  # no text gives these tokens
                self._skipped[shape] = outcome.message
                return
            if outcome.verdict is not Verdict.FAIL or outcome.stage is not Stage.GENERATE:
                raise
            earlier = f" {self._failures()}" if self._failed else ""
            raise replace(outcome, message=f"At {name}: {outcome.message}{earlier}") from None
        self._tried.add(shape)
        for row, (path, answer) in enumerate(zip(rows, answers, strict=True), 1):
            label = f"row {row} at {name}" if len(rows) > 1 else name
            self._findings.append(finding := judge_forced(replace(path, name=label), answer))
            if finding.problem:
                self._failed.setdefault(shape, when)

    def _failures(self) -> str:
        parts = []
        for kind in (_LENGTH, _BATCH):
            sizes = [
                f"{size} ({when})" if when else str(size)
                for (of, size), when in sorted(self._failed.items())
                if of == kind
            ]
            if len(sizes) == sum(of == kind for of, _ in self._tried) > 1:
                parts.append(f"every {kind}")
            elif sizes:
                parts.append(f"{kind} {', '.join(sizes)}")
        return f"Wrong at {' and at '.join(parts)}."


def _as_one(findings: list[Finding]) -> list[Finding]:
    """Count the judged steps over all shapes: with weak evidence, one shape may have none."""
    parts = [each.judged for each in findings if each.judged]
    count, due = sum(each.count for each in parts), sum(each.due for each in parts)
    least = min(parts, key=lambda each: each.count)
    total = Finding(judged=replace(least, subject="the shapes", count=count, due=due))
    return [total, *(replace(each, judged=None) for each in findings)]
