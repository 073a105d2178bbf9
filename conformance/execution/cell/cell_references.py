"""A cell's references. Those of a quantised cell depend on the model that its target loaded."""

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from conformance.execution.cell.fetching import Fetcher
from conformance.execution.cell.loaded_cell import LoadedCell
from conformance.execution.cell.quantised_baseline import QuantisedBaseline
from conformance.execution.cell.schedule import ReferenceSchedule
from conformance.execution.cell.served_file import Served
from conformance.execution.cell.weights_file import WeightsFile
from conformance.matrix.cells import CellPlan
from conformance.oracle.scheme import decisive_ratios
from conformance.oracle.trace import Expected
from conformance.references import baselines
from conformance.references.baselines import Baseline
from conformance.references.opinions import Opinions
from conformance.references.questions import CHECKPOINTS_OWN, DISTANCES, Question
from conformance.references.service import Answers, Reference, ReferenceService
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.artifacts import Distances
from conformance.worker.protocol.placement import Placement
from conformance.worker.protocol.quantisation import Scheme
from conformance.worker.protocol.watching import ReplayActivations, Replays


class CellReferences:
    """Gets a cell's references, each from the baseline that suits the cell."""

    def __init__(
        self, plan: CellPlan, kinds: list[str], service: ReferenceService, loaded: LoadedCell
    ) -> None:
        # For a cell that computes in plain fp32; execution/cell/fp32.py decides these.
        self.has_fp32_control = self.has_tried_tf32 = False
        self.uses_tf32: bool | None = None
        # For each reference that the running check got: how to get it with another control.
        self.served: list[Callable[[Baseline], Reference]] = []
        self.schedule = ReferenceSchedule(plan, kinds, service)
        self._prepared: Answers | None = None  # with the plain baseline
        self._opinions: Opinions | None = None  # if they were prepared
        self._other_answers: list[tuple[Baseline, Answers]] = []
        self._plan = plan
        self._service = service
        self._fetcher = Fetcher(plan, service, loaded)
        self._file = WeightsFile(self._fetcher)
        self._quantised = QuantisedBaseline(self.schedule, self._fetcher, self._file)

    def settle(self, seen: Placement) -> Placement:
        """Take the scheme of the loaded model, or of a server's file. Raises an Outcome."""
        self._quantised.declared = self._with_its_cache(seen.scheme)
        if found := self.served_file:
            seen = found.placed(seen, self._plan)
        self._quantised.scheme = self._with_its_cache(seen.scheme)
        return replace(seen, scheme=self.scheme)

    @property
    def scheme(self) -> Scheme | None:
        return self._quantised.scheme

    @property
    def why_coarse(self) -> str | None:
        return self._quantised.why_coarse

    @property
    def served_file(self) -> Served | None:
        """None for a cell that can have none. Raises an Outcome."""
        return self._file.served

    @property
    def file_distances(self) -> Distances | None:
        """None if the weights are read from the device, or not at all. Raises WorkerError."""
        return self._file.distances if self.file_name is not None else None

    @property
    def file_name(self) -> str | None:
        """Of the file whose weights are judged in place of the device's. Raises WorkerError."""
        return self._file.name if self.served_file or self.baseline.truth.artifact else None

    @property
    def before_loading(self) -> Answers:
        """The references that need no device, once those that precede the load are among them."""
        if self._prepared is None:
            self._prepared = self._prepare(self.schedule.before_loading)
        return self._prepared

    @property
    def baseline(self) -> Baseline:
        if self.scheme:
            return self._quantised.chosen[0]
        plain = baselines.plain(self._plan)
        return baselines.with_ggml_cache(plain) if self._file.is_known_as_fp32 else plain

    def of(self, kind: str) -> Reference:
        """Raises WorkerError."""
        if kind == "tokenizer":
            answer = self._plain(kind)
        elif self.scheme is None:
            is_plain = kind in CHECKPOINTS_OWN or self.baseline == baselines.plain(self._plan)
            answer = self._plain(kind) if is_plain else None
        elif kind in CHECKPOINTS_OWN:
            answer = self._quantised.coarse.get(kind)
        else:
            answer = self._quantised.chosen[1].get(kind)
        if answer is None:
            answer = self._with(kind, self.baseline)
        if isinstance(answer, WorkerError):
            raise answer
        if kind in (*CHECKPOINTS_OWN, DISTANCES):
            return answer
        return self._serving(answer, partial(self._with, kind))

    def to_questions(self, questions: list[Question]) -> Reference:
        """Raises WorkerError."""
        ask = partial(self._fetcher.answer, questions)
        return self._serving(ask(self.baseline), ask)

    def served_with(self, baseline: Baseline) -> list[Expected]:
        """The running check's paths, with another control. Raises WorkerError."""
        return [path for ask in self.served for part in ask(baseline).parts for path in part.paths]

    def answer(self, question: Question, baseline: Baseline) -> Reference:
        """Raises WorkerError."""
        return self._fetcher.answer([question], baseline)

    def opinions(self) -> Opinions:
        """Raises WorkerError and OwnAnswerUnavailable."""
        return self._opinions or self._fetcher.fetch(partial(self._service.opinions.of, self._plan))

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
            return self._fetcher.fetch(ask, spool)

    @property
    def only_stored(self) -> bool:
        return self._service.only_stored

    @property
    def is_its_own_truth(self) -> bool:
        return self._service.checkpoints.is_its_own_truth(self._plan)

    def distances(self) -> dict[str, float] | None:
        """How far each quantised matrix lies from the checkpoint; None if they cannot be read."""
        if self.file_name is not None:
            return decisive_ratios(self.file_distances) if self.file_distances else None
        if self.scheme is None or self.is_its_own_truth or self.baseline.is_coarse:
            return None
        return self.of(DISTANCES).reply_as(dict)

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

    def _prepare(self, now: list[str]) -> Answers:
        ask = partial(self._service.prepare, self._plan, self.schedule.kinds, now)
        prepared = self._fetcher.fetch(ask)
        self._opinions = prepared.opinions or self._opinions
        return prepared.answers

    def _plain(self, kind: str) -> Reference | WorkerError | None:
        """None if the model's files are lacking, or if a quantised cell has no plain reference."""
        if kind not in (answers := self.before_loading):
            due = [each for each in self.schedule.along_with(kind) if each not in answers]
            answers.update(self._prepare(due))
        return answers.get(kind)

    def _with(self, kind: str, baseline: Baseline) -> Reference:
        """A kind with another baseline than the plain one. Raises WorkerError."""
        known = (each for other, each in self._other_answers if other == baseline and kind in each)
        if (answers := next(known, None)) is None:
            # The cell's own matrices are sent through a pipe for every load.
            due = self.schedule.along_with(kind, loads_slowly=bool(baseline.truth.matrices))
            kinds = [each for each in due if each == kind or each not in CHECKPOINTS_OWN]
            answers = self._fetcher.of_kinds(kinds, baseline)
            self._other_answers.append((baseline, answers))
        if isinstance(answer := answers[kind], WorkerError):
            raise answer
        return answer

    def _with_its_cache(self, scheme: Scheme | None) -> Scheme | None:
        cache = self._plan.target.quantized_cache
        return replace(scheme, kv_cache=cache) if scheme and cache else scheme
