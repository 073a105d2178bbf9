"""The truth and the control along tokens that an engine chose."""

from collections.abc import Sequence
from typing import NamedTuple

from conformance.execution.cell.cell import Cell
from conformance.oracle.trace import Expected
from conformance.references.questions import Question
from conformance.references.store import cache_folder
from conformance.references.upkeep import trim_replies
from conformance.results.outcome import Outcome
from conformance.worker.protocol.truth import TrueAlong
from conformance.worker.protocol.verdicts import Cause

_NOT_STORED = (
    "the reference must score the tokens that the engine chose in this run, so it cannot be "
    "computed ahead, and `--conformance-references=require` forbids computing it now"
)


class GivenReply(NamedTuple):
    """A prompt, and at least one token after it."""

    name: str
    prompt: list[int]
    tokens: list[int]


def paths_along(cell: Cell, replies: Sequence[GivenReply]) -> list[Expected]:
    """A path for each reply. Ask for all at once: each call may load the reference twice."""
    questions = [Question(TrueAlong(each.prompt, each.tokens), each.name) for each in replies]
    cell.require_good_weights()  # whose own missing reference is an error, and no reason to skip
    try:
        parts = cell.answers(questions)
    except Outcome as outcome:
        if cell.references.only_stored and outcome.cause is Cause.NO_REFERENCE:
            cell.does_not_apply(_NOT_STORED)
        raise
    if not cell.references.only_stored:
        trim_replies(cache_folder())
    return [path for part in parts for path in part.paths]
