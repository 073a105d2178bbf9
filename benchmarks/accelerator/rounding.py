"""A lab's own check, which measures a cell's error ÷ its control's. A passed case holds neither."""

from __future__ import annotations

import numpy as np
import pytest

from benchmarks.accelerator.records import RATIOS, ROUNDING, Ratio, append
from conformance.execution.cell.cell import Cell
from conformance.oracle.tolerance import step_errors
from conformance.references import baselines


@pytest.mark.conformance_check(ROUNDING)
def test_rounding(conformance_cell: Cell, pytestconfig: pytest.Config) -> None:
    cell = conformance_cell
    paths = cell.paths()
    answers = [cell.force(path)[0] for path in paths]
    if paths[0].control is None:  # a run computes fp32's control only after a failure
        paths = cell.references.served_with(baselines.with_other_kernels(cell.references.baseline))
    errors = [
        step_errors(seen.trace, path.trace) for seen, path in zip(answers, paths, strict=True)
    ]
    controls = [step_errors(path.control, path.trace) for path in paths]
    error, control = (float(np.median(np.concatenate(each))) for each in (errors, controls))
    assert np.isfinite(error), "The scores are not finite."
    ratio = Ratio(
        model=cell.id.model,
        setting=cell.id.target,
        dtype=cell.id.dtype,
        error=error,
        control=control,
        ratio=round(error / control, 3) if control else None,
    )
    append(pytestconfig.getoption("trials_in") / RATIOS, ratio)
