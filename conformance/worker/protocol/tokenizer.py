"""What a tokenizer makes of text, and of ids."""

from typing import Optional

from .checkpoints import ModelFiles
from .exchanges import ApiRequest
from .frames import ModelRequest, Request
from .records import Messages, Record


class TokenizerReport(Record):
    """What a tokenizer made of some texts and a conversation."""

    ids: dict[str, list[int]]
    rendered_chat: Optional[str]
    broken_habit: Optional[str]


class RoundTrip(Record):
    """What became of one text."""

    ids: list[int]  # as `tokenizer(text)` gives them
    exact: str  # decoded with the clean-up of spaces turned off
    plain: str  # decoded as a user does it, with no argument
    in_a_batch: str  # `batch_decode` of `ids`, skipping special tokens
    has_unknown: bool  # the vocabulary lacks some of its characters
    from_file: Optional[str] = None  # by tokenizer.json alone, with no transformers around it


class TokenizerUse(Record):
    """What became of some texts, by name."""

    texts: dict[str, RoundTrip]
    special_ids: list[Optional[int]]  # BOS and EOS
    keeps_spaces: bool  # it is byte-pair, so it has no spaces of its own making to clean up


class UseTokenizer(Request[TokenizerUse]):
    """Encode and decode each text with the calls that users make."""

    files: ModelFiles
    texts: dict[str, str]


class Tokenize(Request[TokenizerReport]):
    """`true_ids`, the reference's, serve only to tell which day its chat template saw."""

    files: ModelFiles
    texts: dict[str, str]
    messages: Messages
    true_ids: Optional[dict[str, list[int]]] = None


class DecodeIds(ModelRequest[list[str]]):
    """Decode each sequence of ids."""

    sequences: list[list[int]]


class Spelling(Record):
    """What the checkpoint's tokenizer and an engine's own made of a text. None is not shown."""

    text: str
    true_ids: list[list[int]]  # by transformers, and by tokenizer.json alone; with any BOS
    true_texts: list[str]  # the right ways of decoding the text's own ids, the usual one first
    bos: Optional[int]
    ids: Optional[list[int]] = None
    count: Optional[int] = None  # of the tokens in a completion's prompt
    decoded: Optional[str] = None
    # The requests that gave those three, if the engine is a server.
    encoded_by: Optional[ApiRequest] = None
    counted_by: Optional[ApiRequest] = None
    decoded_by: Optional[ApiRequest] = None


class Spell(ModelRequest[Spelling]):
    """Have an engine's own tokenizer encode and decode the strings, joined into one text."""

    strings: list[str]
    as_prompt: bool = False  # also count the tokens that a completion makes of the text
