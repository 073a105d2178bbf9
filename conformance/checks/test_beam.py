"""The `beam` check."""

import pytest

from conformance import shipped
from conformance.catalogue import Cost, Reproduction
from conformance.execution.cell.cell import Cell
from conformance.oracle.beams import judge_beam, judge_ranking
from conformance.worker.protocol.beams import BeamTrees, ForceBeams, TrueBeams
from conformance.worker.protocol.placement import Workload
from conformance.worker.protocol.verdicts import Evidence

BEAMS = 3


def _request(lengths: list[int]) -> TrueBeams:
    return TrueBeams(shipped.fixture("prompts")["beam"], prompt_length=12, beams=BEAMS, steps=16)


@pytest.mark.conformance_check(
    "beam",
    order=105,
    reference="beam",
    request=_request,
    cost=lambda lengths: Cost(tokens=1000, passes=22),
    not_on_engines="the engine has no beam search that the suite can steer",
    workload=Workload.BEAMS,
    explain=Reproduction(script="beam"),
)
def test_beam(conformance_cell: Cell) -> None:
    """In a batch, each returned beam's score is what the reference gives that sequence."""
    cell = conformance_cell
    reference = cell.reference("beam")
    paths, trees = reference.paths, reference.reply_as(BeamTrees).trees
    beams = cell.ask(ForceBeams([path.request() for path in paths], trees))
    cell.judge(
        *map(judge_beam, paths, beams), judge_ranking(beams, BEAMS), evidence=Evidence.LOGITS
    )
    cell.passed(f"{len(paths)} beams of {len(trees)} prompts have the reference's scores.")
