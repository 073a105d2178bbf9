"""A cell's references. Those of a quantised cell depend on the model that its target loaded."""

import contextlib
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from conformance.execution.cell.cell_matrices import CellMatrices
from conformance.execution.cell.loaded_cell import LoadedCell
from conformance.execution.cell.served_file import Served, find_served
from conformance.matrix.cells import CellPlan
from conformance.oracle.scheme import decisive_ratios
from conformance.oracle.trace import Expected
from conformance.references import baselines
from conformance.references.baselines import Artifact, Baseline
from conformance.references.opinions import Opinions
from conformance.references.questions import CHECKPOINTS_OWN, DISTANCES, Question
from conformance.references.service import Answers, Reference, ReferenceService
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.supervisor.errors import TakesLong, WorkerError, WorkerRefused
from conformance.worker.protocol.artifacts import Distances, MeasureArtifact
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.placement import Placement
from conformance.worker.protocol.quantisation import InspectQuantised, Scheme, StoredQuantisation
from conformance.worker.protocol.verdicts import Blame, Cause
from conformance.worker.protocol.watching import ReplayActivations, Replays

CARD_WAIT_SECONDS = 5.0  # the longest that a card waits for a download or a CPU worker's start
_Result = TypeVar("_Result")


class CellReferences:
    """Gets a cell's references, and chooses the baseline of a quantised cell."""

    def __init__(
        self, plan: CellPlan, kinds: list[str], service: ReferenceService, loaded: LoadedCell
    ) -> None:
        self.scheme: Scheme | None = None  # set before a quantised cell asks for references
        self.why_coarse: str | None = None
        # For a cell that computes in plain fp32; execution/cell/fp32.py decides these.
        self.has_fp32_control = self.has_tried_tf32 = False
        self.uses_tf32: bool | None = None
        # For each reference that the running check got: how to get it with another control.
        self.served: list[Callable[[Baseline], Reference]] = []
        self._other_answers: list[tuple[Baseline, Answers]] = []
        self._plan = plan
        self._kinds = kinds
        self._service = service
        self._loaded = loaded
        self._decided: tuple[Baseline, Answers] | Outcome | None = None
        self._matrices: CellMatrices | None = None
        self._loads_differ = False
        self._found: Served | Outcome | None = None
        self._declared: Scheme | None = None  # before a served file was read

    def settle(self, seen: Placement) -> Placement:
        """Take the scheme of the loaded model, or of a server's file. Raises an Outcome."""
        self._declared = self._with_its_cache(seen.scheme)
        if found := self.served_file:
            seen = found.placed(seen, self._plan)
        self.scheme = self._with_its_cache(seen.scheme)
        return replace(seen, scheme=self.scheme)

    @property
    def served_file(self) -> Served | None:
        """None for a cell that can have none. Raises an Outcome."""
        if self._found is None and self._plan.may_serve_a_file and not self.is_its_own_truth:
            try:
                self._found = find_served(self._plan, self._loaded)
            except Outcome as outcome:
                if outcome.verdict is not Verdict.ERROR or outcome.cause != Cause.BAD_INPUT:
                    raise
                self._found = outcome
        if isinstance(self._found, Outcome):
            raise self._found
        return self._found

    @cached_property
    def file_distances(self) -> Distances | None:
        """How far a served file's tensors lie from the checkpoint's. Raises WorkerError."""
        if not (found := self.served_file) or found.why_unread:
            return None
        measured = Baseline(baselines.of_artifact(self._artifact), None)
        try:
            answer = self.answer(Question(MeasureArtifact(ModelFiles())), measured)
        except WorkerRefused as refusal:
            why = {
                Cause.UNREADABLE_WEIGHTS: refusal.message,
                Cause.NO_REFERENCE: "the store has no reference from it, and none may be computed",
            }
            if refusal.cause not in why:
                raise
            self._found = found.unreadable(why[refusal.cause])
            return None
        return answer.reply_as(Distances)

    @cached_property
    def before_loading(self) -> Answers:
        """The references that can be computed before the target loads the model."""
        return self._fetch(partial(self._service.prepare, self._plan, self._kinds)).answers

    @property
    def baseline(self) -> Baseline:
        if self.scheme:
            return self._quantised[0]
        plain, found = baselines.plain(self._plan), self._found
        is_fp32_file = isinstance(found, Served) and found.file and found.file.float_dtype == "fp32"
        return baselines.with_ggml_cache(plain) if is_fp32_file else plain

    def of(self, kind: str) -> Reference:
        """Raises WorkerError."""
        if kind == "tokenizer":
            answer = self.before_loading.get(kind)
        elif self.scheme is None:
            is_plain = kind in CHECKPOINTS_OWN or self.baseline == baselines.plain(self._plan)
            answer = self.before_loading.get(kind) if is_plain else None
        elif kind in CHECKPOINTS_OWN:
            answer = self._coarse.get(kind)
        else:
            answer = self._quantised[1].get(kind)
        if answer is None:  # a lab's check names no kind in advance
            answer = self._of_kinds([kind], self.baseline)[kind]
        if isinstance(answer, WorkerError):
            raise answer
        if kind in (*CHECKPOINTS_OWN, DISTANCES):
            return answer
        return self._serving(answer, partial(self._with, kind))

    def to_questions(self, questions: list[Question]) -> Reference:
        """Raises WorkerError."""
        ask = partial(self._answer, questions)
        return self._serving(ask(self.baseline), ask)

    def served_with(self, baseline: Baseline) -> list[Expected]:
        """The running check's paths, with another control. Raises WorkerError."""
        return [path for ask in self.served for part in ask(baseline).parts for path in part.paths]

    def answer(self, question: Question, baseline: Baseline) -> Reference:
        """Raises WorkerError."""
        return self._answer([question], baseline)

    def opinions(self) -> Opinions:
        """Raises WorkerError and OwnAnswerUnavailable."""
        return self._fetch(partial(self._service.opinions.of, self._plan))

    def replayed(
        self,
        request: ReplayActivations,
        in_turn: list[Baseline],
        is_enough: Callable[[Baseline, Replays], bool],
    ) -> list[Replays]:
        """Have the reference replay the tensors that the target recorded. Raises WorkerError."""
        with tempfile.TemporaryDirectory() as scratch:
            spool = Path(scratch, "spool")
            ask = partial(self._service.replayed, self._plan, in_turn, request, spool, is_enough)
            return self._fetch(ask, spool)

    @property
    def only_stored(self) -> bool:
        return self._service.only_stored

    @property
    def is_its_own_truth(self) -> bool:
        return self._service.checkpoints.is_its_own_truth(self._plan)

    def distances(self) -> dict[str, float] | None:
        """How far each quantised matrix lies from the checkpoint; None if they cannot be read."""
        if self.served_file:
            return decisive_ratios(self.file_distances) if self.file_distances else None
        if self.scheme is None or self.is_its_own_truth or self.baseline.is_coarse:
            return None
        return self.of(DISTANCES).reply_as(dict)

    def _fetch(self, ask: Callable[[], _Result], spool: Path | None = None) -> _Result:
        """Ask the service without letting it compute. If it must, free the card and ask again.

        What the reference needs from the target is first copied to files: a quantised cell's
        matrices, and the recorded tensors if `spool` is given. Raises WorkerError.
        """
        seconds = CARD_WAIT_SECONDS if self._loaded.holds_cards else math.inf
        with contextlib.suppress(TakesLong), self._service.only_quick_work(seconds):
            return ask()
        if spool:
            self._loaded.save_spool(spool)
        if self._matrices:
            self._matrices.save()
        # If each load gives other weights, only the loaded model matches the reference.
        if not (self._loads_differ and self._loaded.holds_cards):
            self._loaded.give_card_back()
        return ask()

    def _answer(self, questions: list[Question], baseline: Baseline) -> Reference:
        return self._fetch(partial(self._service.answer, self._plan, questions, baseline))

    def _of_kinds(self, kinds: list[str], baseline: Baseline) -> Answers:
        try:
            return self._fetch(partial(self._service.of_kinds, self._plan, kinds, baseline))
        except WorkerError as error:  # the matrices could not be saved
            return dict.fromkeys(kinds, error)

    def _serving(self, usual: Reference, ask: Callable[[Baseline], Reference]) -> Reference:
        self.served.append(ask)
        if self.baseline.control is None:  # does fp32's rounding matter in this model?
            # It does if the reference's own scores differ with and without a KV cache.
            paths = (path for part in usual.parts for path in part.paths)
            self.has_fp32_control |= not all(path.cache_agrees for path in paths)
        if self.has_fp32_control:
            with contextlib.suppress(WorkerError):  # then the usual, narrower limits apply
                return ask(baselines.with_other_kernels(self.baseline))
        return usual

    def _with(self, kind: str, baseline: Baseline) -> Reference:
        """A kind with another baseline. All kinds are computed at once, to load the model once."""
        known = (each for other, each in self._other_answers if other == baseline and kind in each)
        if (answers := next(known, None)) is None:
            kinds = [
                each for each in dict.fromkeys([kind, *self._kinds]) if each not in CHECKPOINTS_OWN
            ]
            answers = self._of_kinds(kinds, baseline)
            self._other_answers.append((baseline, answers))
        if isinstance(answer := answers[kind], WorkerError):
            raise answer
        return answer

    @cached_property
    def _coarse(self) -> Answers:
        return self._with_the_cells_rounding(self._rounded_to_nearest, ["weights"])[1]

    @property
    def _rounded_to_nearest(self) -> Baseline:
        scheme = self._declared or self.scheme
        assert scheme is not None
        return baselines.coarse(scheme)

    @property
    def _artifact(self) -> Artifact:
        """Raises WorkerError."""
        assert self.served_file
        ask = partial(self._service.checkpoints.artifact_at, self._plan, self.served_file.path)
        return self._fetch(ask)

    def _with_its_cache(self, scheme: Scheme | None) -> Scheme | None:
        cache = self._plan.target.quantized_cache
        return replace(scheme, kv_cache=cache) if scheme and cache else scheme

    @property
    def _quantised(self) -> tuple[Baseline, Answers]:
        """Raises an Outcome if weights that should be readable are not."""
        if self._decided is None:
            self._decided = self._from_own_weights()
            if self._matrices and not self._loaded.is_loaded:  # the card was given back
                if "weights" in self._kinds:
                    self._coarse  # noqa: B018 - computed now, while the card is free anyway
                if not self._matrices.are_still_loaded():
                    self._loads_differ = True
                    self._decided = self._from_own_weights()
        if isinstance(self._decided, Outcome):
            raise self._decided
        return self._decided

    def _from_own_weights(self) -> tuple[Baseline, Answers] | Outcome:
        assert self.scheme is not None
        plan, kinds = self._plan, [kind for kind in self._kinds if kind not in CHECKPOINTS_OWN]
        if self.is_its_own_truth:
            copy = baselines.from_float_copy(self.scheme, self._stored.was_misread)
            return self._with_the_cells_rounding(copy, kinds)
        if self.file_distances:
            served = baselines.from_artifact(self.scheme, self._artifact)
            return self._with_the_cells_rounding(served, kinds)
        why = "the stack does not show its weights"
        why = (self.served_file and self.served_file.why_unread) or why
        if self.scheme.readable and plan.target.cards == 1:
            try:
                matrices = self._matrices = CellMatrices(self._loaded, self.scheme.matrices)
            except Outcome as outcome:
                if outcome.cause != Cause.UNREADABLE_WEIGHTS:
                    raise
                why = outcome.message
            else:
                own = baselines.from_own_weights(self.scheme, matrices.digest, matrices.files)
                own, answers = self._with_the_cells_rounding(own, [DISTANCES, *kinds])
                error = answers[DISTANCES]
                if not (
                    isinstance(error, WorkerRefused) and error.cause == Cause.UNREADABLE_WEIGHTS
                ):
                    return own, answers
                why = error.message
            # Another tool's layers may not run alone, or may hold rotated weights.
            if plan.id.dtype != "native" and not plan.model.artifact:
                message = f"The stack's quantised weights cannot be judged: {why}."
                log = self._loaded.log()
                return Outcome(
                    Verdict.ERROR, Stage.LOAD, message, Cause.UNREADABLE_WEIGHTS, Blame.STACK, log
                )
        self.why_coarse = why
        return self._with_the_cells_rounding(self._rounded_to_nearest, kinds)

    @cached_property
    def _stored(self) -> StoredQuantisation:
        if self.served_file and (file := self.served_file.file):
            return StoredQuantisation(input_scales=file.input_scales)
        if self._plan.id.dtype != "native":
            return StoredQuantisation()
        files = self._service.checkpoints.of_target(self._plan).files
        return self._loaded.ask(InspectQuantised(files), Stage.LOAD)

    def _with_the_cells_rounding(
        self, baseline: Baseline, kinds: list[str]
    ) -> tuple[Baseline, Answers]:
        """Add static input scales and declared approximations to the control, and get references.

        A copied store may lack that control. The stricter one without them is then used.
        """
        declared = self._plan.approximations
        scaled = baselines.with_input_scales(baseline, self._stored.input_scales)
        full = baselines.approximating(scaled, declared)
        older = baseline if baseline.is_coarse else baselines.approximating(baseline, declared)
        answers = self._of_kinds(kinds, full)
        if self.only_stored and older != full and _errors(answers):
            stricter = self._of_kinds(kinds, older)
            if _errors(stricter) < _errors(answers):  # it may lack a newer check's reference too
                return older, stricter
        return full, answers


def _errors(answers: Answers) -> int:
    return sum(isinstance(answer, WorkerError) for answer in answers.values())
