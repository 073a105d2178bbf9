"""The `batch` check."""

from dataclasses import replace

import pytest

from conformance.catalogue import Reproduction
from conformance.execution.cell.cell import Cell
from conformance.oracle.forced import judge_forced
from conformance.oracle.trace import Expected
from conformance.worker.protocol.truth import Continuations
from conformance.worker.protocol.verdicts import Evidence


@pytest.mark.conformance_check(
    "batch",
    order=62,
    reference="decode",
    not_on_engines="the engine takes no padded batch",
    explain=Reproduction(as_batch=True),
)
def test_batch(conformance_cell: Cell) -> None:
    """Each row of a left-padded batch matches the reference for that row alone."""
    cell = conformance_cell
    reference = cell.reference("decode")
    paths = _on_one_side(reference.paths, reference.reply_as(Continuations).rope_switch)
    if len({(len(path.prompt), path.medium) for path in paths}) < 2:
        cell.does_not_apply("the model's limits leave no two prompts of unequal length to batch")
    width = max(len(path.prompt) for path in paths)
    rows = [
        replace(path, name=f"{path.name} behind {width - len(path.prompt)} pads in a batch")
        for path in paths
    ]
    cell.judge(*map(judge_forced, rows, cell.force(*rows)), evidence=Evidence.LOGITS)
    cell.passed(f"{len(rows)} rows padded to {width} tokens match their unpadded references.")


def _on_one_side(paths: list[Expected], switch: int | None) -> list[Expected]:
    """The most paths on one side of the RoPE switch: LongRoPE follows a batch's longest row."""
    if switch is None:
        return paths
    below = [path for path in paths if len(path.prompt) + len(path.tokens) <= switch]
    above = [path for path in paths if len(path.prompt) > switch]
    return max(below, above, key=len)
