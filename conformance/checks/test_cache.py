"""The `cache` check."""

import contextlib
from dataclasses import replace

import pytest

from conformance.catalogue import Feature
from conformance.execution.cell.cell import Cell
from conformance.oracle.forced import judge_forced
from conformance.oracle.trace import Expected
from conformance.references.baselines import CHECKPOINT, Baseline
from conformance.references.questions import Question
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.results.wording.phrases import counted
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.pieces import NOT_IMPLEMENTED, CacheReuse, ForceInPieces, TryPieces
from conformance.worker.protocol.truth import Continuations
from conformance.worker.protocol.verdicts import Blame, Cause, Evidence

_NAMES = {
    CacheReuse.SECOND_TURN: "A second turn on the first turn's cache",
    CacheReuse.CHUNKS: "Chunked prefill",
    CacheReuse.CUT_BACK: "Speculative decoding",
    CacheReuse.COPIED_PREFIX: "Copying a shared prefix's cache",
    CacheReuse.EMBEDDINGS: "Passing inputs_embeds",
    CacheReuse.FORWARD: "Calling forward() piece by piece",
}
_SHORTEST_PROMPT = 8
_FAULTS_OF_THE_DEVICE = (Cause.CRASH, Cause.HANG, Cause.DEVICE_LOST, Cause.OUT_OF_MEMORY)


@pytest.mark.conformance_check(
    "cache",
    order=66,
    reference="decode",
    not_on_engines="the engine hands out no cache",
    needs=Feature.CACHE,
)
def test_cache(conformance_cell: Cell) -> None:
    """The answer is the same when the prompt arrives in pieces, on a cache that is used again."""
    cell = conformance_cell
    paths = _paths_for_pieces(cell)
    untried = {way: why for way in CacheReuse if (why := _judge_way(cell, paths, way))}
    if len(untried) == len(CacheReuse):
        cell.does_not_apply(untried[CacheReuse.SECOND_TURN])
    ways = counted(len(CacheReuse) - len(untried), "way")
    rest = "".join(f" {_NAMES[way]} was not tested: {why}." for way, why in untried.items())
    cell.passed(f"A prompt that arrives in pieces gives the reference's scores, in {ways}.{rest}")


def _paths_for_pieces(cell: Cell) -> list[Expected]:
    """A short path and a longer one, whose true scores do not depend on how the prompt is split."""
    if not cell.is_text_only:
        cell.does_not_apply(f"the check is for text-only models, not for {cell.load().kind} models")
    reference = cell.reference("decode")
    switch = reference.reply_as(Continuations).rope_switch
    paths = [
        path
        for path in reference.paths[:3]
        if path.in_one_pass and len(path.prompt) >= _SHORTEST_PROMPT
        if switch is None or len(path.prompt) + len(path.tokens) <= switch
    ]
    if not paths:
        cell.does_not_apply("the model's scores depend on how many tokens it is given in one call")
    return paths[:1] + paths[1:][-1:]


def _judge_way(cell: Cell, paths: list[Expected], way: CacheReuse) -> str | None:
    """Test one way of reusing the cache, or return why it cannot be tested. Raises an Outcome."""
    paths = paths if way is CacheReuse.CHUNKS else paths[-1:]
    named = [replace(path, name=f"{path.name} {way}") for path in paths]
    try:
        found = cell.ask(ForceInPieces([path.request() for path in paths], way))
        findings = list(map(judge_forced, named, found))
        if not (any(each.problem for each in findings) and _is_unsupported(cell, paths, way)):
            cell.judge(*findings, evidence=Evidence.LOGITS)
            return None
    except Outcome as outcome:
        if outcome.verdict is Verdict.SKIP:
            return outcome.reason or outcome.message
        if outcome.verdict is not Verdict.FAIL or outcome.cause in _FAULTS_OF_THE_DEVICE:
            raise
        # On a device, NotImplementedError may mean a missing kernel. It counts as the model's
        # own refusal only if the CPU raises it too.
        has_raised = outcome.stage is Stage.GENERATE
        if has_raised and _fault_on_the_cpu(cell, paths, way) == NOT_IMPLEMENTED:
            return "the model does not implement it, even on the CPU"
        if not _is_unsupported(cell, paths, way):
            raise _explained(cell, paths, way, outcome) from None
    cell.leaves_gap(
        f"A prompt {way} was not judged: the model's own code fails with it, on the CPU too."
    )
    return "the model's own code does not support it"


def _is_unsupported(cell: Cell, paths: list[Expected], way: CacheReuse) -> bool:
    """Whether a model's remote code fails this way on the CPU too, and so does not support it."""
    return cell.plan.model.trust_remote_code and bool(_fault_on_the_cpu(cell, paths, way))


def _explained(cell: Cell, paths: list[Expected], way: CacheReuse, outcome: Outcome) -> Outcome:
    message = outcome.message
    if outcome.stage is Stage.GENERATE:
        message = f"On a prompt {way}: {message}"
    if fault := _fault_on_the_cpu(cell, paths, way):
        message = f"{message.removesuffix('.')}. Stock transformers on the CPU {fault} too."
        return replace(outcome, message=message, blame=Blame.TRANSFORMERS)
    return replace(outcome, message=message)


def _fault_on_the_cpu(cell: Cell, paths: list[Expected], way: CacheReuse) -> str | None:
    request = TryPieces([p.prompt for p in paths], [p.tokens for p in paths], way)
    with contextlib.suppress(WorkerError):  # the failure then stands, with no second opinion
        reply = cell.references.answer(Question(request), Baseline(CHECKPOINT, None)).reply
        return reply if isinstance(reply, str) else None
    return None
