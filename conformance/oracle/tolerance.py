"""A step's error, and how much of it rounding explains. docs/oracle.md gives the reasons."""

from dataclasses import dataclass, replace

import numpy as np

from conformance.oracle.trace import Expected, Finding
from conformance.worker.protocol.decoding import Trace
from conformance.worker.protocol.dtypes import fp32_floor
from conformance.worker.protocol.records import Floats
from conformance.worker.protocol.truth import TruePath
from conformance.worker.protocol.verdicts import Blame, Cause

MEDIAN_FACTOR = 2.0
WORST_STEP_FACTOR = 3.0
USELESS_CONTROL_OF_SPREAD = 1 / 3
# The worst-step limit is at most this many times the control's median, whatever its outliers.
WIDEST_WORST_STEP = 20.0
# A step at which a router may choose another expert is held to the logits' spread instead.
FLIP_OF_SPREAD = 2.0
FLIP_TAIL_FACTOR = 2.5
FLIP_MARGIN_FACTOR = 4.0
FLIPPING_SHARE_OF_STEPS = 0.25
# Later steps read the keys of a position at which an expert flipped, and are off by up to this.
AFTER_FLIP_OF_SPREAD = 0.012
# An fp32 control may raise fp32's floor by this factor at most, which is about bf16's limit.
MOST_FP32_WIDENING = 100.0
# A device that rounds to nearest, and only in some products, has this share of a control's error.
_LEAST_SHARE_OF_CONTROL = 1 / 8


def step_errors(trace: Trace, truth: Trace) -> Floats:
    """The RMS difference over the watched logits, with the mean removed."""
    errors: Floats = _difference(trace, truth).std(axis=1)
    return errors


def tail_errors(trace: Trace, truth: Trace) -> Floats:
    """The error in the log-sum-exp of the other tokens, which shows a spike among them."""
    errors: Floats = np.abs(trace.tail - truth.tail - _difference(trace, truth).mean(axis=1))
    return errors


def _difference(trace: Trace, truth: Trace) -> Floats:
    return trace.logits.astype(np.float64) - truth.logits


def first_non_finite(trace: Trace, truth: Trace) -> int | None:
    bad = (trace.invalid > 0) | (trace.masked > truth.masked)
    bad |= ~np.isfinite(trace.logits).all(axis=1) | ~np.isfinite(trace.tail)
    return int(bad.argmax()) if bad.any() else None


@dataclass(frozen=True)
class Tolerance:
    """The limits on one path's errors."""

    median: float
    step: float
    tail: float
    flip: float  # the limit for a step at which routing flipped
    may_flip: np.ndarray  # for each step
    unstable: Floats  # the limit for a step at which the control itself is over `step`; else 0
    own: Floats | float = 0.0  # on an engine's reply: each step's limit by its control's error

    @property
    def near_tie(self) -> float:
        """The widest gap between two logits that their errors can close."""
        return float(np.sqrt(2) * self.step)

    @property
    def near_ties(self) -> Floats:
        """`near_tie` for each step, which is wider where rounding moves the scores most."""
        widths: Floats = np.sqrt(2) * np.maximum(self.step, np.maximum(self.unstable, self.own))
        return widths

    @property
    def near_tie_at_a_flip(self) -> float:
        return float(np.sqrt(2) * self.flip)


def spread(truth: Trace) -> float:
    return float(np.median(truth.logits.std(axis=1)))


def unfit_dtype(expected: Expected) -> Finding | None:
    """A bad control never widens the tolerance: it ends the case."""
    control, truth = expected.control, expected.trace
    if control is None:
        return None
    verdict = f"{expected.dtype} does not suit this model. On {expected.name}, even on the CPU,"
    if (step := first_non_finite(control, truth)) is not None:
        problem = f"{verdict} the scores at step {step + 1} are not finite. Use a wider dtype."
        return Finding(problem, cause=Cause.NON_FINITE, blame=Blame.MODEL)
    error = float(np.median(step_errors(control, truth)))
    if not expected.is_coarse and error > USELESS_CONTROL_OF_SPREAD * spread(truth):
        problem = (
            f"{verdict} rounding moves the top logits by {error:.2g}, and their standard deviation "
            f"is only {spread(truth):.2g}. Use a wider dtype."
        )
        return Finding(problem, cause=Cause.UNSUPPORTED_DTYPE, blame=Blame.MODEL)
    return None


def _floor(truth: Trace) -> float:
    return fp32_floor(spread(truth), float(np.median(np.abs(truth.logits))))


def widening(expected: Expected) -> float:
    """The most by which its control can raise any of fp32's floors, as a factor."""
    control, truth = expected.control, expected.trace
    if control is None or first_non_finite(control, truth) is not None:
        return 1.0
    errors, tails = step_errors(control, truth), tail_errors(control, truth)
    largest = max(MEDIAN_FACTOR * np.median(errors), errors.max(), tails.max())
    return max(1.0, float(largest) / _floor(truth))


def has_the_size_of_the_control(error: float, paths: list[Expected]) -> bool:
    """Whether a device's median error is like that of these paths' controls."""
    if any(map(unfit_dtype, paths)):
        return False
    medians = [np.median(step_errors(each.control, each.trace)) for each in paths if each.control]
    return bool(
        _LEAST_SHARE_OF_CONTROL * np.median(medians) <= error <= MEDIAN_FACTOR * max(medians)
    )


def _with_fp32_control(plain: Expected, control: Trace) -> Expected:
    """A bad control is left out, so that the floor holds."""
    expected = replace(plain, control=control, is_fp32_control=True)
    if unfit_dtype(expected):
        return plain
    errors, floor = step_errors(control, plain.trace), _floor(plain.trace)
    if MEDIAN_FACTOR * np.median(errors) > MOST_FP32_WIDENING * floor:
        return plain
    # `cache_agrees` was decided by the floor. If rounding alone exceeds that, False means nothing.
    return replace(
        expected, cache_agrees=plain.cache_agrees or MEDIAN_FACTOR * errors.max() > floor
    )


def expected_from(
    path: TruePath, dtype: str = "fp32", control: Trace | None = None, is_fp32_control: bool = False
) -> Expected:
    expected = Expected(**vars(path), dtype=dtype, control=None if is_fp32_control else control)
    if is_fp32_control and control:
        expected = _with_fp32_control(expected, control)
    if expected.routing is None or unfit_dtype(expected):
        return expected
    return replace(expected, tie_margin=_tie_margin(tolerance(expected).median, expected))


def _tie_margin(median_limit: float, expected: Expected) -> float:
    return FLIP_MARGIN_FACTOR * median_limit / max(spread(expected.trace), fp32_floor())


def after_unseen_flips(expected: Expected) -> Tolerance | None:
    """The limits if an expert flipped at an earlier position. None if that cannot be the case."""
    margins = expected.routing_margins
    is_fp32 = expected.control is None or expected.is_fp32_control
    if is_fp32 or margins is None or np.isnan(margins).all():
        return None
    usual = tolerance(expected)
    median = max(usual.median, AFTER_FLIP_OF_SPREAD * spread(expected.trace))
    step = max(usual.step, WORST_STEP_FACTOR * median)
    return replace(usual, median=median, step=step, tail=max(usual.tail, step))


def tolerance(expected: Expected, is_routing_held: bool = False) -> Tolerance:
    truth, scale = expected.trace, spread(expected.trace)
    median = _floor(truth)
    step = tail = WORST_STEP_FACTOR * median
    most = MOST_FP32_WIDENING * step if expected.is_fp32_control else np.inf
    errors: Floats = np.zeros(len(truth))
    if expected.control is not None:
        errors = step_errors(expected.control, truth)
        typical = float(np.median(errors))
        widest = min(WIDEST_WORST_STEP * typical, most)
        median = max(median, MEDIAN_FACTOR * typical)
        step = max(step, min(WORST_STEP_FACTOR * float(errors.max()), widest))
        worst_tail = float(tail_errors(expected.control, truth).max())
        tail = max(step, min(WORST_STEP_FACTOR * worst_tail, widest))
    if expected.is_given:  # rounding's worst in thousands of choices is beyond its worst in 32
        step = max(step, WORST_STEP_FACTOR * median)
        tail = max(tail, step)
    if expected.whole:
        least = tolerance(expected.whole)
        median, step, tail = max(median, least.median), max(step, least.step), max(tail, least.tail)
    may_flip = np.zeros(len(truth), dtype=bool)
    if expected.routing_margins is not None and not is_routing_held:
        may_flip = expected.routing_margins <= _tie_margin(median, expected)  # NaN is not
    flip = max(step, FLIP_OF_SPREAD * scale)
    # Among thousands of free steps, rounding alone changes a rare one wholly. The control shows
    # which, and no limit that the control itself exceeds may hold there.
    ceiling = np.where((errors > step) & bool(expected.is_given), np.inf, min(flip, most))
    unstable = np.where(errors > step, np.minimum(WORST_STEP_FACTOR * errors, ceiling), 0.0)
    own = np.minimum(WORST_STEP_FACTOR * MEDIAN_FACTOR * errors, ceiling)
    return Tolerance(median, step, tail, flip, may_flip, unstable, own if expected.is_given else 0)
