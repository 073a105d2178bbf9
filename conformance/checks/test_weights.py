"""The `weights` check."""

import pytest

from conformance.catalogue import Feature
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.served_file import Served
from conformance.oracle.scheme import is_plainly_rounded, judge_settings, perhaps_moved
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
    weights, distances = cell.weights(), cell.references.file_distances
    served = cell.references.served_file
    said = _judge_served_file(cell, served, is_read=distances is not None) if served else []
    if cell.references.is_its_own_truth:
        cell.does_not_apply("the checkpoint came quantised, and no float parent is named")
    if weights is None:
        cell.does_not_apply(str(cell.references.why_coarse))
    if distances and distances.is_rescaled:
        cell.leaves_gap("The quantiser moved scales between tensors, so no rows were compared.")
    if weights.problem or not (distances and distances.is_rescaled):
        cell.judge(weights)
    if distances and (moved := perhaps_moved(distances)):
        cell.leaves_gap(
            f"Rows of {some_of(moved)} are further from the checkpoint than rounding explains. "
            "GPTQ moves rows on purpose, so damage to them would show only in the logits."
        )
    is_plain = distances is None or is_plainly_rounded(distances)
    if served and distances and is_plain:
        said.append(f"Its {len(distances.ratios):,} tensors are as close as their rounding allows.")
    else:
        cell.compare(*cell.reference("weights").paths)
        what = "Weights and logits" if is_plain else "The logits"
        said.append(f"{what} are as close to the checkpoint's as {cell.references.scheme} allows.")
    cell.passed(" ".join(said))


def _judge_served_file(cell: Cell, served: Served, is_read: bool) -> list[str]:
    """Judges its settings, and returns a sentence on them."""
    file = served.file
    if file and file.settings:
        cell.judge(judge_settings(served.name, file))
    if not (file and is_read):
        # A user who names a GGUF file expects it to be read.
        if file and file.is_gguf and cell.plan.model.artifact and not cell.references.only_stored:
            raise served.error()
        cell.does_not_apply(str(served.why_unread))
    if served.doubt:
        cell.leaves_gap(served.doubt)
    return [f"The {file.settings} settings of {served.path} are the checkpoint's."]
