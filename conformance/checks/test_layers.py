"""The `layers` check."""

from dataclasses import replace

import pytest

from conformance.catalogue import Reproduction
from conformance.execution.cell import fp32
from conformance.execution.cell.cell import Cell
from conformance.execution.inside import layers, watching
from conformance.oracle.evidence import why_undecided
from conformance.oracle.modules import judge_layers
from conformance.results.outcome import Outcome


@pytest.mark.conformance_check(
    "layers",
    order=126,
    not_on_engines="the engine shows no layers",
    explain=Reproduction(looks_inside=True),
)
def test_layers(conformance_cell: Cell) -> None:
    """Each module's output is within rounding of the reference module's, given the same input."""
    cell = conformance_cell
    if why := layers.why_hidden(cell):
        cell.does_not_apply(why)
    if cell.references.only_stored:
        cell.does_not_apply(
            "`layers` must run the reference model, which "
            "`--conformance-references=require` forbids"
        )
    cell.require_placement()
    cell.require_good_weights()
    if why := cell.references.why_coarse:
        cell.does_not_apply(f"the reference needs the cell's own quantised weights, but {why}")
    suspects, modules, effect, is_tf32, visible = layers.compare_modules(
        cell, [watching.watched_path(cell, *watching.RAGGED)]
    )
    finding = replace(judge_layers(suspects, modules), visible_faults=visible)
    count = len({each.name for each in suspects})
    if finding.problem:
        cell.state.layers = suspects
    elif why_undecided([finding]):
        cell.does_not_apply(
            f"the stack shows only {count:,} of the reference's {modules:,} modules"
        )
    elif count < modules:
        cell.leaves_gap(
            f"{modules - count:,} of the reference's {modules:,} modules were not compared: the "
            "stack has fused or renamed them, or gives their tensors other shapes."
        )
    summary = f"{count:,} of {modules:,} modules were compared, and are within rounding."
    try:
        watching.conclude(cell, finding, summary, effect)
    except Outcome as outcome:
        raise (fp32.blamed_on_tf32(cell, outcome) if is_tf32 else outcome) from None
