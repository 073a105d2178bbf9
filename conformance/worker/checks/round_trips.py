"""Encode and decode texts with the calls that users make, and with tokenizer.json alone."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import Any

from ..checkpoints.pretrained import load_tokenizer
from ..protocol.checkpoints import ModelFiles
from ..protocol.handlers import handles
from ..protocol.tokenizer import RoundTrip, TokenizerUse, UseTokenizer


@handles(UseTokenizer)
def use_tokenizer(files: ModelFiles, texts: dict[str, str]) -> TokenizerUse:
    tokenizer = load_tokenizer(files)
    if files.is_miniature and Path(files.tokenizer).parent == Path(files.folder):
        # A saved checkpoint states this setting. The tokenizer that we write for a miniature does
        # not, and transformers before 4.45 would take it to be on.
        tokenizer.clean_up_tokenization_spaces = False
    bare = from_file_alone(tokenizer)
    model = getattr(bare or getattr(tokenizer, "backend_tokenizer", None), "model", None)
    trips = {name: _round_trip(tokenizer, bare, text) for name, text in texts.items()}
    special = [tokenizer.bos_token_id, tokenizer.eos_token_id]
    return TokenizerUse(trips, special, keeps_spaces=type(model).__name__ == "BPE")


@lru_cache(maxsize=1)
def from_file_alone(tokenizer: Any) -> Any:
    """The tokenizer of its tokenizer.json, unless the model's code is what reads that file."""
    file = Path(tokenizer.name_or_path, "tokenizer.json")
    if not (file.is_file() and type(tokenizer).__module__.startswith("transformers.")):
        return None
    from tokenizers import Tokenizer  # which transformers requires

    try:
        return Tokenizer.from_file(str(file))
    except Exception:  # a slow tokenizer reads other files; this one is only a second opinion
        return None


def _round_trip(tokenizer: Any, bare: Any, text: str) -> RoundTrip:
    ids, plain = (
        list(tokenizer(text)["input_ids"]),
        tokenizer.encode(text, add_special_tokens=False),
    )
    has_unknown = tokenizer.unk_token_id in plain
    from_file = None
    if bare is not None:
        bare_ids = bare.encode(text, add_special_tokens=False).ids
        from_file = bare.decode(bare_ids, skip_special_tokens=False)
        # If the file can spell the text, an unknown token is a fault and no gap in the vocabulary.
        has_unknown = has_unknown and tokenizer.unk_token_id in bare_ids
    return RoundTrip(
        ids=ids,
        exact=str(tokenizer.decode(plain, clean_up_tokenization_spaces=False)),
        plain=str(tokenizer.decode(plain)),
        in_a_batch=str(tokenizer.batch_decode([ids], skip_special_tokens=True)[0]),
        has_unknown=has_unknown,
        from_file=from_file,
    )
