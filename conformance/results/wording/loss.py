"""A quantised cell's loss in words."""

from conformance.results.case import Case
from conformance.results.quality import Quality


def nats(kl: float | None) -> str:
    if not kl:
        return "–" if kl is None else "0"
    return f"{kl:,.1f}" if round(kl, 1) >= 10 else f"{kl:#.2g}"


def kl_in_words(kl: float | None, quality: Quality | None) -> str:
    """Such as `0.19` or `at least 0.17`; empty if none was measured."""
    return "" if kl is None else "at least " * bool(quality and quality.is_lower_bound) + nats(kl)


def loss_figures(case: Case | None) -> list[str]:
    """Such as `KL 0.19` and `same top token 74.2%`."""
    if case is None:
        return []
    figures = [] if case.kl is None else [f"KL {kl_in_words(case.kl, case.quality)}"]
    if case.top1_agreement is not None:
        figures.append(f"same top token {case.top1_agreement:.1%}")
    return figures


def loss_in_sentences(
    kl: float | None, top1_agreement: float | None, quality: Quality | None
) -> list[str]:
    """All that was measured against the float parent."""
    sentences = []
    if kl is not None and quality and quality.kl_interval:
        low, high = map(nats, quality.kl_interval)
        sentences.append(
            f"The mean KL from the float parent is {kl_in_words(kl, quality)} (95% interval {low} "
            f"to {high}; 99th percentile {nats(quality.kl_p99)})."
        )
        if quality.is_lower_bound:
            sentences.append("That is a lower bound, since the unlikely tokens count as one.")
    if top1_agreement is not None:
        sentences.append(f"The top token is the parent's at {top1_agreement:.1%} of positions.")
    if quality and quality.file_kl is not None:
        sentences.append(f"The quantised weights alone have a KL of {nats(quality.file_kl)}.")
    return sentences
