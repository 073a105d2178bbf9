"""Judge each module's own error against the control's at the same place."""

import math
from typing import NamedTuple

from conformance.oracle.gain import (
    gain_of,
    in_words,
    percent,
    relative_error,
    uncertainty,
    visible_gain,
)
from conformance.oracle.trace import Finding, Judged
from conformance.results.inner_errors import ModuleError
from conformance.results.visible_faults import FaultKind, VisibleFault
from conformance.worker.protocol.dtypes import ROUNDING_OF_EPSILON
from conformance.worker.protocol.records import StrEnum
from conformance.worker.protocol.verdicts import Cause
from conformance.worker.protocol.watching import ErrorSums, Replays

NOISE_FACTOR = 3.0
WORST_ROW_FACTOR = 4.0
GAIN_OF_EPSILON = 0.5
LEAST_LIMIT = 2e-5  # of a row's size; other fp32 kernels stay near 1e-6
WORST_FP32_CONTROL = 0.1  # its noise; a worse one widens no limit
_PHASES = {"prefill": "in prefill", "decode": "in decoding"}


class Measure(StrEnum):
    """The ways in which a module's error is measured."""

    NOISE = "noise"
    WORST_ROW = "worst row"
    HIGH = "gain, upwards"
    LOW = "gain, downwards"
    NOT_FINITE = "not finite"
    INEXACT = "inexact"


def _controls(replays: Replays, is_fp32_control: bool) -> dict[str, list[ErrorSums]]:
    """The control's sound errors by site. Both phases count, since decoding has few rows."""
    most = WORST_FP32_CONTROL if is_fp32_control else math.inf
    controls: dict[str, list[ErrorSums]] = {}
    for each in replays.control.errors if replays.control else ():
        if each.sums.signal and not each.sums.non_finite and relative_error(each.sums) <= most:
            controls.setdefault(each.site, []).append(each.sums)
    return controls


def too_noisy(replays: Replays) -> list[str]:
    """The modules in which rounding alone is so large that an output of zeros would pass."""
    errors = replays.control.errors if replays.control else []
    noisy = (each for each in errors if NOISE_FACTOR * relative_error(each.sums) >= 1)
    return list(dict.fromkeys(each.module for each in noisy if not each.sums.non_finite))


def are_within_limits(suspects: list[ModuleError]) -> bool:
    return all(each.ratio <= 1 for each in suspects)


def judge_modules(
    replays: Replays, epsilon: float, is_fp32_control: bool = False
) -> list[ModuleError]:
    """One for each module and phase, in the order in which their worst tensors were made."""
    controls = _controls(replays, is_fp32_control)
    worst: dict[tuple[str, str], ModuleError] = {}
    for each in replays.device.errors:
        key = each.module, each.phase
        error, limit, measure = _measured(each.sums, controls.get(each.site, []), epsilon)
        suspect = ModuleError(
            name=each.module, phase=each.phase, error=error, limit=limit, measure=measure.value
        )
        earlier = worst.get(key)
        if earlier is None or (earlier.ratio <= 1 and suspect.ratio > earlier.ratio):
            worst.pop(key, None)
            worst[key] = suspect
    return list(worst.values())


def visible_module_gain(
    replays: Replays, epsilon: float, is_fp32_control: bool = False
) -> tuple[VisibleFault, ...]:
    """The gain that would show in any one of the compared tensors, in its sharper phase."""
    controls, sizes = _controls(replays, is_fp32_control), dict[str, float]()
    for each in replays.device.errors:
        sums = each.sums
        limits = _limits(sums, controls.get(each.site, []), epsilon)
        size = limits.noise + relative_error(sums)
        size = min(size, visible_gain(sums, limits.gain)) if sums.signal else size
        sizes[each.site] = min(size, sizes.get(each.site, size))
    if not sizes or not math.isfinite(size := max(sizes.values())):
        return ()
    return (VisibleFault(kind=FaultKind.MODULE_GAIN, size=size, is_floor=not replays.control),)


class _Limits(NamedTuple):
    gain: float
    noise: float
    row: float


def _limits(sums: ErrorSums, controls: list[ErrorSums], epsilon: float) -> _Limits:
    once = ROUNDING_OF_EPSILON * epsilon
    noise = max([once, *map(relative_error, controls)])
    row = max([once, *(each.worst for each in controls)])
    bias = max((abs(gain_of(each)) for each in controls), default=0.0)
    gain = GAIN_OF_EPSILON * epsilon + bias + (uncertainty(sums) if sums.signal else 0.0)
    limits = gain, NOISE_FACTOR * noise, WORST_ROW_FACTOR * row
    return _Limits(*(max(limit, LEAST_LIMIT) for limit in limits))


def _measured(
    sums: ErrorSums, controls: list[ErrorSums], epsilon: float
) -> tuple[float, float, Measure]:
    if sums.non_finite or sums.inexact:
        return math.inf, LEAST_LIMIT, Measure.NOT_FINITE if sums.non_finite else Measure.INEXACT
    if not sums.signal:  # identical
        return 0.0, LEAST_LIMIT, Measure.NOISE
    gain, limits = gain_of(sums), _limits(sums, controls, epsilon)
    tests = [
        (abs(gain), limits.gain, Measure.HIGH if gain > 0 else Measure.LOW),
        (relative_error(sums), limits.noise, Measure.NOISE),
        (sums.worst, limits.row, Measure.WORST_ROW),
    ]
    if tests[0][0] > max(
        tests[0][1], relative_error(sums) / 2
    ):  # the gain is the reason for the others
        return tests[0]
    return max(tests, key=lambda test: test[0] / test[1])


def ranked(suspects: list[ModuleError]) -> list[ModuleError]:
    """The first module that is over its limit, then the others by their error ÷ limit."""
    first = [suspect for suspect in suspects if suspect.ratio > 1][:1]
    return first + sorted((s for s in suspects if s not in first), key=lambda s: -s.ratio)


def when_wrong(name: str, suspects: list[ModuleError]) -> str:
    phases = {each.phase for each in suspects if each.name == name and each.ratio > 1}
    return " and ".join(words for phase, words in _PHASES.items() if phase in phases)


def judge_layers(suspects: list[ModuleError], modules: int) -> Finding:
    """`modules` is the number that the reference ran."""
    count = len({each.name for each in suspects})
    judged = Judged("the model", count, modules, "module")
    if not suspects:
        return Finding(judged=judged)
    first = ranked(suspects)[0]
    used = first.ratio if math.isfinite(first.ratio) else None
    if first.ratio <= 1:
        return Finding(None, used, judged=judged)
    size = percent(first.size)
    how = {
        Measure.NOT_FINITE: "gives NaN or infinity",
        Measure.INEXACT: "gives wrong positions, experts or zeros",
        Measure.HIGH: in_words(first.size),
        Measure.LOW: in_words(-first.size),
        Measure.NOISE: f"is {size} off",
        Measure.WORST_ROW: f"has a row that is {size} off",
    }[Measure(first.measure)]
    problem = f"{first.name} {how} {when_wrong(first.name, suspects)}"
    problem += f", which is {used:,.1f} times what rounding explains." if used else "."
    if others := len({each.name for each in suspects if each.ratio > 1}) - 1:
        problem += f" {others:,} later module{' is' if others == 1 else 's are'} wrong too."
    cause = Cause.NON_FINITE if first.measure == Measure.NOT_FINITE else Cause.MISMATCH
    return Finding(problem, used, cause, judged=judged)
