"""What a check is given: one model on one target in one dtype."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from conformance.diagnosis.diagnose import diagnose
from conformance.matrix.cells import CellPlan
from conformance.oracle.placement import Placement, judge_placement
from conformance.oracle.trace import Expected, Finding, Observed, worst
from conformance.plugin.detail import detail_of
from conformance.plugin.seat import Seat
from conformance.references.checkpoints import Checkpoint
from conformance.references.library import Library, Reference
from conformance.results.case import Detail, Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.supervisor.trouble import Trouble


@dataclass
class Notes:
    """What the current check has established, for its row of results."""

    stage: Stage = Stage.COMPARE
    tolerance_used: float | None = None
    evidence: str | None = None
    reference_digest: str | None = None
    summary: str = ""
    judged: bool = False
    detail: Detail | None = None


class Cell:
    def __init__(self, plan: CellPlan, kinds: list[str], library: Library, seat: Seat) -> None:
        self.plan = plan
        self.seat = seat
        self.notes = Notes()
        self.model_digest: str | None = None
        self._kinds = kinds
        self._library = library
        self._placement: Finding | None = None

    @cached_property
    def _references(self) -> dict[str, Reference | Trouble]:
        return self._library.references(self.plan, self._kinds)

    def _checkpoint(self) -> Checkpoint:
        try:
            checkpoint = self._library.checkpoints.of_target(self.plan)
        except Trouble as trouble:
            raise diagnose(trouble, Stage.LOAD, Verdict.ERROR) from None
        self.model_digest = checkpoint.digest
        return checkpoint

    def load(self) -> dict[str, Any]:
        """The load report: `missing` weights and the count of `parameters`."""
        files = self._checkpoint().files
        self._references  # noqa: B018 - first, so that the two models are not in memory at once
        return self.seat.load(files)

    def reference(self, kind: str) -> Reference:
        self.load()  # a cell that does not load fails, whether or not it has a reference
        reference = self._references[kind]
        if isinstance(reference, Trouble):
            raise diagnose(reference, Stage.REFERENCE, Verdict.ERROR)
        self.notes.reference_digest = reference.digest
        if reason := reference.facts.get("skip"):
            self.does_not_apply(reason)
        return reference

    def does_not_apply(self, reason: str) -> NoReturn:
        raise Outcome(Verdict.SKIP, Stage.REFERENCE, f"Does not apply: {reason}.")

    def placement(self) -> Finding:
        self.load()
        if self._placement is None:
            seen = Placement.of(self.seat.ask("observe_placement", Stage.GENERATE, {}))
            self._placement = judge_placement(seen, self.plan.id.dtype, self.plan.quantization)
        return self._placement

    def tokenize(self, **inputs: Any) -> dict[str, Any]:
        self.load()
        arguments = {"files": self._checkpoint().files, **inputs}
        report: dict[str, Any] = self.seat.ask("tokenize", Stage.TOKENIZE, arguments)
        return report

    def run(self, operation: str, **arguments: Any) -> Any:
        """Have the model generate. Right numbers from the wrong device must not count."""
        if (placement := self.placement()).problem:
            self.judge(placement, stage=Stage.LOAD)
        return self.seat.ask(operation, Stage.GENERATE, arguments)

    def force(self, *paths: Expected, steps: int | None = None) -> list[Observed]:
        """Decode along the paths, as one batch."""
        replies = self.run("force", paths=[path.request(steps) for path in paths])
        return [Observed.of(reply) for reply in replies]

    def judge(
        self, *findings: Finding, evidence: str | None = None, stage: Stage = Stage.COMPARE
    ) -> None:
        """End the case as a failure if any finding has a problem."""
        finding, notes = worst(list(findings)), self.notes
        notes.stage, notes.evidence, notes.judged = stage, evidence or notes.evidence, True
        if finding.problem:
            notes.tolerance_used = finding.tolerance_used
            blame = finding.blame or self._suspect(finding)
            log = self.seat.log()
            notes.detail = detail_of(finding.exhibit, self.seat) if finding.exhibit else None
            raise Outcome(Verdict.FAIL, stage, finding.problem, finding.cause, blame, log)
        if finding.tolerance_used is not None:
            notes.tolerance_used = max(notes.tolerance_used or 0.0, finding.tolerance_used)

    def passed(self, summary: str) -> None:
        """Say in one sentence what the pass rests on."""
        self.notes.summary = summary

    def start_afresh(self, requests: int) -> None:
        self.seat.start_afresh(requests)
        self.notes, self._placement = Notes(), None

    def _suspect(self, finding: Finding) -> str:
        if finding.cause == "fallback":
            return "stack"
        # With stock torch, the device is all that differs from the reference.
        return "unknown" if self.plan.target.kind == "cpu" else "device"
