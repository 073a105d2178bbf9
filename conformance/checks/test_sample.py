"""The `sample` check."""

from dataclasses import replace
from itertools import count, cycle

import pytest

from conformance import shipped
from conformance.catalogue import Reproduction
from conformance.execution.cell.cell import Cell
from conformance.execution.cell.free_replies import Writer
from conformance.oracle.engine_sampling import (
    evidence_in,
    judge_allowed,
    judge_distributions,
    least_heat_seen,
    strays_if_ignored,
)
from conformance.oracle.free_paths import LEAST_FAULTS, FreePath
from conformance.oracle.sampling import FALSE_ALARM_RATE, judge_draws, judge_seed
from conformance.oracle.trace import Judged
from conformance.results.wording.phrases import some_of
from conformance.worker.protocol.placement import Workload
from conformance.worker.protocol.replies import EngineSampler, SamplerStage, Wanted
from conformance.worker.protocol.sampling import Draws, Sample, Sampler, SampleWide
from conformance.worker.protocol.verdicts import Evidence

# A low temperature where top-p makes the cut, and a high one where top-k does.
SAMPLERS = (Sampler(0.6, 20, 0.8), Sampler(1.5, 8, 1.0))
ROWS, STEPS = 32, 32
MODEL_STEPS = 4  # the sampler is what is judged, so later steps may reuse the scores of these
VOCABULARY = 151_936  # Qwen's. Some samplers go wrong more often with a larger vocabulary.

# For an engine: each with its number of replies. Most have a cut, as only that shows a stray token.
ENGINE_SAMPLERS = {
    EngineSampler(temperature=0.5): 8,
    EngineSampler(): 6,
    EngineSampler(top_k=4): 6,
    EngineSampler(top_p=0.6): 8,
    EngineSampler(min_p=0.2): 8,
    EngineSampler(temperature=1.5, top_k=8): 10,
    EngineSampler(temperature=0.7, top_k=20, top_p=0.8): 8,
    EngineSampler(temperature=0.0, repetition_penalty=1.5): 2,
    EngineSampler(temperature=0.0, frequency_penalty=2.0): 4,
    EngineSampler(temperature=0.0, presence_penalty=2.0): 4,
}
_TOO_COARSE = "rounding moves the scores too much, or the model is too sure of each token"


@pytest.mark.conformance_check(
    "sample", order=110, workload=Workload.SAMPLING, explain=Reproduction(script="sample")
)
def test_sample(conformance_cell: Cell) -> None:
    """Tokens stay inside top-k and top-p and follow the scores' distribution; a seed repeats."""
    cell, text = conformance_cell, shipped.fixture("prompts")["sample"]["text"]
    if cell.is_engine:
        _on_an_engine(cell)
        return

    def draw(sampler: Sampler, rows: int, steps: int, model_steps: int | None = None) -> Draws:
        return cell.ask(Sample(text, rows, steps, 1, sampler, model_steps))

    for sampler in SAMPLERS:
        draws = draw(sampler, ROWS, STEPS, MODEL_STEPS)
        cell.judge(judge_draws(draws, sampler, ROWS * STEPS), evidence=Evidence.TOKENS)
    cell.judge(judge_seed(draw(SAMPLERS[1], 8, 6), draw(SAMPLERS[1], 8, 6)))
    tokens = len(SAMPLERS) * ROWS * STEPS
    summary = f"A seed repeats, and {tokens:,} sampled tokens follow their distribution."
    if len(SAMPLERS) * draws.vocabulary < VOCABULARY:
        summary += _at_a_real_vocabulary(cell, draws)
    cell.passed(summary)


def _at_a_real_vocabulary(cell: Cell, own: Draws) -> str:
    """Returns a sentence for the summary."""
    if own.kernel is None:
        cell.leaves_gap(
            "The stack has a sampler of its own, which was tried only on the model's "
            f"{own.vocabulary:,} tokens. A model with a larger vocabulary could show rarer faults."
        )
        return ""
    draws = cell.ask(SampleWide(own.kernel, VOCABULARY, ROWS, STEPS, SAMPLERS[0]))
    finding = judge_draws(draws, SAMPLERS[0], ROWS * STEPS)
    where = f"from made-up scores for a vocabulary of {VOCABULARY:,}"
    cell.judge(
        replace(finding, problem=finding.problem and f"{finding.problem} They were drawn {where}.")
    )
    return f" So do {ROWS * STEPS:,} tokens drawn {where}."


def _on_an_engine(cell: Cell) -> None:
    """An engine hides what its sampler is given, so the reference scores the draws afterwards."""
    writer = Writer(cell)
    can = writer.can
    samplers = [each for each in ENGINE_SAMPLERS if set(each.stages()) <= set(can.sampler)]
    if SamplerStage.TEMPERATURE not in can.sampler:
        cell.does_not_apply("the engine is not known to have a sampler")
    if lacking := [stage.value for stage in SamplerStage if stage not in can.sampler]:
        cell.leaves_gap(f"Not tried, as the engine is not known to have it: {some_of(lacking, 7)}.")
    written, mixed_seeds = _draw(writer, samplers)

    drawn = [(each.wanted, evidence_in(each, can)) for each in written]
    groups = {"in all": [each for _, each in drawn]}
    for sampler in (each for each in samplers if each.temperature):
        own = [(wanted, each) for wanted, each in drawn if wanted.sampler == sampler]
        groups[f"with {sampler}"] = [each for _, each in own]
        mixed = [each for wanted, each in own if wanted.seed in mixed_seeds]
        groups[f"with {sampler} in a mixed batch"] = mixed
    cut = [each for each in written if _has_a_cut(each.wanted.sampler)]
    allowed, spread = judge_allowed(cut, can), judge_distributions(groups)
    tokens = sum(len(each.reply.tokens) for each in written)
    heat = least_heat_seen(groups["in all"], groups)
    telling = allowed.judged.count if allowed.judged else 0
    judged = Judged("the sampled replies", tokens if heat else telling, tokens, "draw", _TOO_COARSE)
    # A token that cannot be drawn says more than a distribution that is off, so it comes first.
    cell.judge(replace(allowed, judged=judged), evidence=Evidence.TOKENS)
    cell.judge(spread)

    for sampler in filter(_has_a_cut, samplers):
        own_replies = [each for each in written if each.wanted.sampler == sampler]
        if strays_if_ignored(own_replies, can) < LEAST_FAULTS:
            cell.leaves_gap(f"In these replies, {sampler} changes too little to be judged.")
    said = [
        f"{tokens:,} tokens from {len(samplers)} samplers are allowed and follow their "
        f"distributions, by tests with one false alarm in {1 / FALSE_ALARM_RATE:,.0f} runs."
    ]
    if rarest := int(telling / LEAST_FAULTS):
        said.append(f"One stray token in {rarest:,} would be seen in 95% of runs.")
    if heat:
        said.append(f"A temperature that is off by a factor of {heat:g} would be seen.")
    else:
        cell.leaves_gap("A wrong temperature would not be seen: " + _TOO_COARSE + ".")
    cell.passed(" ".join(said))


def _draw(writer: Writer, samplers: list[EngineSampler]) -> tuple[list[FreePath], set[int | None]]:
    """Half of a sampler's replies are a batch of their own. Also returns the others' seeds."""
    prompts, seeds = cycle(writer.plain.items()), count(1)

    def request(sampler: EngineSampler, where: str) -> tuple[str, Wanted]:
        (name, prompt), seed = next(prompts), next(seeds)
        wanted = Wanted(prompt, STEPS, sampler, seed)
        return f"the reply to '{name}' with seed {seed}{where}", wanted

    for sampler in samplers:
        writer.write([request(sampler, "") for _ in range(ENGINE_SAMPLERS[sampler] // 2)])
    # In turn, so that even a server with few slots runs different samplers at once.
    mixed = [
        request(sampler, " in a mixed batch")
        for turn in range(max(ENGINE_SAMPLERS.values()) // 2)
        for sampler in samplers
        if turn < ENGINE_SAMPLERS[sampler] // 2
    ]
    writer.write(mixed)
    return writer.scored(), {wanted.seed for _, wanted in mixed}


def _has_a_cut(sampler: EngineSampler | None) -> bool:
    return bool(sampler and set(sampler.stages()) - {SamplerStage.TEMPERATURE})
