"""Tell fp32's own rounding, and TF32's, from a fault, once a case is over fp32's floor.

Most models stay far below the floor, so these controls are computed only then.
"""

import contextlib
from dataclasses import replace

import numpy as np

from conformance.diagnosis.rules import advice_on_live_models
from conformance.execution.cell.cell import Cell
from conformance.matrix.schema import Target
from conformance.oracle.tolerance import (
    MOST_FP32_WIDENING,
    has_the_size_of_the_control,
    widening,
)
from conformance.oracle.trace import Expected, worst
from conformance.references import baselines
from conformance.references.baselines import Baseline
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.arithmetic import MultipliesInTf32
from conformance.worker.protocol.verdicts import Cause

_GROSS = 1000  # times the floor; a stack that hides its kernels is not suspected of TF32 past this
_TF32_OFF = {  # by kind of device, for a stack that has no switch of its own
    "cuda": "set NVIDIA_TF32_OVERRIDE=0 where the model runs, as with the target's `env`",
}


def takes_control(cell: Cell, outcome: Outcome) -> bool:
    """Whether rounding may explain the failure. If so, the cell has that control from now on."""
    used, references = _times_the_floor(cell, outcome), cell.references
    if used is None or used > MOST_FP32_WIDENING or references.has_fp32_control:
        return False
    uses_tf32(cell)  # while the cell still has its card
    try:
        paths = references.served_with(baselines.with_other_kernels(references.baseline))
    except WorkerError:  # `with_cause` says so
        return False
    references.has_fp32_control = used <= max(map(widening, paths), default=1)
    return references.has_fp32_control


def with_cause(cell: Cell, outcome: Outcome) -> Outcome:
    """Name TF32 if it explains a mismatch. Say so if a control was not available."""
    if (used := _times_the_floor(cell, outcome)) is None:
        return outcome
    baseline, is_seen = cell.references.baseline, uses_tf32(cell)
    if is_seen or (is_seen is None and used <= _GROSS):
        paths = _served_with(cell, baselines.in_tf32(baseline))
        if paths is None and is_seen:
            message = f"{outcome.message} The device multiplies in TF32, which may be the cause."
            return replace(outcome, message=message, advice=_advice(cell.plan.target))
        if paths and used <= max(map(widening, paths)) and (is_seen or _looks_like(cell, paths)):
            return blamed_on_tf32(cell, outcome)
    if used <= MOST_FP32_WIDENING and (
        _served_with(cell, baselines.with_other_kernels(baseline)) is None
    ):
        why = "the store has no control for it"
        if not cell.references.only_stored:
            why = "its control could not be computed"
        lack = f" fp32's own rounding in this model was not measured, as {why}."
        return replace(outcome, message=outcome.message + lack)
    return outcome


def blamed_on_tf32(cell: Cell, outcome: Outcome) -> Outcome:
    cause = (
        "The device multiplies in TF32, and that explains the error."
        if uses_tf32(cell)
        else "The device appears to use TF32, or a format as coarse: the error has TF32's size."
    )
    message, advice = f"{cause} {outcome.message}", _advice(cell.plan.target)
    return replace(outcome, message=message, cause=Cause.APPROXIMATION, advice=advice)


def uses_tf32(cell: Cell) -> bool | None:
    """What a small product on the device shows. None if the stack's kernels cannot be tried."""
    references, target = cell.references, cell.plan.target
    if not references.has_tried_tf32:
        references.has_tried_tf32 = True
        with contextlib.suppress(Outcome):
            references.uses_tf32 = cell.loaded.ask(MultipliesInTf32(), Stage.LOAD)
    is_on_a_cpu = target.kind == "cpu" and not (target.declaration.is_remote or target.own_stack)
    return references.uses_tf32 or (False if is_on_a_cpu else references.uses_tf32)


def _advice(target: Target) -> str | None:
    if target.declaration.is_live:
        return advice_on_live_models(Cause.APPROXIMATION)
    off = target.declaration.tf32_off or _TF32_OFF.get(target.kind, "see the stack's manual")
    return (
        f"To turn TF32 off, {off}. "
        'If TF32 is intended, add `approximations = ["tf32"]` to the target.'
    )


def _times_the_floor(cell: Cell, outcome: Outcome) -> float | None:
    """None unless the scores of a cell that computes in plain fp32 were over their limit."""
    how = outcome.verdict, outcome.stage, outcome.cause
    if how != (Verdict.FAIL, Stage.COMPARE, Cause.MISMATCH) or not cell.references.served:
        return None
    return None if cell.references.baseline.control else cell.state.tolerance_used


def _served_with(cell: Cell, baseline: Baseline) -> list[Expected] | None:
    try:
        return cell.references.served_with(baseline)
    except WorkerError:
        return None


def _looks_like(cell: Cell, controlled: list[Expected]) -> bool:
    detail = worst(cell.state.findings).detail
    if detail is None or not detail.has_logit_errors:
        return False
    return has_the_size_of_the_control(float(np.median(np.array(detail.errors, float))), controlled)
