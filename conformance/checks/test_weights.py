"""The `weights` check."""

import pytest

from conformance.catalogue import Feature
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.served_file import Served
from conformance.oracle.scheme import judge_settings, perhaps_moved
from conformance.oracle.trace import Finding
from conformance.results.wording.phrases import some_of


@pytest.mark.conformance_check(
    "weights",
    order=40,
    reference="weights",
    quantised_only=True,
    not_on_engines="the engine does not show its weights",
    needs=Feature.WEIGHTS,
)
def test_weights(conformance_cell: Cell) -> None:
    """Quantising moved the weights, and the logits, no further than rounding to nearest does."""
    cell = conformance_cell
    weights = cell.weights()
    if served := cell.references.served_file:
        _judge_served_file(cell, served, weights)
        return
    if cell.references.is_its_own_truth:
        cell.does_not_apply("the checkpoint came quantised, and no float parent is named")
    if weights is None:
        cell.does_not_apply(str(cell.references.why_coarse))
    cell.judge(weights)
    cell.compare(*cell.reference("weights").paths)
    cell.passed(
        f"Weights and logits are as close to the checkpoint's as {cell.references.scheme} allows."
    )


def _judge_served_file(cell: Cell, served: Served, weights: Finding | None) -> None:
    file, distances = served.file, cell.references.file_distances
    if file and file.settings:
        cell.judge(judge_settings(served.name, file))
    if not (file and weights and distances):
        # A user who names a GGUF file expects it to be read.
        if file and file.is_gguf and cell.plan.model.artifact and not cell.references.only_stored:
            raise served.error()
        cell.does_not_apply(str(served.why_unread))
    if served.doubt:
        cell.leaves_gap(served.doubt)
    settings = f"The {file.settings} settings of {served.path} are the checkpoint's"
    if distances.is_rescaled:
        cell.leaves_gap("The quantiser moved scales between tensors, so no rows were compared.")
    else:
        cell.judge(weights)
    if moved := perhaps_moved(distances):
        cell.leaves_gap(
            f"Rows of {some_of(moved)} are further from the checkpoint than rounding explains. "
            "GPTQ moves rows on purpose, so damage to them would show only in the logits."
        )
    if moved or distances.is_rescaled:
        cell.compare(*cell.reference("weights").paths)
        cell.passed(f"{settings}, and the logits are as close as its rounding allows.")
    else:
        tensors = f"{len(distances.ratios):,} tensors"
        cell.passed(f"{settings}, and its {tensors} are as close as their rounding allows.")
