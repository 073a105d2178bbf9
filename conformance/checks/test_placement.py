"""The `placement` check."""

import pytest

from conformance.catalogue import CHECKS, Feature
from conformance.execution.cell.cell import Cell
from conformance.oracle.placement import judge_fallbacks
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.worker.protocol.placement import Fallbacks, FindFallbacks, Workload
from conformance.worker.protocol.verdicts import Cause


@pytest.mark.conformance_check("placement", order=20, needs=Feature.PLACEMENT)
def test_placement(conformance_cell: Cell) -> None:
    """The model really runs on the declared device, in the declared dtype."""
    cell = conformance_cell
    cell.judge(placement := cell.placement(), stage=Stage.LOAD)
    on_the_cpu = _operators_on_the_cpu(cell)
    cell.judge(judge_fallbacks(on_the_cpu, cell.plan.target.accepted_fallbacks), stage=Stage.LOAD)
    if not placement.judged:
        cell.does_not_apply("the stack shows no weights or layers, and reports no fallback")
    if apart := cell.seen_placement.set_apart:
        cell.leaves_gap(apart)
    summary = f"It runs on {cell.plan.target.device}, in {cell.references.scheme or cell.id.dtype}."
    if on_the_cpu:
        summary += f" As the target accepts, these ran on the CPU: {', '.join(on_the_cpu)}."
    cell.passed(summary)


def _operators_on_the_cpu(cell: Cell) -> list[str]:
    """The operators that fell back, in any workload that the cell runs. Raises an Outcome."""
    seen = cell.seen_placement
    found = [Fallbacks(seen.cpu_operators, seen.why_unwatched)]
    if not cell.is_engine and seen.device != "cpu":
        wanted = {
            each.workload for name, each in CHECKS.items() if not cell.plan.why_excluded(name)
        }
        found += [_during(cell, work) for work in Workload if work in wanted]
    if why := next(filter(None, (each.why_unwatched for each in found)), None):
        cell.leaves_gap(f"A silent fallback may be missed: a profiled run raised {why}.")
    return sorted({name for each in found for name in each.operators})


def _during(cell: Cell, work: Workload) -> Fallbacks:
    """If the workload fails, its own check reports that. Here the model is only loaded again."""
    earlier = len(cell.loaded.requests)
    try:
        return cell.loaded.ask(FindFallbacks(work, max(cell.plan.lengths)), Stage.GENERATE)
    except Outcome as outcome:
        if outcome.verdict is Verdict.SKIP:
            return Fallbacks([])
        if outcome.verdict is not Verdict.FAIL or outcome.cause is Cause.DEVICE_LOST:
            raise
        cell.leaves_gap(f"A fallback in {work} would be missed. {outcome.message}")
        cell.loaded.start_afresh(earlier)
        return Fallbacks([])
