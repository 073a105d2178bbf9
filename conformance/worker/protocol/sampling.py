"""Sampled tokens, and the scores that they were drawn from."""

from typing import Optional

from .frames import ModelRequest
from .records import Floats, Integers, Record


class Sampler(Record):
    """The settings of sampling."""

    temperature: float
    top_k: int  # well below the number of scores recorded, so that ties at the cut are seen
    top_p: float

    def __str__(self) -> str:
        return f"temperature {self.temperature}, top_k {self.top_k} and top_p {self.top_p}"


class Kernel(Record):
    """Where a stack called `torch.multinomial`."""

    kind: str  # of device
    dtype: str


class Draws(Record):
    """Sampled tokens and the scores that they were drawn from, by row and then by step."""

    tokens: Integers
    ids: Integers  # of the highest scores, best first
    logits: Floats
    finite: bool
    rounding: float  # the epsilon of the dtype that the sampler works in
    vocabulary: int = 0
    kernel: Optional[Kernel] = None  # None if the stack did not draw through torch


class Sample(ModelRequest[Draws]):
    """Sample some rows from one prompt."""

    text: str
    rows: int
    steps: int
    seed: int
    sampler: Sampler
    model_steps: Optional[int] = None  # after these, the scores may be made from earlier ones


class SampleWide(ModelRequest[Draws]):
    """Draw from made-up scores of that many tokens."""

    kernel: Kernel
    vocabulary: int
    rows: int
    steps: int
    sampler: Sampler
