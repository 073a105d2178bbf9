from dataclasses import replace

import pytest

from conformance.oracle.forced import judge_forced
from conformance.plugin.cell import Cell


@pytest.mark.conformance_check("batch", reference="decode")
def test_batch(conformance_cell: Cell) -> None:
    """Each left-padded row gives what the reference gives it alone."""
    cell = conformance_cell
    paths = cell.reference("decode").paths
    width = max(len(path.prompt) for path in paths)
    rows = [
        replace(path, name=f"{path.name} behind {width - len(path.prompt)} pads in a batch")
        for path in paths
    ]
    cell.judge(*map(judge_forced, rows, cell.force(*rows)), evidence="logits")
    cell.passed(f"{len(rows)} rows padded to {width} tokens match their unpadded references.")
