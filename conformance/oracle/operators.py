"""Judge each operator's noise and gain. docs/operators-and-layers.md gives the reasons."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from conformance.oracle.gain import STANDARD_ERRORS, gain_of, in_words, uncertainty, visible_gain
from conformance.oracle.trace import Finding, Judged
from conformance.results.inner_errors import OperatorError, rounded
from conformance.results.visible_faults import FaultKind, VisibleFault, largest
from conformance.worker.protocol.verdicts import Cause
from conformance.worker.protocol.watching import ErrorSums, OperatorCalls

NOISE_LIMIT = 3.0  # times an ideal kernel's
GAIN_OF_EPSILON = 0.1
WORST_ELEMENT_LIMIT = 16.0  # times the ideal error of the element and its row
_BIAS_FACTOR = 3.0


class Limits(NamedTuple):
    """The limits on some calls' errors."""

    noise: float
    gain: float
    element: float


@dataclass(frozen=True)
class JudgedCalls:
    """Some calls of one operator, and the test on which they did worst."""

    calls: OperatorCalls
    used: float  # of the tolerance; infinite where no error is allowed
    how: str  # the rest of a sentence that begins with the operator

    @property
    def noise(self) -> float | None:
        sums = self.calls.sums
        return math.sqrt(sums.error / sums.ideal_error) if sums.ideal_error else None

    @property
    def gain(self) -> float | None:
        return gain_of(self.calls.sums) if self.calls.sums.signal else None


class JudgedOperator(OperatorError):
    """An `OperatorError` with the calls that it sums up. Those are not stored."""

    by_shape: list[JudgedCalls]
    pooled: JudgedCalls
    worst: JudgedCalls


def _judge_operator(group: list[OperatorCalls]) -> JudgedOperator:
    by_shape = [judge_calls(each) for each in group if each.judged]
    pooled = judge_calls(calls := reduce(_pooled, group))
    # Pooled calls reveal a smaller gain. One shape's calls reveal a fault of that shape alone.
    shape = max(by_shape, key=lambda each: each.used, default=pooled)
    worst = shape if shape.used > 1 or shape.used >= pooled.used else pooled
    problem = None if worst.used <= 1 else _problem(worst, by_shape)
    noises = [each.noise for each in by_shape if each.noise is not None]
    return JudgedOperator(
        name=calls.name,
        dtype=calls.dtype,
        calls=calls.calls,
        judged=calls.judged,
        noise=rounded(max(noises, default=None)),
        gain=rounded((worst if problem else pooled).gain),
        used=rounded(worst.used) if by_shape else None,
        shapes=worst.calls.shapes,
        problem=problem,
        why_not=calls.why_not,
        by_shape=by_shape,
        pooled=pooled,
        worst=worst,
    )


def _problem(worst: JudgedCalls, by_shape: list[JudgedCalls]) -> str:
    calls, wrong = worst.calls, sum(each.used > 1 for each in by_shape)
    where = f", in {calls.module}" if calls.module else ""
    extent = f" It is wrong at {wrong} of {len(by_shape)} shapes."
    sentence = f"{calls.name}, {calls.shapes} in {calls.dtype}, {worst.how}{where}."
    return sentence + (extent if wrong and len(by_shape) > 1 else "")


def judge_calls(calls: OperatorCalls) -> JudgedCalls:
    sums = calls.sums
    if sums.non_finite:
        return JudgedCalls(
            calls,
            math.inf,
            f"gives {_share(sums.non_finite, sums)} that are NaN, infinite or unmasked",
        )
    if sums.inexact:
        return JudgedCalls(
            calls, math.inf, f"gets {_share(sums.inexact, sums)} wrong that must be exact"
        )
    if not sums.ideal_error:
        return JudgedCalls(calls, 0.0, "is exact")
    limits, noise = limits_of(sums, calls.epsilon), math.sqrt(sums.error / sums.ideal_error)
    gain, rounding = gain_of(sums) if sums.signal else 0.0, "times the error of ideal rounding"
    tests = [
        (noise / limits.noise, f"has {noise:,.1f} {rounding}"),
        (sums.worst / limits.element, f"has an element with {sums.worst:,.0f} {rounding}"),
        (abs(gain) / limits.gain, in_words(gain)),
    ]
    if gain**2 * sums.signal > sums.error / 4:  # the gain is then the reason for the noise
        tests.reverse()
    used, how = max(tests)
    return JudgedCalls(calls, used, next((how for share, how in tests if share > 1), how))


def limits_of(sums: ErrorSums, epsilon: float, standard_errors: float = STANDARD_ERRORS) -> Limits:
    gain = math.inf
    if sums.signal:
        bias = math.sqrt(sums.may_be_biased / sums.signal)
        gain = GAIN_OF_EPSILON * epsilon + uncertainty(sums, standard_errors) + _BIAS_FACTOR * bias
    return Limits(
        NOISE_LIMIT * (1 + 2 / math.sqrt(max(1, sums.elements))), gain, WORST_ELEMENT_LIMIT
    )


def ranked_operators(seen: Iterable[OperatorCalls]) -> list[JudgedOperator]:
    """Worst first."""
    groups: dict[tuple[str, str], list[OperatorCalls]] = {}
    for calls in seen:
        groups.setdefault((calls.name, calls.dtype), []).append(calls)
    operators = map(_judge_operator, groups.values())
    return sorted(operators, key=lambda each: (-each.worst.used, not each.judged))


def judge_operators(operators: list[JudgedOperator]) -> Finding:
    """`operators` come worst first."""
    count = sum(bool(each.judged) for each in operators)
    judged = Judged(
        "the model", count, len(operators), "operator", "the others have no CPU version"
    )
    if not count:
        return Finding(judged=judged)
    first, others = operators[0], sum(each.problem is not None for each in operators[1:])
    problem = first.problem
    if problem and others:
        problem += f" {others} other operator{' is' if others == 1 else 's are'} wrong too."
    used = first.worst.used if math.isfinite(first.worst.used) else None
    cause = Cause.NON_FINITE if first.worst.calls.sums.non_finite else Cause.MISMATCH
    visible = () if problem else largest(_visible_gains(operators))
    return Finding(problem, used, cause, judged=judged, visible_faults=visible)


def _visible_gains(operators: list[JudgedOperator]) -> Iterator[VisibleFault]:
    """For each operator, the gain in all of its calls that would show, as gain or as noise."""
    for calls in (each.pooled.calls for each in operators):
        if (sums := calls.sums).signal and sums.ideal_error:
            limits = limits_of(sums, calls.epsilon)
            noise = limits.noise * math.sqrt(sums.ideal_error) + math.sqrt(sums.error)
            size = min(visible_gain(sums, limits.gain), noise / math.sqrt(sums.signal))
            kind = FaultKind.PRODUCT_GAIN if calls.is_product else FaultKind.OPERATOR_GAIN
            yield VisibleFault(kind=kind, size=size)


def _pooled(first: OperatorCalls, second: OperatorCalls) -> OperatorCalls:
    return replace(
        first,
        shapes="at all its shapes",
        module="",
        calls=first.calls + second.calls,
        judged=first.judged + second.judged,
        sums=first.sums.pooled(second.sums),
        why_not=first.why_not or second.why_not,
    )


def _share(count: int, sums: ErrorSums) -> str:
    return f"{count:,} of {max(count, sums.elements + sums.non_finite):,} elements"
