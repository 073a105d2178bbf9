"""The `decode` check."""

import pytest

from conformance.execution.cell.cell import Cell
from conformance.execution.cell.engine_steps import later_steps
from conformance.execution.cell.inputs import CheckInputs


@pytest.mark.conformance_check("decode", order=50, reference="prompts")
def test_decode(conformance_cell: Cell) -> None:
    """Forced along the reference's tokens, every step's logits are within rounding of the truth."""
    inputs = CheckInputs(conformance_cell, "prompts")
    paths = inputs.shipped.paths + inputs.further_paths
    conformance_cell.compare(*paths)
    summary = f"Decoding of {len(paths)} prompts is within tolerance."
    conformance_cell.passed(" ".join([*inputs.remarks(), *later_steps(conformance_cell), summary]))
