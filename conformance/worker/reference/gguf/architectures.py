"""How llama.cpp's converter names and lays out the tensors of each architecture."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch

from ...protocol.frames import Refusal
from ...protocol.verdicts import Cause


class Architecture(NamedTuple):
    """What the converter does to one type of model."""

    name: str  # in the file
    pairs_neighbours: bool = False  # RoPE turns neighbouring rows of q and k, and not halves
    adds_one_to_norms: bool = False
    has_norms_after: bool = False  # attention and the feed-forward network each end in a norm


ARCHITECTURES = {  # by `model_type`
    "llama": Architecture("llama", pairs_neighbours=True),
    "mistral": Architecture("llama", pairs_neighbours=True),
    "mixtral": Architecture("llama", pairs_neighbours=True),
    "granite": Architecture("granite", pairs_neighbours=True),
    "smollm3": Architecture("smollm3", pairs_neighbours=True),
    "qwen2": Architecture("qwen2"),
    "qwen2_moe": Architecture("qwen2moe"),
    "qwen3": Architecture("qwen3"),
    "qwen3_moe": Architecture("qwen3moe"),
    "gemma": Architecture("gemma", adds_one_to_norms=True),
    "gemma2": Architecture("gemma2", adds_one_to_norms=True, has_norms_after=True),
    "gemma3_text": Architecture("gemma3", adds_one_to_norms=True, has_norms_after=True),
    "olmo2": Architecture("olmo2", has_norms_after=True),
    "phi3": Architecture("phi3"),
}
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_OUTSIDE_BLOCKS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_PROJECTIONS = {
    **{f"{each}_proj": each for each in ("gate", "up", "down")},
    **{"w1": "gate", "w3": "up", "w2": "down"},  # noqa: PIE800 - Mixtral's
}
_IN_A_BLOCK = {
    "input_layernorm": "attn_norm",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in ("q", "k", "v", "qkv")},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.{own}": f"ffn_{each}" for own, each in _PROJECTIONS.items()},
    **{f"mlp.shared_expert.{own}": f"ffn_{each}_shexp" for own, each in _PROJECTIONS.items()},
}
_IMAGES = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r"\w+\.experts(?:\.(\d+)\.(\w+))?")


class Place(NamedTuple):
    """Where a module's tensors lie in the file."""

    stem: str  # their name, without .weight or .bias
    expert: int | None = None  # all experts of a block share one tensor


def unreadable(why: str) -> Refusal:
    return Refusal(why, Cause.UNREADABLE_WEIGHTS)


def architecture_of(model_type: str) -> Architecture:
    if model_type not in ARCHITECTURES:
        raise unreadable(f"the suite does not know how a GGUF file lays out a {model_type} model")
    return ARCHITECTURES[model_type]


def text_config(config: Any) -> Any:
    return getattr(config, "text_config", None) or config


def is_for_images(name: str) -> bool:
    """The converter writes such a tensor to another file."""
    return bool(_IMAGES.match(name))


def place_of(module: str, architecture: Architecture) -> Place | None:
    """A module that holds all of a block's experts has the place of their first matrices."""
    module = module.replace("model.language_model.", "model.").removeprefix("language_model.")
    if not (block := _BLOCK.fullmatch(module)):
        return Place(_OUTSIDE_BLOCKS[module]) if module in _OUTSIDE_BLOCKS else None
    prefix, inner = f"blk.{block[1]}", block[2]
    if expert := _EXPERT.fullmatch(inner):
        if expert[1] is None:
            return Place(f"{prefix}.ffn_up_exps")
        projection = _PROJECTIONS.get(expert[2])
        return Place(f"{prefix}.ffn_{projection}_exps", int(expert[1])) if projection else None
    if architecture.has_norms_after and inner == "post_attention_layernorm":
        return Place(f"{prefix}.post_attention_norm")
    return Place(f"{prefix}.{_IN_A_BLOCK[inner]}") if inner in _IN_A_BLOCK else None


def as_in_checkpoint(values: torch.Tensor, place: Place, config: Any) -> torch.Tensor:
    """Undo what the converter did to the tensor."""
    architecture = architecture_of(config.model_type)
    if architecture.adds_one_to_norms and place.stem.endswith("norm"):
        return values - 1
    if architecture.pairs_neighbours and place.stem.endswith(("attn_q", "attn_k")):
        return values.unflatten(0, (-1, head_size(config) // 2, 2)).transpose(1, 2).flatten(0, 2)
    return values


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
