"""Prompts as ids, for an engine's free replies."""

from typing import Optional

from .checkpoints import ModelFiles
from .frames import Request
from .records import Record


class EncodedPrompts(Record):
    """Some prompts by name, and the model's limits. A limit is None if its config names none."""

    ids: dict[str, list[int]]
    context: Optional[int]  # the most tokens for which one pass gives the truth of every step
    vocabulary: Optional[int]


class EncodePrompts(Request[EncodedPrompts]):
    """Encode each text with the checkpoint's tokenizer."""

    files: ModelFiles
    texts: dict[str, str]
