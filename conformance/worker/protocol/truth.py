"""The reference's continuations, and their controls."""

from dataclasses import field, replace
from typing import Optional

from .decoding import RouterChoices, Trace
from .dtypes import Approximation
from .frames import Call, ModelRequest
from .media import Medium
from .records import Floats, Integers, Record


class TruePath(Record):
    """A prompt, the reference's continuation, and the truth at each step of it."""

    name: str
    prompt: list[int] = field(repr=False)
    tokens: list[int] = field(repr=False)
    watched: Integers = field(repr=False)
    trace: Trace = field(repr=False)
    routing_margins: Optional[Floats] = None  # None for a dense model; NaN where not measured
    routing: Optional[list[RouterChoices]] = field(default=None, repr=False)
    in_one_pass: bool = True
    cache_agrees: bool = True  # whether stock transformers' cached decoding gave the truth
    medium: Optional[Medium] = None
    is_given: Optional[bool] = None  # the tokens are an engine's, and not the reference's
    shares_a_pass: Optional[bool] = None  # one pass gives the truth of all paths with this mark


class Truth(Record):
    """The reference's paths."""

    paths: list[TruePath]
    skip: Optional[str] = None  # why the model has none

    def as_sent(self) -> "Truth":
        """Without a lab's images and audios: who asked has them, and the store needs none."""
        paths = [replace(p, medium=p.medium and p.medium.without_contents()) for p in self.paths]
        return replace(self, paths=paths)


class Continuations(Truth):
    """The reference's greedy continuations of some prompts."""

    eos: list[int] = field(default_factory=list)
    rope_switch: Optional[int] = None


class LongContinuations(Truth):
    """Continuations across a model's boundaries."""

    untested: list[int] = field(default_factory=list)


class ShapePaths(Truth):
    """Short continuations of a prompt of each length, and then of the rows of a batch."""

    rows: int = 0  # how many of the last paths are those rows
    beyond: Optional[int] = None  # a length at which a dynamic RoPE changes its frequencies


class Sequence(Record):
    """A prompt with its reply."""

    tokens: list[int]


class Approximate(ModelRequest[None]):
    """Have a control compute as inexactly as its target declares."""

    approximations: list[Approximation]


class TrueContinuations(ModelRequest[Continuations]):
    """Compute the reference for some texts, by name."""

    prompts: dict[str, str]
    steps: int
    medium: Optional[Medium] = None


class TrueShapes(ModelRequest[ShapePaths]):
    """Compute it after the first tokens of a text, and after `rows` short pieces of it."""

    text: str
    lengths: list[int]
    rows: int
    steps: int


class TrueAfter(ModelRequest[Truth]):
    """Compute the reference for some lists of ids, by name."""

    prompts: dict[str, list[int]]
    steps: int


class TrueAlong(ModelRequest[Truth]):
    """Compute the reference along tokens that it did not choose, as one path.

    Each of them is among the watched tokens of its step: in the last place, if it ranks lower.
    """

    prompt: list[int]
    tokens: list[int]


class TrueLongContinuations(ModelRequest[LongContinuations]):
    """Compute it across `lengths`, and across the config's boundaries up to `longest_named`."""

    text: str
    lengths: list[int]
    longest_named: int
    steps: int


class TryOut(ModelRequest[Sequence]):
    """Generate three tokens, to see whether the model can at all."""


class InSharedPasses(ModelRequest[None]):
    """Answer several requests in shared passes. Each reply is sent as a `Part` once it is there."""

    calls: list[Call]


class Control(ModelRequest[list[Trace]]):
    """Repeat the reference's computation with a model that rounds as the cell does."""

    paths: list[TruePath]
    kv_cache: Optional[str] = None
