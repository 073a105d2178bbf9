"""The `soak` check."""

from dataclasses import replace

import pytest

from conformance.catalogue import Feature, Reproduction
from conformance.execution.cell.cell import Cell
from conformance.oracle.forced import judge_drift, judge_forced
from conformance.oracle.memory import judge_memory
from conformance.worker.protocol.loading import DeviceMemory
from conformance.worker.protocol.verdicts import Evidence

GENERATIONS, STEPS = 150, 16


@pytest.mark.conformance_check(
    "soak",
    order=130,
    reference="decode",
    by_default=False,
    not_on_engines="the engine does not show its memory",
    needs=Feature.FRESH_PROCESS,  # or it would measure all else that the process does
    explain=Reproduction(calls=GENERATIONS),
)
def test_soak(conformance_cell: Cell) -> None:
    """Over many generations, answers do not drift and memory levels off."""
    cell = conformance_cell
    paths = cell.reference("decode").paths[:2]
    firsts = [cell.force(path, steps=STEPS)[0] for path in paths]
    host, device = [], []
    for number in range(GENERATIONS):
        path, first = paths[number % 2], firsts[number % 2]
        path = replace(path, name=f"generation {number + 1} ({path.name})")
        (answer,) = cell.force(path, steps=STEPS)
        cell.judge(judge_forced(path, answer, steps=STEPS), evidence=Evidence.LOGITS)
        cell.judge(judge_drift(path, first, answer))
        device.append(cell.ask(DeviceMemory()) or 0)
        host.append(cell.loaded.resident_bytes())
    memory = "host memory levelled off; the stack keeps no count of device memory"
    if any(device):
        cell.judge(judge_memory("Device", device))
        memory = "host and device memory levelled off"
    elif cell.plan.target.kind != "cpu":
        cell.leaves_gap("A leak of device memory would be missed: the stack keeps no count of it.")
    cell.judge(judge_memory("Host", host))
    cell.passed(f"Over {GENERATIONS} generations, answers did not drift and {memory}.")
