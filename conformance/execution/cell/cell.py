"""What a check is given: one model on one target in one dtype.

docs/extending.md lists the part that a lab's own checks may rely on.
"""

from dataclasses import dataclass, field, replace
from typing import NoReturn

from conformance.diagnosis.diagnose import diagnose, line_at_fault, suspect
from conformance.diagnosis.frames import frames_in
from conformance.execution.cell.cell_references import CellReferences
from conformance.execution.cell.detail import detail_of
from conformance.execution.cell.inputs import CheckInputs, state_cut_text, state_cuts
from conformance.execution.cell.loaded_cell import LoadedCell
from conformance.execution.record.privacy import withheld
from conformance.matrix.cells import CellPlan
from conformance.oracle.evidence import why_no_test
from conformance.oracle.forced import judge_forced
from conformance.oracle.placement import judge_placement, unaccepted
from conformance.oracle.scheme import judge_weights
from conformance.oracle.trace import Expected, Finding, Judged, worst
from conformance.references.checkpoints import Checkpoint
from conformance.references.questions import CHECKPOINTS_OWN, PROMPTS, Question, continuing
from conformance.references.service import Reference, ReferenceService
from conformance.results.case import EVIDENCE, Detail, Stage, Verdict
from conformance.results.inner_errors import ModuleError, OperatorError
from conformance.results.outcome import Outcome
from conformance.results.quality import Quality
from conformance.results.wording.phrases import some_of
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.decoding import Complete, Force, Observed
from conformance.worker.protocol.frames import Reply, Request
from conformance.worker.protocol.loading import LoadReport, ModelKind
from conformance.worker.protocol.placement import (
    Compilations,
    ObservePlacement,
    Placement,
    TakeTiming,
    Timing,
)
from conformance.worker.protocol.records import Messages
from conformance.worker.protocol.tokenizer import Tokenize, TokenizerReport
from conformance.worker.protocol.truth import Truth
from conformance.worker.protocol.verdicts import Blame, Cause, Evidence
from conformance.worker.protocol.watching import RecordActivations, WatchLastBlock, WatchOperators

_CUT_GRAPHS = (WatchOperators, RecordActivations, WatchLastBlock)  # what these compile is our doing
DAMAGE_ADVICE = (
    "A broken stack would give such scores too. The checkpoint is probably damaged: download or "
    "copy it again."
)


@dataclass
class CheckState:
    """What the current check has established, for its row of results."""

    stage: Stage = Stage.COMPARE
    tolerance_used: float | None = None
    evidence: Evidence | None = None
    is_coarse: bool = False
    reference_digest: str | None = None
    summary: str = ""
    gaps: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # for the message, whatever the verdict
    findings: list[Finding] = field(default_factory=list)
    answers: list[Observed] = field(default_factory=list)  # of an engine, to forced paths
    detail: Detail | None = None
    operators: list[OperatorError] = field(default_factory=list)
    layers: list[ModuleError] = field(default_factory=list)
    compilations: Compilations | None = None
    timing: Timing | None = None
    kl: float | None = None
    top1_agreement: float | None = None
    quality: Quality | None = None


class Cell:
    """One model on one target in one dtype, with the operations that checks use."""

    seen_placement: Placement  # once `placement` has been called

    def __init__(
        self, plan: CellPlan, kinds: list[str], service: ReferenceService, loaded: LoadedCell
    ) -> None:
        self.id = plan.id
        self.plan = plan
        self.loaded = loaded
        self.state = CheckState()
        self.model_digest: str | None = None
        self.references = CellReferences(plan, kinds, service, loaded)
        self.service = service
        self._placed: tuple[int, str | None] | None = None  # the load that was seen, and its card

    def paths(self, *texts: str) -> list[Expected]:
        """The reference's continuation of each text; with none, of the matrix's prompts."""
        if not texts:
            inputs = CheckInputs(self, PROMPTS)
            return inputs.shipped.paths + inputs.further_paths
        questions = [continuing(text, f"text {at}") for at, text in enumerate(texts, 1)]
        paths = [path for part in self.answers(questions) for path in part.paths]
        state_cuts(self, paths)
        return paths

    def answers(self, questions: list[Question]) -> list[Reference]:
        """References that no check's marker names in advance."""
        self.require_good_weights()
        try:
            answer = self.references.to_questions(questions)
        except WorkerError as error:
            raise no_reference(error) from None
        return self._recorded(answer).parts

    def compare(self, *paths: Expected) -> None:
        """Fail unless the device, forced along each path, stays within rounding of the truth."""
        self.judge(
            *(judge_forced(path, *self.force(path)) for path in paths), evidence=Evidence.LOGITS
        )
        if self.plan.model.layers:
            self._judge_last_block(paths)

    def complete(self, text: str, max_new_tokens: int = 32) -> str:
        """The device's greedy continuation of the text."""
        reply = self.ask(Complete(text, max_new_tokens))
        state_cut_text(self, text, max_new_tokens)
        self.judge(Finding(judged=Judged("the model", 1, 1, "reply")), evidence=Evidence.TEXT)
        return reply

    def passed(self, summary: str) -> None:
        """Say in one sentence what the pass rests on."""
        self.state.summary = summary

    def leaves_gap(self, sentence: str) -> None:
        """Say what the check should cover and could not. A pass is then shown as weak."""
        if sentence not in self.state.gaps:
            self.state.gaps.append(sentence)

    def does_not_apply(self, reason: str) -> NoReturn:
        raise Outcome.does_not_apply(Stage.REFERENCE, reason)

    def load(self) -> LoadReport:
        self.references.before_loading  # noqa: B018 - first, so only one model is in memory
        return self.loaded.load(self.checkpoint().files)

    @property
    def is_engine(self) -> bool:
        return self.plan.target.declaration.is_engine

    @property
    def usual_medium(self) -> str | None:
        """What the model gets with each of the shipped prompts, besides or in place of text."""
        return {ModelKind.IMAGE: "image", ModelKind.SPEECH: "audio"}.get(self.load().kind)

    @property
    def is_text_only(self) -> bool:
        """Whether it is a plain decoder, whose prompts can be cut or continued at any token."""
        return self.load().kind is ModelKind.TEXT

    def checkpoint(self) -> Checkpoint:
        try:
            checkpoint = self.service.checkpoints.of_target(self.plan)
        except WorkerError as error:
            raise diagnose(error, Stage.LOAD, Verdict.ERROR) from None
        self.model_digest = checkpoint.digest
        return checkpoint

    def reference(self, kind: str) -> Reference:
        self.load()  # a cell that does not load fails, whether or not it has a reference
        if kind not in CHECKPOINTS_OWN:
            self.require_good_weights()
        try:
            reference = self._recorded(self.references.of(kind))
        except WorkerError as error:
            raise no_reference(error) from None
        if isinstance(reference.reply, Truth) and reference.reply.skip:
            self.does_not_apply(reference.reply.skip)
        return reference

    def placement(self) -> Finding:
        """Of the model as a whole. Each load is observed anew, as it may be on another card."""
        self.load()
        earlier, card = self._placed, self.loaded.card
        if earlier is None or earlier[0] != self.loaded.loads:
            if earlier and earlier[1] != card:
                self._remark(f"The model was loaded again, on {card} after {earlier[1]}.")
            self.seen_placement = self.references.settle(self._generating(ObservePlacement()))
            self._placed = self.loaded.loads, card
        wanted, accepted = self.plan.quantization, self.plan.target.accepted_fallbacks
        return judge_placement(self.seen_placement, self.id.dtype, wanted, accepted)

    def weights(self) -> Finding | None:
        """Whether the quantised weights are near the checkpoint's; None if they cannot be read."""
        self.require_placement()
        try:
            distances = self.references.distances()
        except WorkerError as error:
            raise no_reference(error) from None
        return None if distances is None else judge_weights(distances, self.references.file_name)

    def tokenize(
        self,
        texts: dict[str, str],
        messages: Messages,
        true_ids: dict[str, list[int]] | None = None,
    ) -> TokenizerReport:
        self.load()
        request = Tokenize(self.checkpoint().files, texts, messages, true_ids)
        return self.loaded.ask(request, Stage.TOKENIZE)

    def ask(self, request: Request[Reply], private: bool = False) -> Reply:
        """Put a request to the model, which must be loaded and run where it should."""
        self.require_placement()
        try:
            return self._generating(request)
        except Outcome as outcome:
            raise (withheld(outcome) if private else outcome) from None

    def force(
        self, *paths: Expected, steps: int | None = None, was_prefilled: bool = False
    ) -> list[Observed]:
        """Decode along the paths, as one batch."""
        private = any(path.private for path in paths)
        asked = [replace(path.request(steps), was_prefilled=was_prefilled) for path in paths]
        answers = self.ask(Force(asked), private)
        self.state.answers += answers if self.is_engine else []
        for gap in (gap for answer in answers for gap in answer.gaps):
            self.leaves_gap(gap)
        return answers

    def judge(
        self, *findings: Finding, evidence: Evidence | None = None, stage: Stage = Stage.COMPARE
    ) -> None:
        """End the case as a failure if any finding has a problem."""
        finding, state = worst([Finding(), *findings]), self.state
        state.stage = stage
        state.findings += findings
        # Record the weakest evidence that any part of the verdict rests on.
        grounds = [evidence, state.evidence, *(each.evidence for each in findings)]
        grounds.append(Evidence.COARSE if evidence and state.is_coarse else None)
        state.evidence = max(filter(None, grounds), key=EVIDENCE.index, default=None)
        if finding.problem:
            state.tolerance_used = finding.tolerance_used
            blame = finding.blame or suspect(finding.cause, self.plan.target)
            log = self.loaded.log()
            line = line_at_fault(frames_in(log), blame) if stage is Stage.TOKENIZE else None
            state.detail = detail_of(finding.detail, self.loaded) if finding.detail else None
            raise Outcome(
                Verdict.FAIL, stage, finding.problem, finding.cause, blame, log, None, line
            )
        if finding.tolerance_used is not None:
            state.tolerance_used = max(state.tolerance_used or 0.0, finding.tolerance_used)

    def record_speed(self) -> None:
        """Of the free generations so far. The figures have no part in the verdict."""
        self.state.timing = self.loaded.ask(TakeTiming(), Stage.GENERATE)

    def start_afresh(self, requests: int) -> None:
        self.loaded.start_afresh(requests)
        self.state, self._placed = CheckState(), None

    def require_placement(self) -> None:
        """Right numbers from the wrong device must not count. A few operators there are stated."""
        if (placement := self.placement()).problem:
            self.judge(placement, stage=Stage.LOAD)
        accepted = self.plan.target.accepted_fallbacks
        if names := some_of(unaccepted(self.seen_placement.cpu_operators, accepted)):
            self._remark(f"The device left {names} to the CPU, which fails `placement`.")
            self.leaves_gap(f"The device's own kernels were not judged for {names}.")

    def require_good_weights(self) -> None:
        """Fail on bad quantised weights first: a reference made from them would hide the fault."""
        if self.plan.is_quantised and (weights := self.weights()) and weights.problem:
            self.judge(weights)
        if self.plan.may_serve_a_file:
            self.placement()
            served = self.references.served_file
            for sentence in served.remarks(self.plan.is_quantised) if served else ():
                self._remark(sentence)

    def _judge_last_block(self, paths: tuple[Expected, ...]) -> None:
        """In the whole model, the next block would carry a NaN from any position to the scores."""
        for path in paths:
            seen = None
            if self.load().shows_layers:
                seen = self.ask(WatchLastBlock(path.request(1)), path.private)
            if seen is None:
                self.leaves_gap(
                    "The stack does not show the last kept block, so an overflow there is seen "
                    "only at the decoded positions. To judge that block, raise `layers` by one."
                )
            elif not seen.is_finite:
                problem = (
                    f"On {path.name}, {seen.name} gives NaN or infinity within the prompt. It is "
                    "the last kept block; in the whole model, the next one would spoil every score."
                )
                self.judge(Finding(problem, cause=Cause.NON_FINITE))

    def _remark(self, sentence: str) -> None:
        if sentence not in self.state.remarks:
            self.state.remarks.append(sentence)

    def _generating(self, request: Request[Reply]) -> Reply:
        reply = self.loaded.ask(request, Stage.GENERATE)
        found = self.loaded.compilations
        if found and not isinstance(request, _CUT_GRAPHS):
            self.state.compilations = found.or_larger(self.state.compilations)
        return reply

    def _recorded(self, reference: Reference) -> Reference:
        self.state.reference_digest = reference.digest
        self.state.is_coarse |= self.references.why_coarse is not None
        if why := why_no_test([path for part in reference.parts for path in part.paths]):
            cause, blame = Cause.NO_EVIDENCE, Blame.MODEL
            raise Outcome(Verdict.ERROR, Stage.REFERENCE, why, cause, blame, advice=DAMAGE_ADVICE)
        return reference


def no_reference(error: WorkerError) -> Outcome:
    outcome = diagnose(error, Stage.REFERENCE, Verdict.ERROR)
    return withheld(outcome) if error.is_private else outcome
