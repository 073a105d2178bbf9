"""The `rollout` check."""

from dataclasses import replace
from itertools import cycle, islice

import pytest

from conformance.catalogue import Cost
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.free_replies import Writer
from conformance.oracle.engine_sampling import judge_allowed
from conformance.oracle.evidence import steps_judged
from conformance.oracle.free_paths import FreePath
from conformance.oracle.rollout import judge_scores, judge_tokens, visible_rates
from conformance.oracle.trace import Finding
from conformance.worker.protocol.replies import EngineSampler, SamplerStage, Wanted
from conformance.worker.protocol.verdicts import Evidence

STEPS = 256
BATCHES, BATCH_STEPS = (3, 5, 9), 12  # sizes that an engine pads
REUSED = 20  # tokens of a long reply, which a prefix cache may hold, in a later prompt
SAMPLER = EngineSampler(top_k=4)
COST = Cost(tokens=5000, passes=33)


@pytest.mark.conformance_check("rollout", order=108, engines_only=True, cost=lambda _: COST)
def test_rollout(conformance_cell: Cell) -> None:
    """Long replies that were written freely and under load are right when scored afterwards."""
    cell, writer = conformance_cell, Writer(conformance_cell)
    prompts = {**writer.plain, **writer.repetitive}
    # Asking for scores can change how an engine decodes, so every other request asks for none.
    long = [
        (f"the reply to '{name}'", Wanted(prompt, STEPS, scores=writer.scores * (at % 2)))
        for at, (name, prompt) in enumerate(prompts.items())
    ]
    replies = writer.write(long)
    begun = [
        (name, prompt + reply.tokens[: min(REUSED, len(reply.tokens) // 2)])
        for (name, prompt), reply in zip(prompts.items(), replies, strict=True)
    ]
    _write_in_batches(writer, begun)

    written, banned = writer.scored(), writer.can.banned
    greedy = [each for each in written if not each.wanted.sampler]
    sampled = [each for each in written if each.wanted.sampler]
    scored = [each for each in greedy if each.reply.scores]
    findings = [judge_tokens(greedy, banned)]
    findings += [judge_scores(scored, banned)] if scored else []
    findings += [replace(judge_allowed(sampled, writer.can), judged=None)]
    cell.judge(*findings, evidence=Evidence.LOGITS if scored else Evidence.TOKENS)
    if not sampled:
        cell.leaves_gap("The engine is not known to have top_k, so no request was sampled.")
    summary = _how_long(writer, written, sum(len(each.tokens) for each in replies))
    rates = visible_rates(steps_judged(findings) or 0, greedy, banned)
    cell.judge(Finding(visible_faults=rates))
    if len(rates) == 2:
        rarest, clear = (round(1 / rate.size) for rate in rates)
        summary += (
            f" In 95% of runs, the check would see one random token in {rarest:,}, or one "
            f"second-best token in {clear:,}."
        )
    cell.passed(summary)


def _write_in_batches(writer: Writer, begun: list[tuple[str, list[int]]]) -> None:
    """Greedy and sampled requests side by side, none of them with scores."""
    prompts, can_sample = cycle(reversed(begun)), SamplerStage.TOP_K in writer.can.sampler
    for size in BATCHES:
        batch = []
        for at, (name, prompt) in enumerate(islice(prompts, size)):
            sampler = SAMPLER if at % 2 and can_sample else None
            wanted = Wanted(prompt, BATCH_STEPS, sampler, seed=100 * size + at)
            batch.append((f"the reply to '{name}' in a mixed batch of {size}", wanted))
        writer.write(batch)


def _how_long(writer: Writer, written: list[FreePath], long: int) -> str:
    """`long` is the number of tokens in the long replies."""
    tokens = sum(len(each.reply.tokens) for each in written)
    said = [f"{tokens:,} tokens in {len(written)} free replies are right."]
    if long < STEPS * (len(writer.plain) + len(writer.repetitive)):
        is_cut = any(BATCH_STEPS < each.wanted.steps < STEPS for each in written)
        why = f"the context holds {writer.context} tokens" if is_cut else "the engine ended them"
        said.append(f"Some replies are shorter than {STEPS} tokens, because {why}.")
    return " ".join(said)
