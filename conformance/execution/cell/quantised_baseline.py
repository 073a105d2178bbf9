"""Choose the weights from which a quantised cell's truth and control are made."""

from functools import cached_property

from conformance.execution.cell.cell_matrices import CellMatrices
from conformance.execution.cell.fetching import Fetcher
from conformance.execution.cell.schedule import ReferenceSchedule
from conformance.execution.cell.weights_file import WeightsFile
from conformance.oracle.scheme import is_plainly_rounded
from conformance.references import baselines
from conformance.references.baselines import Baseline
from conformance.references.questions import CHECKPOINTS_OWN, DISTANCES
from conformance.references.service import Answers
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.supervisor.errors import WorkerError, WorkerRefused
from conformance.worker.protocol.quantisation import Scheme
from conformance.worker.protocol.verdicts import Blame, Cause

_Chosen = tuple[Baseline, Answers]


class QuantisedBaseline:
    """The sharpest baseline that the cell's stack and files allow, with its first references."""

    def __init__(self, schedule: ReferenceSchedule, fetcher: Fetcher, file: WeightsFile) -> None:
        self.scheme: Scheme | None = None  # set before a quantised cell asks for references
        self.declared: Scheme | None = None  # before a served file was read
        self.why_coarse: str | None = None
        self._schedule = schedule
        self._fetcher = fetcher
        self._file = file
        self._plan, self._service, self._loaded = fetcher.plan, fetcher.service, fetcher.loaded
        self._decided: _Chosen | Outcome | None = None

    @property
    def chosen(self) -> _Chosen:
        """Raises an Outcome if weights that should be readable are not."""
        if self._decided is None:
            self._decided = self._choose()
            matrices = self._fetcher.matrices
            if matrices and not self._loaded.is_loaded:  # the card was given back
                if "weights" in self._schedule.kinds:
                    self.coarse  # noqa: B018 - computed now, while the card is free anyway
                if not matrices.are_still_loaded():
                    self._fetcher.loads_differ = True
                    self._decided = self._choose()
        if isinstance(self._decided, Outcome):
            raise self._decided
        return self._decided

    @cached_property
    def coarse(self) -> Answers:
        """The reference of `weights`, whatever baseline was chosen."""
        return self._with_the_cells_rounding(self._rounded_to_nearest, ["weights"])[1]

    def _choose(self) -> _Chosen | Outcome:
        assert self.scheme is not None
        plan = self._plan
        kinds = [kind for kind in self._schedule.first if kind not in CHECKPOINTS_OWN]
        if self._service.checkpoints.is_its_own_truth(plan):
            copy = baselines.from_float_copy(self.scheme, self._file.stored.was_misread)
            return self._with_the_cells_rounding(copy, kinds)
        served, distances = self._file.served, self._file.distances
        why = (served and served.why_unread) or "the stack does not show its weights"
        # Where a tool moved rows on purpose, the parent cannot show that a stack misread them.
        # A truth that is made from the file does.
        needs_the_file = distances and (served or not is_plainly_rounded(distances))
        if self.scheme.readable and plan.target.cards == 1 and not needs_the_file:
            if not isinstance(own := self._from_own_weights(self.scheme, kinds), str):
                return own
            why = own
            # Another tool's layers may not run alone, or may hold rotated weights.
            if plan.id.dtype != "native" and not plan.model.artifact:
                message = f"The stack's quantised weights cannot be judged: {why}."
                log = self._loaded.log()
                return Outcome(
                    Verdict.ERROR, Stage.LOAD, message, Cause.UNREADABLE_WEIGHTS, Blame.STACK, log
                )
        if distances:
            from_file = baselines.from_artifact(self.scheme, self._file.artifact)
            return self._with_the_cells_rounding(from_file, kinds)
        self.why_coarse = why
        return self._with_the_cells_rounding(self._rounded_to_nearest, kinds)

    def _from_own_weights(self, scheme: Scheme, kinds: list[str]) -> _Chosen | str:
        """From the matrices that the device holds, or else why they cannot be used."""
        try:
            matrices = self._fetcher.matrices = CellMatrices(self._loaded, scheme.matrices)
        except Outcome as outcome:
            if outcome.cause != Cause.UNREADABLE_WEIGHTS:
                raise
            return outcome.message
        own = baselines.from_own_weights(scheme, matrices.digest, matrices.files)
        own, answers = self._with_the_cells_rounding(own, [DISTANCES, *kinds])
        error = answers[DISTANCES]
        if isinstance(error, WorkerRefused) and error.cause == Cause.UNREADABLE_WEIGHTS:
            return error.message
        return own, answers

    @property
    def _rounded_to_nearest(self) -> Baseline:
        scheme = self.declared or self.scheme
        assert scheme is not None
        return baselines.coarse(scheme)

    def _with_the_cells_rounding(self, baseline: Baseline, kinds: list[str]) -> _Chosen:
        """Add static input scales and declared approximations to the control, and get references.

        A copied store may lack that control. The stricter one without them is then used.
        """
        declared = self._plan.approximations
        scaled = baselines.with_input_scales(baseline, self._file.stored.input_scales)
        full = baselines.approximating(scaled, declared)
        older = baseline if baseline.is_coarse else baselines.approximating(baseline, declared)
        answers = self._fetcher.of_kinds(kinds, full)
        if self._service.only_stored and older != full and _errors(answers):
            stricter = self._fetcher.of_kinds(kinds, older)
            if _errors(stricter) < _errors(answers):  # it may lack a newer check's reference too
                return older, stricter
        return full, answers


def _errors(answers: Answers) -> int:
    return sum(isinstance(answer, WorkerError) for answer in answers.values())
