import pytest

from conformance.plugin.cell import Cell
from conformance.results.case import Stage


@pytest.mark.conformance_check("placement")
def test_placement(conformance_cell: Cell) -> None:
    """It really runs on the declared device, in the declared dtype."""
    plan = conformance_cell.plan
    conformance_cell.judge(conformance_cell.placement(), stage=Stage.LOAD)
    conformance_cell.passed(
        f"Weights and layer outputs are on {plan.target.device}, in {plan.id.dtype}."
    )
