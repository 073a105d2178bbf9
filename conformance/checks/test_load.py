import pytest

from conformance.oracle.trace import Finding
from conformance.plugin.cell import Cell
from conformance.results.case import Stage


@pytest.mark.conformance_check("load")
def test_load(conformance_cell: Cell) -> None:
    """The model loads, with no missing weights."""
    report = conformance_cell.load()
    problem = None
    if missing := report["missing"]:
        problem = f"{len(missing)} weight(s) are missing and were made up, first {missing[0]}."
    finding = Finding(problem, cause="missing-weights", blame="model")
    conformance_cell.judge(finding, stage=Stage.LOAD)
    counted = f"Loaded {report['parameters']:,} parameters, with none missing."
    conformance_cell.passed(
        counted if report["parameters"] else report.get("summary", "The model is loaded.")
    )
