"""Compare a quantised cell's truth with its float parent, over the whole vocabulary.

Such scores are too large to store. The parent leaves them in the worker's scratch folder, and the
truth, which is computed next, keeps only what it measured of them.
"""

from dataclasses import replace

from conformance.matrix.cells import CellPlan
from conformance.references.baselines import CHECKPOINT, ModelVariant
from conformance.references.checkpoints import Checkpoints
from conformance.references.computer import ReferenceComputer
from conformance.references.lookup import ReferenceLookup
from conformance.references.questions import Question
from conformance.worker.protocol.quality import KeepParentScores, TruePassages


def with_the_parent(
    cell: CellPlan,
    truth: ModelVariant,
    lookup: ReferenceLookup,
    computer: ReferenceComputer | None,
    asked: Question,
    checkpoints: Checkpoints,
) -> Question:
    """The question to put to `truth`. With no `computer`, nothing is run. Raises WorkerError."""
    if not isinstance(asked.request, TruePassages) or truth == CHECKPOINT:
        return asked
    if checkpoints.is_its_own_truth(cell):
        return asked
    request = replace(asked.request, has_parent=True)
    key = lookup.truth_key(cell, truth, request)
    if computer and lookup.find(cell, key) is None:
        computer.lock_model(cell)
        if lookup.find(cell, key) is None:  # another process may have computed it meanwhile
            keep = KeepParentScores(request.text, request.length, request.positions)
            computer.compute(cell, "the float parent's scores", CHECKPOINT, keep)
    return replace(asked, request=request)
