"""Decoding on a device, forced along the reference's tokens or free."""

from dataclasses import field, replace
from typing import NamedTuple, Optional

from .frames import ModelRequest
from .media import Medium
from .records import Floats, Integers, Record
from .verdicts import Cause, Evidence


class Trace(Record):
    """The scores of a decoding, with a row for each step."""

    logits: Floats  # of the reference's top tokens, in the reference's order
    tail: Floats  # the log-sum-exp of all other tokens
    best: Integers  # this side's own best token
    invalid: Integers  # how many scores are NaN or +inf
    masked: Integers  # how many are -inf, which some models use on purpose

    def __len__(self) -> int:
        return len(self.logits)

    def first(self, steps: int) -> "Trace":
        return replace(self, **{name: values[:steps] for name, values in vars(self).items()})


class RouterChoices(Record):
    """What one router of a mixture of experts chose, with a row for each position."""

    width: int  # the number of experts
    experts: Integers
    margins: Floats


class ForcedPath(Record):
    """What a worker needs in order to follow the reference. It is not told the true scores."""

    prompt: list[int]
    tokens: list[int]
    watched: Integers  # the ids whose scores are kept at each step
    routing: Optional[list[RouterChoices]] = None
    tie_margin: float = 0.0
    medium: Optional[Medium] = None
    # The check has already had this prompt computed in full, or one that begins with it.
    was_prefilled: Optional[bool] = None


class Departure(NamedTuple):
    """A token that an engine chose in place of the path's."""

    step: int
    token: int


class Observed(Record):
    """What a device did when forced along a path."""

    prompt: list[int]
    tokens: list[int]
    calls: int
    trace: Trace
    is_routing_held: bool = False  # to the reference's choices, wherever they were near a tie
    # The rest is for engines. With weaker evidence, `tokens` are their choices, -1 if unknown.
    evidence: Evidence = Evidence.LOGITS
    is_partial: bool = False
    text: Optional[str] = None
    complaint: Optional[str] = None
    cause: Cause = Cause.MISMATCH  # of the complaint
    unseen: list[int] = field(default_factory=list)  # steps at which the reply shows nothing
    ended: bool = False  # at an EOS, so that no later step was due
    first_tokens: int = 0  # how many steps began a reply, and so came from prefill
    cached: Optional[int] = None  # the prompt's tokens that came from a prefix cache, if told
    # Where the engine left the path, and its own scores of that step do not name the token.
    departures: list[Departure] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what the reply cannot show, in whole sentences


class Force(ModelRequest[list[Observed]]):
    """Decode along the paths, all of one number of steps, as one batch."""

    paths: list[ForcedPath]


class Generate(ModelRequest[list[int]]):
    """Generate greedily with nothing of ours in the loop; the reply begins with the prompt."""

    prompt: list[int]
    max_new_tokens: int
    eos_token_id: Optional[int] = None
    medium: Optional[Medium] = None
    begun: int = 0  # how many of the prompt's last tokens are the reply's first


class Complete(ModelRequest[str]):
    """Continue a text greedily."""

    text: str
    max_new_tokens: int
