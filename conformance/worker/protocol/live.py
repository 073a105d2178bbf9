"""A model that is loaded already, in the process that called `conformance.check`."""

from typing import Optional

from .frames import Answer
from .records import Record


class LiveFacts(Record):
    """What a matrix must say of the model."""

    source: str  # a Hub id, or an absolute path
    revision: Optional[str]
    adapter: Optional[str]
    adapter_revision: Optional[str]
    is_merged: bool  # the adapter is added into the weights
    trust_remote_code: bool
    device: str
    dtype: str


class LiveWeights(Record):
    """How the model's weights compare with those in its checkpoint's files."""

    equal: int
    changed: list[str]
    has_unsaved_adapter: bool  # PEFT has added one, which the reference lacks


class LiveAnswer(Record):
    """A reply on the caller's pipe, which has no other way for a log."""

    answer: Answer
    warnings: str  # those since the last reply
