"""The reference's replies to whole requests, as text."""

from dataclasses import field
from typing import Optional

from .exchanges import ApiRequest
from .frames import ModelRequest
from .records import Record
from .truth import Truth

REPLACEMENT = "\ufffd"  # what a decoder writes for bytes that are no character


class PlainReply(Record):
    """The reference's greedy reply, up to its first end token."""

    request: ApiRequest
    # What each token adds to the text. A character that spans tokens belongs to the last of them.
    pieces: list[str]
    ends: bool  # an end token follows


class Token(Record):
    """A token of the vocabulary."""

    id: int
    text: str


class PlainReplies(Truth):
    """A reply for each path, and what else the checks of the chat contract need of the model."""

    replies: list[PlainReply] = field(default_factory=list)
    end_tokens: list[Token] = field(default_factory=list)
    word: Optional[Token] = None  # a token of a few letters, whose text is the same anywhere
    split_characters: str = ""  # those of the replies and the samples that span tokens
    writes_invalid_text: bool = False  # a reply holds bytes that are not UTF-8
    may_think: bool = False  # its chat template knows of thoughts
    can_skip_thought: bool = False  # with `enable_thinking` off, the prompt ends the thought


class TruePlainReplies(ModelRequest[PlainReplies]):
    """Compute the reference for the requests that the model can take."""

    requests: list[ApiRequest]
    steps: int
    sample_characters: str
