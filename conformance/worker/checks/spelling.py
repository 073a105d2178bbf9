"""What the checkpoint's tokenizer makes of the strings on which an engine's own is judged."""

from __future__ import annotations

from typing import Any

from ..model.tokenizing import decode_exactly
from ..protocol.frames import Inapplicable
from ..protocol.handlers import handles_with_model
from ..protocol.tokenizer import Spell, Spelling
from .round_trips import from_file_alone


@handles_with_model(Spell)
def spell(loaded: Any, strings: list[str], as_prompt: bool = False) -> Spelling:
    """An engine with a tokenizer of its own answers in place of this."""
    raise Inapplicable("the engine is given token ids, so it uses no tokenizer of its own")


def true_spelling(tokenizer: Any, text: str) -> tuple[Spelling, list[int]]:
    """With the ids that the engine is to decode."""
    own = list(tokenizer.encode(text, add_special_tokens=False))
    exact = decode_exactly(tokenizer, own)
    texts = [exact, str(tokenizer.decode(own)), text]
    if own and str(tokenizer.convert_ids_to_tokens(own[0])).startswith("\u2581"):
        texts.append(f" {exact}")  # SentencePiece's first space, which a server may keep
    ids = list(tokenizer(text)["input_ids"])
    right = [ids]
    # transformers 5 rebuilds some tokenizers: it drops SmolLM2's splitting of digits, for one.
    if (bare := from_file_alone(tokenizer)) and own:
        start = next((at for at in range(len(ids)) if ids[at : at + len(own)] == own), 0)
        by_file = bare.encode(text, add_special_tokens=False).ids
        right.append(ids[:start] + by_file + ids[start + len(own) :])
    return Spelling(text, right, texts, tokenizer.bos_token_id), own
