import pytest

from conformance.oracle.forced import judge_forced
from conformance.plugin.cell import Cell


@pytest.mark.conformance_check("decode", reference="decode")
def test_decode(conformance_cell: Cell) -> None:
    """Forced along the reference's tokens, every step's logits are within rounding of the truth."""
    cell = conformance_cell
    paths = cell.reference("decode").paths
    cell.judge(*(judge_forced(path, *cell.force(path)) for path in paths), evidence="logits")
    steps = sum(len(path.tokens) for path in paths)
    cell.passed(f"{steps} steps on {len(paths)} prompts are within tolerance.")
