"""Ask the reference service for a cell, and give the cell's card back before any long work."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from conformance.execution.cell.cell_matrices import CellMatrices
from conformance.execution.cell.loaded_cell import LoadedCell
from conformance.matrix.cells import CellPlan
from conformance.references.baselines import Baseline
from conformance.references.questions import Question
from conformance.references.service import Answers, Reference, ReferenceService
from conformance.supervisor.errors import TakesLong, WorkerError

CARD_WAIT_SECONDS = 5.0  # the longest that a card waits for a download or a CPU worker's start
_Result = TypeVar("_Result")


class Fetcher:
    """One cell's way to the reference service."""

    def __init__(self, plan: CellPlan, service: ReferenceService, loaded: LoadedCell) -> None:
        self.plan = plan
        self.service = service
        self.loaded = loaded
        self.matrices: CellMatrices | None = None  # if the references are made from them
        self.loads_differ = False

    def fetch(self, ask: Callable[[], _Result], spool: Path | None = None) -> _Result:
        """Ask the service without letting it compute. If it must, free the card and ask again.

        What the reference needs from the target is first copied to files: a quantised cell's
        matrices, and the recorded tensors if `spool` is given. Raises WorkerError.
        """
        seconds = CARD_WAIT_SECONDS if self.loaded.holds_cards else math.inf
        with contextlib.suppress(TakesLong), self.service.only_quick_work(seconds):
            return ask()
        if spool:
            self.loaded.save_spool(spool)
        if self.matrices:
            self.matrices.save()
        # If each load gives other weights, only the loaded model matches the reference.
        if not (self.loads_differ and self.loaded.holds_cards):
            self.loaded.give_card_back()
        return ask()

    def answer(self, questions: list[Question], baseline: Baseline) -> Reference:
        """Raises WorkerError."""
        return self.fetch(partial(self.service.answer, self.plan, questions, baseline))

    def of_kinds(self, kinds: list[str], baseline: Baseline) -> Answers:
        try:
            return self.fetch(partial(self.service.of_kinds, self.plan, kinds, baseline))
        except WorkerError as error:  # the matrices could not be saved
            return dict.fromkeys(kinds, error)
