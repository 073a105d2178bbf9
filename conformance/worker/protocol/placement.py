"""Where a loaded model runs, what it compiles, and how fast it is."""

from dataclasses import field
from typing import Optional

from .frames import ModelRequest
from .quantisation import Scheme
from .records import Record, StrEnum


class TensorInfo(Record):
    """Where a weight or a layer's output lies, and in which dtype."""

    name: str
    device: str
    dtype: str
    size: int
    kept_in_fp32: bool = False  # the model's class asks for fp32 here
    loaded_in_fp32: bool = False  # it was fp32 before the stack placed it
    quantisable: bool = False  # a matrix that is no embedding, head or router


class Placement(Record):
    """Where, and in which dtype, a model keeps its weights and computes."""

    fallbacks: list[str]  # a sentence for each fallback to the CPU that the stack reports
    device: str  # where its tensors belong, which for some stacks is the host
    weights: Optional[list[TensorInfo]]  # the float ones; None where the stack hides them
    weights_dtype: str
    outputs: Optional[list[TensorInfo]]
    scheme: Optional[Scheme]
    is_reported: bool = False  # the stack hides its tensors, but does report fallbacks
    cpu_operators: list[str] = field(default_factory=list)  # that fell back, as `aten::silu`
    why_unwatched: Optional[str] = None  # why profiling failed; a silent fallback may be missed
    set_apart: Optional[str] = None  # a sentence on the weights of a live model that are not listed


class Workload(StrEnum):
    """A way of generating that uses operators of its own."""

    SAMPLING = "sampling"
    BEAMS = "beam search"
    LONG_PROMPT = "a long prompt"


class Fallbacks(Record):
    """The operators that ran on the CPU during one workload."""

    operators: list[str]
    why_unwatched: Optional[str] = None


class Compilations(Record):
    """The graphs that one generation had compiled."""

    count: int
    tokens: int
    compiling_tokens: Optional[int] = None  # how many of them needed a new graph

    def or_larger(self, earlier: Optional["Compilations"]) -> "Compilations":
        return earlier if earlier and earlier.count >= self.count else self

    @property
    def is_one_for_each_token(self) -> bool:
        """A backend that pads to buckets compiles for a few tokens, and a short run shows none."""
        return self.tokens >= 8 and (self.compiling_tokens or 0) >= 0.75 * self.tokens

    def __str__(self) -> str:
        text = f"{self.count} graph(s) for {self.tokens} new token(s)"
        if self.is_one_for_each_token:
            return f"{text}, of which {self.compiling_tokens} needed a new one"
        return text


class Timing(Record):
    """How fast a warm model generated. A figure is None if the stack does not show it."""

    tokens_per_second: float  # after the first token, where the time of that is known
    first_token_seconds: Optional[float] = None
    peak_bytes: Optional[int] = None
    host_was_shared: bool = False  # other work ran beside it, so it is compared with nothing

    def __str__(self) -> str:
        parts = [f"{self.tokens_per_second:,.1f} tokens/s"]
        if self.first_token_seconds:
            parts.append(f"first token in {self.first_token_seconds * 1e3:,.1f} ms")
        if self.peak_bytes:
            parts.append(f"peak {self.peak_bytes / 1e9:,.2f} GB")
        return ", ".join(parts) + " (on a shared host)" * self.host_was_shared


class ObservePlacement(ModelRequest[Placement]):
    """Generate two tokens, and report the devices and dtypes that were used."""


class FindFallbacks(ModelRequest[Fallbacks]):
    """Generate two tokens with this workload, and name the operators that ran on the CPU."""

    work: Workload
    longest: int  # the tokens of a long prompt, if the model allows so many


class TakeTiming(ModelRequest[Optional[Timing]]):
    """Sum up the free generations since this was last asked."""
