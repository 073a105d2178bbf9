"""The `load` check."""

import pytest

from conformance.execution.cell.cell import Cell
from conformance.oracle.trace import Finding, Judged
from conformance.results.case import Stage
from conformance.results.wording.phrases import some_of
from conformance.worker.protocol.live import LiveWeights
from conformance.worker.protocol.verdicts import Blame, Cause


@pytest.mark.conformance_check("load", order=10)
def test_load(conformance_cell: Cell) -> None:
    """The model loads, with no missing weights."""
    report = conformance_cell.load()
    for gap in report.gaps:
        conformance_cell.leaves_gap(gap)
    if report.live:
        _judge_weights_in_memory(conformance_cell, report.live)
        conformance_cell.passed(report.summary)
        return
    problem = None
    if missing := report.missing:
        problem = f"{len(missing)} weight(s) are missing and were made up, such as {missing[0]}."
    judged = Judged("the stack", 1, 1, "load")
    finding = Finding(problem, cause=Cause.MISSING_WEIGHTS, blame=Blame.MODEL, judged=judged)
    conformance_cell.judge(finding, stage=Stage.LOAD)
    if not (report.reports_missing or conformance_cell.is_engine):  # an engine makes none up
        conformance_cell.leaves_gap("The stack does not say whether any weights are missing.")
    if not report.parameters:
        conformance_cell.passed(report.summary)
    else:
        none_missing = ", with none missing" if report.reports_missing else ""
        conformance_cell.passed(f"Loaded {report.parameters:,} parameters{none_missing}.")


def _judge_weights_in_memory(cell: Cell, weights: LiveWeights) -> None:
    """A live model is loaded already. What is left to ask is whether it is its checkpoint."""
    changed, count = weights.changed, weights.equal + len(weights.changed)
    if not count:
        cell.does_not_apply("the model is loaded already, and no weight could be compared")
    problem = (
        f"In memory, {len(changed):,} of {count:,} weights differ from the checkpoint's: "
        f"{some_of(changed)}."
    )
    judged = Judged("the model", count, count, "weight")
    finding = Finding(problem if changed else None, cause=Cause.MISMATCH, judged=judged)
    cell.judge(finding, stage=Stage.LOAD)
