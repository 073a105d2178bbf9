"""The file in which another tool stored a cell's weights, and its distance from the float parent.

It is the file that a server serves, or the quantised checkpoint of a `native` cell.
"""

from functools import cached_property, partial
from pathlib import PurePath

from conformance.execution.cell.fetching import Fetcher
from conformance.execution.cell.served_file import Served, find_served
from conformance.references import baselines
from conformance.references.baselines import Artifact, Baseline
from conformance.references.questions import Question
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.supervisor.errors import WorkerRaised, WorkerRefused
from conformance.worker.protocol.artifacts import Distances, MeasureArtifact
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.quantisation import InspectQuantised, StoredQuantisation
from conformance.worker.protocol.verdicts import Cause


class WeightsFile:
    """Finds and measures that file. A cell whose stack quantises the weights itself has none."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._plan = fetcher.plan
        self._checkpoints = fetcher.service.checkpoints
        self._found: Served | Outcome | None = None

    @property
    def served(self) -> Served | None:
        """None for a cell that can serve none. Raises an Outcome."""
        plan = self._plan
        is_due = self._found is None and plan.may_serve_a_file
        if is_due and not self._checkpoints.is_its_own_truth(plan):
            try:
                self._found = find_served(plan, self._fetcher.loaded)
            except Outcome as outcome:
                if outcome.verdict is not Verdict.ERROR or outcome.cause != Cause.BAD_INPUT:
                    raise
                self._found = outcome
        if isinstance(self._found, Outcome):
            raise self._found
        return self._found

    @property
    def is_known_as_fp32(self) -> bool:
        """Does not ask the server."""
        file = self._found.file if isinstance(self._found, Served) else None
        return file is not None and file.float_dtype == "fp32"

    @property
    def name(self) -> str:
        if self.served:
            return self.served.name
        return PurePath(self._plan.model.artifact or self._plan.model.source or "").name

    @property
    def artifact(self) -> Artifact:
        """Raises WorkerError."""
        path = self.served.path if self.served else self._checkpoint
        assert path
        return self._fetcher.fetch(partial(self._checkpoints.artifact_at, self._plan, path))

    @cached_property
    def stored(self) -> StoredQuantisation:
        """Raises an Outcome."""
        if self.served and (file := self.served.file):
            return StoredQuantisation(input_scales=file.input_scales)
        if self._plan.id.dtype != "native":
            return StoredQuantisation()
        files = self._checkpoints.of_target(self._plan).files
        return self._fetcher.loaded.ask(InspectQuantised(files), Stage.LOAD)

    @cached_property
    def distances(self) -> Distances | None:
        """None if there is no such file, or if it cannot be read. Raises WorkerError."""
        if served := self.served:
            return None if served.why_unread else self._of_served(served)
        try:
            return self._measured() if self._checkpoint else None
        except (WorkerRefused, WorkerRaised):  # the weights are then read from the device
            return None

    def _of_served(self, served: Served) -> Distances | None:
        try:
            return self._measured()
        except WorkerRefused as refusal:
            why = {
                Cause.UNREADABLE_WEIGHTS: refusal.message,
                Cause.NO_REFERENCE: "the store has no reference from it, and none may be computed",
            }
            if refusal.cause not in why:
                raise
            self._found = served.unreadable(why[refusal.cause])
            return None

    def _measured(self) -> Distances:
        baseline = Baseline(baselines.of_artifact(self.artifact), None)
        answer = self._fetcher.answer([Question(MeasureArtifact(ModelFiles()))], baseline)
        return answer.reply_as(Distances)

    @property
    def _checkpoint(self) -> str | None:
        """The folder that a `native` cell loads, if the reference can hold it against a parent."""
        plan, model = self._plan, self._plan.model
        if not self.stored.is_readable or self._checkpoints.is_its_own_truth(plan):
            return None
        if model.is_miniature or plan.reference.launcher != plan.target.launcher:
            return None
        if model.artifact:  # which has an adapter's changes in it
            return None if model.adapter else model.artifact
        return self._checkpoints.of_target(plan).files.folder
