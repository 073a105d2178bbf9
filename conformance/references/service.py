"""Answer a cell's questions from the store, and have a worker compute what is not there."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from conformance.matrix.cells import CellPlan
from conformance.oracle.tolerance import expected_from
from conformance.oracle.trace import Expected
from conformance.references import baselines
from conformance.references.baselines import Baseline, ModelVariant
from conformance.references.checkpoints import Checkpoints, has_other_source
from conformance.references.computer import ReferenceComputer
from conformance.references.cpu_workers import CpuWorkers
from conformance.references.digests import digest_of
from conformance.references.lookup import Key, ReferenceLookup
from conformance.references.miniatures import Miniatures
from conformance.references.opinions import Opinions, OwnAnswerUnavailable, Replies, SecondOpinions
from conformance.references.parents import with_the_parent
from conformance.references.questions import CHECKPOINTS_OWN, SOFTWARE, Question, questions
from conformance.references.trusted import TrustedAnswers
from conformance.results.wording.phrases import counted
from conformance.supervisor.errors import WorkerError, WorkerRefused
from conformance.supervisor.file_transfer import send_file
from conformance.worker.protocol.frames import Call, ModelRequest, Part, Reply, Request
from conformance.worker.protocol.hosts import SPOOL_FILE
from conformance.worker.protocol.records import from_plain, to_plain
from conformance.worker.protocol.truth import Control, InSharedPasses, Truth, TryOut
from conformance.worker.protocol.watching import ReplayActivations, Replays


@dataclass(frozen=True)
class Reference:
    """A worker's reply to a question, and its paths with their controls."""

    digest: str
    paths: list[Expected]
    reply: object
    own: tuple["Reference", ...] = ()  # for each of the lab's own inputs

    @property
    def parts(self) -> list["Reference"]:
        return [self, *self.own]

    def reply_as(self, kind: type[Reply]) -> Reply:
        assert isinstance(self.reply, kind)
        return self.reply


class ServedReference(NamedTuple):
    """A reference or a control that was handed out."""

    digest: str
    is_new: bool
    computer: str  # the software and the processor that computed it


class _WantedEntry(NamedTuple):
    """An entry of the store, and the request that computes it."""

    key: Key
    what: str
    request: Request[Any]


_AT_ONCE = 16  # requests that a streamed model computes in the same passes over its weights
Answers = dict[str, Reference | WorkerError]  # by kind


class Prepared(NamedTuple):
    """The references of a cell that need no device, and what went wrong in getting them."""

    answers: Answers
    errors: list[WorkerError]
    opinions: Opinions | None = None


class ReferenceService:
    """Gives cells their references. With `only_stored` it computes none."""

    def __init__(
        self,
        cache: Path,
        progress: Callable[[str], None],
        warn: Callable[[str], None],
        on_served: Callable[[ServedReference], None] = lambda served: None,
        only_stored: bool = False,
    ) -> None:
        self._workers = workers = CpuWorkers(progress, cache)
        miniatures = Miniatures(cache, workers, warn, any_builder=only_stored)
        self.checkpoints = checkpoints = Checkpoints(cache, workers, miniatures)
        self.computer = ReferenceComputer(cache, workers, checkpoints)
        self.lookup = ReferenceLookup(cache, checkpoints, self.computer.software, warn, only_stored)
        self.listings = workers.listings
        self.opinions = SecondOpinions(
            self.lookup, TrustedAnswers(cache), self._truths, only_stored
        )
        self._on_served = on_served
        self.only_stored = only_stored
        self.only_quick_work = workers.only_quick_work

    def prepare(
        self,
        cell: CellPlan,
        kinds: list[str],
        now: list[str] | None = None,
        is_for_copying: bool = False,
    ) -> Prepared:
        """Get the cell's files, and its references that need no device: all, or those of `now`.

        A store that `is_for_copying` also gets fp32's control, which a run computes only if needed.
        """
        try:
            self.checkpoints.of_target(cell)
        except WorkerError as error:
            self._workers.end_slurm_jobs()
            return Prepared({}, [error])
        if SOFTWARE in kinds:
            self.opinions.meet(cell)
        kinds = kinds if now is None else now
        plain = baselines.plain(cell)
        possible = [kind for kind in kinds if kind in CHECKPOINTS_OWN or not cell.is_quantised]
        answers = self.of_kinds(cell, possible, plain)
        found = list(answers.values())
        if is_for_copying and not (plain.control or cell.is_quantised):
            judged = [kind for kind in kinds if kind not in CHECKPOINTS_OWN]
            found += self.of_kinds(cell, judged, baselines.with_other_kernels(plain)).values()
        errors = [answer for answer in found if isinstance(answer, WorkerError)]
        if SOFTWARE in kinds:
            try:
                with contextlib.suppress(OwnAnswerUnavailable):  # the check reports it
                    return Prepared(answers, errors, self.opinions.of(cell))
            except WorkerError as error:
                errors.append(error)
        return Prepared(answers, errors)

    def of_kinds(self, cell: CellPlan, kinds: Iterable[str], baseline: Baseline) -> Answers:
        return self._answers(cell, {kind: questions(kind, cell) for kind in kinds}, baseline)

    def answer(self, cell: CellPlan, asked: list[Question], baseline: Baseline) -> Reference:
        """Raises WorkerError."""
        answer = self._answers(cell, {"prompts": asked}, baseline)["prompts"]
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def replayed(
        self,
        cell: CellPlan,
        in_turn: list[Baseline],
        request: ReplayActivations,
        recording: Path,
        is_enough: Callable[[Baseline, Replays], bool],
    ) -> list[Replays]:
        """Replay a device's recorded tensors with each baseline in turn, until one `is_enough`.

        The baselines share one truth. Results are stored under the recording's digest, and the
        file `recording` is read only if one is missing. Raises WorkerError.
        """
        compute = partial(self.computer.compute, cell, "the reference for `layers`")
        found, device = [], None
        with contextlib.ExitStack() as working:
            for baseline in in_turn:
                key = self.lookup.replay_key(cell, baseline, request)
                if entry := self.lookup.find(cell, key):
                    replays: Replays = from_plain(Replays, entry.value)
                else:
                    if device is None:
                        working.enter_context(self.computer.working_on(cell))
                        self.computer.lock_model(cell)
                        send_file(recording, SPOOL_FILE, partial(compute, baseline.truth))
                        device = compute(baseline.truth, request)
                    again = replace(request, is_control=True, kv_cache=baseline.kv_cache)
                    control = compute(baseline.control, again) if baseline.control else None
                    replays = Replays(device, control)
                    self.lookup.keep(cell, key, replays, f"layers of {cell.id.model}")
                found.append(replays)
                if is_enough(baseline, replays):
                    break
        return found

    def trial(self, cell: CellPlan) -> WorkerError | None:
        """What goes wrong when stock transformers runs the model on the CPU."""
        if has_other_source(cell):
            return WorkerRefused("The reference is another checkpoint.")
        try:
            self.answer(cell, [Question(TryOut())], Baseline(baselines.CHECKPOINT, None))
        except WorkerError as error:
            return error
        return None

    def close(self) -> None:
        self._workers.close()

    def _truths(self, cell: CellPlan, kinds: list[str], baseline: Baseline) -> Replies:
        answers = self.of_kinds(cell, kinds, baseline)
        return {
            kind: found
            if isinstance(found, WorkerError)
            else [(part.reply, part.paths) for part in found.parts]
            for kind, found in answers.items()
        }

    def _answers(
        self, cell: CellPlan, wanted: dict[str, list[Question]], baseline: Baseline
    ) -> Answers:
        """All truths first, then all controls, so that the model is loaded at most twice."""
        truths: dict[str, list[tuple[Question, str, object]]] = {}
        with self.computer.working_on(cell):
            wanted, answers = self._parent_first(cell, baseline, wanted)
            self._in_shared_passes(
                cell, baseline.truth, self._truth_entries(cell, baseline, wanted)
            )
            for kind, asked in wanted.items():
                try:
                    truths[kind] = [(q, *self._truth(cell, baseline, kind, q)) for q in asked]
                except WorkerError as error:
                    answers[kind] = error
            if baseline.control and not baseline.kv_cache:  # a cache's rounding hits all threads
                controls = (
                    self._control_entry(cell, baseline, kind, digest, reply)
                    for kind, entries in truths.items()
                    for _, digest, reply in entries
                )
                self._in_shared_passes(cell, baseline.control, filter(None, controls))
            for kind, entries in truths.items():
                try:
                    first, *own = (self._with_control(cell, baseline, kind, *e) for e in entries)
                except WorkerError as error:
                    answers[kind] = error
                    continue
                digest = digest_of([part.digest for part in (first, *own)]) if own else first.digest
                answers[kind] = replace(first, digest=digest, own=tuple(own))
        return answers

    def _parent_first(
        self, cell: CellPlan, baseline: Baseline, wanted: dict[str, list[Question]]
    ) -> tuple[dict[str, list[Question]], Answers]:
        """The questions, once the float parent has done its part, and the kinds where it failed."""
        computer = None if self.only_stored else self.computer
        ask = partial(with_the_parent, cell, baseline.truth, self.lookup, computer)
        ready: dict[str, list[Question]] = {}
        failed: Answers = {}
        for kind, asked in wanted.items():
            try:
                ready[kind] = [ask(each, self.checkpoints) for each in asked]
            except WorkerError as error:
                failed[kind] = error
        return ready, failed

    def _truth_entries(
        self, cell: CellPlan, baseline: Baseline, wanted: dict[str, list[Question]]
    ) -> Iterator[_WantedEntry]:
        for kind, questions_of_kind in wanted.items():
            for asked in questions_of_kind:
                key = self.lookup.truth_key(cell, baseline.truth, asked.request)
                yield _WantedEntry(key, f"{kind} reference", asked.request)

    def _control_entry(
        self, cell: CellPlan, baseline: Baseline, kind: str, digest: str, truth: object
    ) -> _WantedEntry | None:
        if not (isinstance(truth, Truth) and truth.paths and baseline.control):
            return None
        request = Control(truth.paths, baseline.kv_cache)
        key = self.lookup.control_key(digest, baseline.control, request)
        return _WantedEntry(key, f"{cell.id.dtype} control for {kind}", request)

    def _in_shared_passes(
        self, cell: CellPlan, variant: ModelVariant, due: Iterable[_WantedEntry]
    ) -> None:
        """Have a streamed model compute the missing entries together, to read its weights less.

        An entry that fails here is later computed alone, and the error is reported then.
        """

        def missing(among: Iterable[_WantedEntry]) -> list[_WantedEntry]:
            found = {d.key: d for d in among if isinstance(d.request, ModelRequest)}
            return [each for key, each in found.items() if self.lookup.find(cell, key) is None]

        def keep(batch: list[_WantedEntry], part: Part) -> None:
            key, what, _ = batch[part.index]
            entry = self.lookup.keep(cell, key, part.reply, f"{what} of {cell.id.model}")
            self._on_served(ServedReference(entry.digest, True, str(entry.computer)))

        with contextlib.suppress(WorkerError):
            if self.only_stored or len(left := missing(due)) < 2:
                return
            if self.computer.fits_whole(cell):  # so that no lock is awaited only to learn this
                return
            self.computer.lock_model(cell)
            left = missing(left) if self.computer.streams(cell) else []
            for batch in (left[at : at + _AT_ONCE] for at in range(0, len(left), _AT_ONCE)):
                calls = [Call(d.request.operation, to_plain(d.request), 0) for d in batch]
                what = counted(len(batch), "reference" if variant.dtype == "fp32" else "control")
                self.computer.compute(
                    cell, what, variant, InSharedPasses(calls), partial(keep, batch)
                )

    def _truth(
        self, cell: CellPlan, baseline: Baseline, kind: str, asked: Question
    ) -> tuple[str, object]:
        with _naming(asked):
            (due,) = self._truth_entries(cell, baseline, {kind: [asked]})
            digest, reply = self._reply(cell, baseline.truth, *due)
        return digest, asked.with_own_medium(reply)

    def _with_control(
        self,
        cell: CellPlan,
        baseline: Baseline,
        kind: str,
        asked: Question,
        digest: str,
        reply: Any,
    ) -> Reference:
        dtype, paths = cell.id.dtype, reply.paths if isinstance(reply, Truth) else []
        controls, rounded, is_fp32 = None, cell.target.quantized_cache, baseline.is_fp32_control
        with _naming(asked):
            if baseline.control and (
                due := self._control_entry(cell, baseline, kind, digest, reply)
            ):
                _, controls = self._reply(cell, baseline.control, *due)
        expected = [
            replace(
                expected_from(path, dtype, controls[at] if controls else None, is_fp32),
                dtype=f"{dtype} with an {rounded} cache" if rounded else dtype,
                name=asked.name or path.name,
                private=asked.private,
                is_coarse=baseline.is_coarse,
            )
            for at, path in enumerate(paths)
        ]
        return Reference(digest, expected, reply)

    def _reply(
        self, cell: CellPlan, variant: ModelVariant, key: Key, what: str, request: Request[Reply]
    ) -> tuple[str, Reply]:
        """The digest of the store's entry, and the reply, which is computed if it is missing."""
        entry, label = self.lookup.find(cell, key), f"{what} of {cell.id.model}"
        if entry is None and self.only_stored:
            raise self.lookup.missing(cell, key, label)
        is_new = False
        if entry is None:
            find = partial(self.lookup.find, cell, key)
            with self.computer.turn_for(cell, key.digest, find) as entry:
                if entry is None:
                    with self.computer.failing_once(cell, key.digest):
                        reply = self.computer.compute(cell, f"the {what}", variant, request)
                    entry, is_new = self.lookup.keep(cell, key, reply, label), True
        self._on_served(ServedReference(entry.digest, is_new, str(entry.computer)))
        return entry.digest, from_plain(request.reply_type, entry.value)


@contextlib.contextmanager
def _naming(asked: Question) -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        if asked.name is None:
            raise
        message = f"{error.message} ({asked.name})"
        raise replace(error, message=message, is_private=asked.private) from None
