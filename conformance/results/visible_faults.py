"""The size of fault that a check would have failed on, by the limits that it really applied."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from conformance.worker.protocol.records import StrEnum


class FaultKind(StrEnum):
    """What is wrong, and with it the unit of a `size`. docs/statements.md explains each."""

    LOGIT_ERROR = "logit-error"  # at every step of one prompt
    TOKEN_GAP = "token-gap"  # by which the reference prefers its own token to a chosen one
    PRODUCT_GAIN = "product-gain"  # these three are shares of the true value
    OPERATOR_GAIN = "operator-gain"
    MODULE_GAIN = "module-gain"
    RANDOM_TOKENS = "random-tokens"  # these three are shares of all tokens
    SECOND_BEST_TOKENS = "second-best-tokens"
    STRAY_DRAWS = "stray-draws"
    TEMPERATURE = "temperature"  # a factor


class VisibleFault(BaseModel):
    """Any larger fault of this kind would have made the case fail."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    kind: Annotated[FaultKind | str, Field(union_mode="left_to_right")]  # or a later release's
    size: float = Field(gt=0)
    spread: float | None = None  # of the top logits, for a size in logits
    is_floor: bool = False  # of fp32, whose own rounding is measured only once this is exceeded


def largest(faults: Iterable[VisibleFault]) -> tuple[VisibleFault, ...]:
    """Of each kind, the one size that holds wherever the fault is."""
    found: dict[str, VisibleFault] = {}
    for fault in faults:
        if (other := found.setdefault(fault.kind, fault)) is not fault:
            found[fault.kind] = VisibleFault(
                kind=fault.kind,
                size=max(fault.size, other.size),
                spread=min(filter(None, (fault.spread, other.spread)), default=None),
                is_floor=fault.is_floor or other.is_floor,
            )
    return tuple(found.values())
