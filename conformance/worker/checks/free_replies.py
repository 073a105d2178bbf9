"""Prepare the prompts of the checks that let an engine write freely."""

from __future__ import annotations

from ..checkpoints.config import config_of
from ..checkpoints.pretrained import load_tokenizer
from ..model.limits import ROPE_SWITCH, named_boundaries, position_limit
from ..protocol.checkpoints import ModelFiles
from ..protocol.handlers import handles
from ..protocol.prompts import EncodedPrompts, EncodePrompts


@handles(EncodePrompts)
def encode_prompts(files: ModelFiles, texts: dict[str, str]) -> EncodedPrompts:
    tokenizer, whole = load_tokenizer(files), config_of(files)
    config = whole.get("text_config") or whole
    limits = [position_limit(config.get)]
    if "long_factor" in repr(config):  # past its switch, LongRoPE changes the earlier steps too
        limits += [at for at, what in named_boundaries(config).items() if what == ROPE_SWITCH]
    return EncodedPrompts(
        ids={name: list(map(int, tokenizer(text)["input_ids"])) for name, text in texts.items()},
        context=min(filter(None, limits), default=None),
        vocabulary=config.get("padded_vocab_size") or config.get("vocab_size"),
    )
