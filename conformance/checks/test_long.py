"""The `long` check."""

import pytest

from conformance import shipped
from conformance.catalogue import Cost, Reproduction
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.engine_steps import later_steps, require_prefill
from conformance.matrix.schema import Document
from conformance.oracle.forced import judge_forced
from conformance.oracle.trace import Expected
from conformance.references.questions import STEPS
from conformance.worker.protocol.placement import Workload
from conformance.worker.protocol.truth import LongContinuations, TrueLongContinuations
from conformance.worker.protocol.verdicts import Evidence

# A boundary that a config names beyond this costs many CPU minutes, so `lengths` must ask for it.
LONGEST_NAMED_BOUNDARY = 8192


def _request(lengths: list[int]) -> TrueLongContinuations:
    inputs = shipped.fixture("prompts")
    text = "\n\n".join([inputs["long"]["text"], *inputs["decode"].values()])
    return TrueLongContinuations(text, lengths, LONGEST_NAMED_BOUNDARY, STEPS)


def _cost(lengths: list[int]) -> Cost:
    """A trained model repeats the text, so only the shortest and the longest prompt are decoded."""
    return Cost(tokens=min(lengths) + 2 * max(lengths), passes=2 * STEPS)


@pytest.mark.conformance_check(
    "long",
    order=111,
    reference="long",
    request=_request,
    cost=_cost,
    second_opinion=True,
    workload=Workload.LONG_PROMPT,
    explain=Reproduction(own_paths=True, long_prompt=True),
)
def test_long(conformance_cell: Cell) -> None:
    """Decoding stays right across the config's boundaries and the matrix's lengths."""
    cell = conformance_cell
    reference = cell.reference("long")
    if cell.plan.target.declaration.is_remote and not cell.plan.model.layers:
        _compare_on_a_server(cell, reference.paths)
    else:
        for path in reference.paths:  # shortest first, so that a failure names where it begins
            cell.compare(path)
        require_prefill(cell, cell.state.answers)
    lengths = ", ".join(str(len(path.prompt)) for path in reference.paths)
    for length in reference.reply_as(LongContinuations).untested:
        cell.leaves_gap(f"The config's boundary at {length} was not crossed: add it to `lengths`.")
    said = later_steps(cell)
    reached = max(len(path.prompt) + len(path.tokens) for path in reference.paths)
    if beyond := ", ".join(str(length) for length in cell.plan.lengths if length > reached):
        is_asked_for = cell.plan.lengths != Document.model_fields["lengths"].default
        state = cell.leaves_gap if is_asked_for else said.append
        state(f"The model's context of {reached} tokens is too short to reach {beyond}.")
    cell.passed(" ".join([*said, f"Decoding after {lengths} tokens is within tolerance."]))


def _compare_on_a_server(cell: Cell, paths: list[Expected]) -> None:
    """The longest prompt is sent first, since it holds the others. It is judged last."""
    answers = cell.force(paths[-1])
    require_prefill(cell, answers)
    for path in paths[-2::-1]:
        answers = cell.force(path, was_prefilled=True) + answers
    for path, answer in zip(paths, answers, strict=True):
        cell.judge(judge_forced(path, answer), evidence=Evidence.LOGITS)
