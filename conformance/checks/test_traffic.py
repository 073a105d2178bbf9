"""The `traffic` check."""

from itertools import chain, cycle, islice

import pytest

from conformance.catalogue import Cost
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.free_replies import Writer
from conformance.oracle.rollout import judge_scores, judge_tokens
from conformance.worker.protocol.replies import Wanted
from conformance.worker.protocol.verdicts import Evidence

# The largest usual block of a paged cache, which reuses only whole blocks. The prompts fill one.
# The replies reach far into a third, so they outgrow a small cache even if they start unevenly.
BLOCK = 128
SESSIONS, BRANCHES = 5, 2
OWN_TOKENS, LATER_STEPS = 8, 16
COST = Cost(tokens=3800, passes=12)


@pytest.mark.conformance_check(
    "traffic",
    order=109,
    by_default=False,  # `features` adds it
    engines_only=True,
    features_only=True,
    cost=lambda _: COST,
)
def test_traffic(conformance_cell: Cell) -> None:
    """Sessions that share a long beginning, and that go on from their replies, are right."""
    cell, writer = conformance_cell, Writer(conformance_cell)
    block = min(BLOCK, (writer.context or 4 * BLOCK) // 4)
    beginning = list(islice(cycle(chain(*writer.repetitive.values())), block))
    endings = [prompt[-OWN_TOKENS:] for prompt in writer.plain.values()]

    # Asking for scores can change how an engine decodes, so every other request asks for none.
    prompts = [beginning + ending for ending in endings[:SESSIONS]]
    first = [
        (f"session {at + 1}", Wanted(prompt, block * 3 // 2, scores=writer.scores * (at % 2)))
        for at, prompt in enumerate(prompts)
    ]
    replies = [reply.tokens for reply in writer.write(first)]

    histories = {f"session {at + 1}": prompts[at] + replies[at] for at in range(SESSIONS)}
    for at in range(BRANCHES):  # these leave a cached reply in its middle
        histories[f"a branch of session {at + 1}"] = prompts[at] + replies[at][: block // 2]
    later = [
        (f"the second turn of {name}", Wanted(ids + endings[-1], LATER_STEPS, scores=asked))
        for (name, ids), asked in zip(histories.items(), cycle((writer.scores, 0)))
    ]
    writer.write(later)

    written, banned = writer.scored(), writer.can.banned
    scored = [each for each in written if each.reply.scores]
    findings = [judge_tokens(written, banned), *([judge_scores(scored, banned)] if scored else [])]
    cell.judge(*findings, evidence=Evidence.LOGITS if scored else Evidence.TOKENS)
    cell.passed(f"{SESSIONS} sessions with {block} tokens in common are right in two turns.")
