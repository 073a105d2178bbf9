"""The size of fault that a target's passes could have seen, in words."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from conformance.catalogue import judges_device
from conformance.dashboard.statement.record import Record
from conformance.results.case import Case, Verdict
from conformance.results.visible_faults import FaultKind, VisibleFault

_FAULTS: dict[str, str] = {
    FaultKind.LOGIT_ERROR: "A logit error at every step of a prompt",
    FaultKind.TOKEN_GAP: "One wrong token, by how far its true logit is below the best",
    FaultKind.PRODUCT_GAIN: "A gain in one kind of matrix product",
    FaultKind.OPERATOR_GAIN: "A gain in any other operator that was judged",
    FaultKind.MODULE_GAIN: "A gain in any one module that was compared",
    FaultKind.RANDOM_TOKENS: "Random tokens in long replies",
    FaultKind.SECOND_BEST_TOKENS: "Second-best tokens in long replies",
    FaultKind.STRAY_DRAWS: "Sampled tokens that top-k or top-p should have removed",
    FaultKind.TEMPERATURE: "A wrong sampling temperature",
}
_RATES = (FaultKind.RANDOM_TOKENS, FaultKind.SECOND_BEST_TOKENS, FaultKind.STRAY_DRAWS)


class Seen(NamedTuple):
    """A fault that one case would have failed on."""

    fault: VisibleFault
    case: Case

    @property
    def extent(self) -> float:
        """What makes the sizes of two models comparable."""
        return self.fault.size / (self.fault.spread or 1)

    @property
    def size(self) -> str:
        kind, size = self.fault.kind, self.fault.size
        if kind in _RATES:
            return f"1 token in {round(1 / size):,}"
        if kind == FaultKind.TEMPERATURE:
            return f"a factor of {size:g}"
        if kind in (FaultKind.LOGIT_ERROR, FaultKind.TOKEN_GAP):
            share = f" ({_rounded_up(100 * self.extent)}% of the spread)"
            return _rounded_up(size) + share * bool(self.fault.spread)
        return f"{_rounded_up(100 * size)}%"


class FaultRow(NamedTuple):
    """One kind of fault in one dtype. The figures hold for each of the `models` that had one."""

    what: str
    dtype: str
    everywhere: Seen  # of the model that is hardest to judge, by its sharpest check
    anywhere: Seen  # by the bluntest check of any model
    models: int
    is_floor: bool


def fault_rows(record: Record) -> Iterator[FaultRow]:
    found: dict[str, dict[str, dict[str, list[Seen]]]] = {}  # by dtype, kind and model
    for case in record.having(Verdict.PASS):
        for fault in case.visible_faults if judges_device(case.check) else ():
            models = found.setdefault(case.dtype, {}).setdefault(fault.kind, {})
            models.setdefault(case.model, []).append(Seen(fault, case))

    def extent(seen: Seen) -> float:
        return seen.extent

    for dtype, kinds in found.items():
        for kind in (kind for kind in _FAULTS if kind in kinds):
            by_model = kinds[kind].values()
            every = [seen for its in by_model for seen in its]
            everywhere = max((min(its, key=extent) for its in by_model), key=extent)
            is_floor = any(seen.fault.is_floor for seen in every)
            yield FaultRow(
                _FAULTS[kind], dtype, everywhere, max(every, key=extent), len(by_model), is_floor
            )


def _rounded_up(size: float) -> str:
    """To two digits. Rounding down would claim a sharper test than was made."""
    places = 1 - math.floor(math.log10(size))
    text = f"{math.ceil(round(size * 10**places, 6)) / 10**places:,.{max(places, 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text
