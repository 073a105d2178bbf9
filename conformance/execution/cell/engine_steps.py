"""What an engine's answers show of a check: how much it decoded, and how much it prefilled."""

from conformance.execution.cell.cell import Cell
from conformance.worker.protocol.decoding import Observed

_UNCOUNTED = (
    "The engine does not count cached tokens, so its prefix cache may have kept it from computing "
    "each prompt in full. Start vLLM with --enable-prompt-tokens-details, or SGLang with "
    "--enable-cache-report."
)


def later_steps(cell: Cell) -> list[str]:
    """A sentence on how many steps were real decoding steps. If few were, it is a gap instead."""
    answers = cell.state.answers
    steps = sum(len(answer.tokens) for answer in answers)
    later = max(0, steps - sum(answer.first_tokens for answer in answers))
    if 2 * later < steps:
        cell.leaves_gap(
            f"Only {later:,} of {steps:,} steps came from inside a reply. The others were first "
            "tokens, which come from prefill."
        )
        return []
    return [f"{later:,} of {steps:,} steps came from inside a reply."] if steps else []


def require_prefill(cell: Cell, answers: list[Observed]) -> None:
    """Leave a gap unless the engine's own count shows that it computed each of these prompts."""
    counts = [answer.cached for answer in answers if answer.cached is not None]
    if any(answer.cached is None and not answer.complaint for answer in answers):
        cell.leaves_gap(_UNCOUNTED)
    if any(counts):
        cell.leaves_gap(
            f"The engine took up to {max(counts):,} tokens of a prompt from its prefix cache, "
            "though it was asked not to. Turn that cache off to have each prompt computed in full."
        )
