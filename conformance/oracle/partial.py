"""Fit a path to a server's log-probabilities, which cover only the likeliest tokens."""

from dataclasses import replace

import numpy as np

from conformance.oracle.trace import Expected, Observed, Trace


def narrowed(expected: Expected, observed: Observed) -> tuple[Expected, Observed]:
    """Both over the tokens that the server showed, so that the control measures the same.

    What cannot be known is given no error: the tail, which is lost in the rounding of the
    likeliest token's probability, and a token that the server's spelling does not tell apart.
    """
    width = observed.trace.logits.shape[1]

    def cut(trace: Trace) -> Trace:
        logits = trace.logits[:, :width]
        return replace(trace, logits=logits, tail=logits.mean(axis=1, dtype=np.float64))

    truth = cut(expected.trace)
    seen, true_logits = observed.trace.logits, truth.logits[: len(observed.trace)]
    unknown = np.isnan(seen)
    shift = np.nansum(seen - true_logits, axis=1) / np.maximum(1, (~unknown).sum(axis=1))
    logits = np.where(unknown, true_logits + shift[:, None], seen)
    return (
        replace(
            expected,
            watched=expected.watched[:, :width],
            trace=truth,
            control=expected.control and cut(expected.control),
        ),
        replace(observed, trace=cut(replace(observed.trace, logits=logits))),
    )
