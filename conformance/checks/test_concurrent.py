"""The `concurrent` check."""

from dataclasses import replace

import pytest

from conformance.execution.cell.cell import Cell
from conformance.execution.cell.engine_steps import later_steps
from conformance.oracle.forced import judge_forced
from conformance.oracle.stretches import stretch
from conformance.oracle.trace import Expected
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.worker.protocol.engines import ForceOnBusyServer, ServerActivity
from conformance.worker.protocol.verdicts import Evidence

OTHERS, STEPS = 16, 16
UNREAD_STREAMS = (
    "The suite cannot read this server's streams, so it tried no streamed or cancelled request."
)


@pytest.mark.conformance_check("concurrent", order=106, reference="decode", servers_only=True)
def test_concurrent(conformance_cell: Cell) -> None:
    """A request gets the same scores whatever else the server is doing, or has just done."""
    cell = conformance_cell
    paths = cell.reference("decode").paths
    starts = range(1, STEPS, STEPS * len(paths) // OTHERS)
    others = [stretch(path, start, STEPS) for start in starts for path in paths]
    tried = []
    for activity in ServerActivity:
        try:
            _judge(
                cell, [paths[0], *(others if activity is ServerActivity.CROWD else ())], activity
            )
            tried.append(activity)
        except Outcome as outcome:
            if outcome.verdict is Verdict.SKIP and activity is not ServerActivity.ALONE:
                if cell.plan.target.declaration.is_remote:  # vLLM in process has no streams
                    cell.leaves_gap(UNREAD_STREAMS)
            elif outcome.stage is Stage.GENERATE and outcome.verdict is Verdict.FAIL:
                raise replace(
                    outcome, message=f"For a request {activity}: {outcome.message}"
                ) from None
            else:
                raise
    said = [f"{len(others)} other requests were sent.", *later_steps(cell)]
    summary = f"One request was answered correctly in each case: {', '.join(tried)}."
    cell.passed(" ".join([*said, summary]))


def _judge(cell: Cell, paths: list[Expected], activity: ServerActivity) -> None:
    answers = cell.ask(ForceOnBusyServer([path.request() for path in paths], activity))
    cell.state.answers += answers
    for gap in answers[0].gaps:
        cell.leaves_gap(gap)
    named = [replace(path, name=f"{path.name} {activity}") for path in paths]
    cell.judge(*map(judge_forced, named, answers), evidence=Evidence.LOGITS)
