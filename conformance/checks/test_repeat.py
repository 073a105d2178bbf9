"""The `repeat` check."""

from dataclasses import replace

import pytest

from conformance.catalogue import Reproduction
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.engine_steps import later_steps
from conformance.oracle.forced import judge_drift, judge_forced
from conformance.oracle.trace import Expected
from conformance.worker.protocol.decoding import Observed
from conformance.worker.protocol.verdicts import Evidence

# What runs between repeats of the request: (index of another prompt, its new tokens).
INTERRUPTIONS = ((1, 5), (2, 17), (0, 2), (3, 9))


@pytest.mark.conformance_check(
    "repeat", order=64, reference="decode", explain=Reproduction(calls=1 + 2 * len(INTERRUPTIONS))
)
def test_repeat(conformance_cell: Cell) -> None:
    """A request gives the same answer after others of other lengths and budgets."""
    cell = conformance_cell
    paths = cell.reference("decode").paths
    schedule: list[tuple[Expected, int | None]] = [(paths[0], None)]
    for prompt, budget in INTERRUPTIONS:
        schedule += [(paths[prompt], budget), (paths[0], None)]

    answers: list[Observed] = []
    for call, (path, steps) in enumerate(schedule, 1):
        named = replace(path, name=f"call {call} of {len(schedule)} ({path.name})")
        (answer,) = cell.force(named, steps=steps, was_prefilled=call > 1 and path is paths[0])
        cell.judge(judge_forced(named, answer, steps=steps), evidence=Evidence.LOGITS)
        if steps is None:
            answers.append(answer)
            cell.judge(judge_drift(named, answers[0], answer))
    summary = f"One request gave the same answer {len(answers)} times in {len(schedule)} calls."
    cell.passed(" ".join([*later_steps(cell), summary]))
