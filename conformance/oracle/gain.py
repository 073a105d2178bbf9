"""An error's size, and its systematic part: its slope against the true value."""

import math

from conformance.worker.protocol.watching import ErrorSums

STANDARD_ERRORS = 6.0  # a night makes millions of such tests


def gain_of(sums: ErrorSums) -> float:
    """The smaller of the error's slope, and that slope less the slope of ideal rounding.

    On few distinct values even ideal rounding has a slope, and a correct kernel may have it too.
    """
    return min(sums.slope, sums.slope - sums.ideal_slope, key=abs) / sums.signal


def uncertainty(sums: ErrorSums, standard_errors: float = STANDARD_ERRORS) -> float:
    """The most that unbiased errors of this size give by chance."""
    return standard_errors * math.sqrt(sums.scatter) / sums.signal


def visible_gain(sums: ErrorSums, limit: float) -> float:
    """The added gain that exceeds this limit, whichever its sign.

    It must outweigh the gain that is there, and the uncertainty that it adds itself. For that, the
    weights keep each element's part of the signal under 1.
    """
    own = max(abs(sums.slope), abs(sums.slope - sums.ideal_slope)) / sums.signal
    left = 1 - STANDARD_ERRORS / math.sqrt(sums.signal)
    return (limit + own) / left if left > 0 else math.inf


def relative_error(sums: ErrorSums) -> float:
    return math.sqrt(sums.error / sums.signal) if sums.signal else 0.0


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def in_words(gain: float) -> str:
    return f"is {percent(abs(gain))} {'high' if gain > 0 else 'low'}"
