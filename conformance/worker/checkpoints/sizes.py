"""How much memory a model's activations take, from its config alone."""

from __future__ import annotations

from ..protocol.records import Settings

LAYER_COUNTS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks"),
    *("decoder_layers", "num_decoder_layers", "encoder_layers", "num_encoder_layers"),
)
_KEPT_STEPS = 128  # rows of scores: those of 32 steps, in a few copies


def _number(config: Settings, *names: str, otherwise: int = 0) -> int:
    config = config.get("text_config") or config
    return next((n for n in map(config.get, names) if type(n) is int and n > 0), otherwise)


def depth(config: Settings) -> int:
    return _number(config, *LAYER_COUNTS)


def width_of(config: Settings) -> int:
    return _number(config, "hidden_size", "n_embd", "d_model", "n_embed")


def vocabulary_size(config: Settings) -> int:
    return _number(config, "padded_vocab_size", "vocab_size")


def parameters_in_first(layers: int, config: Settings, parameters: int) -> int:
    """Estimate the parameters of the first blocks, assuming that all blocks are the same size."""
    matrices = 1 if config.get("tie_word_embeddings", True) else 2
    outside = min(parameters, matrices * vocabulary_size(config) * width_of(config))
    return outside + (parameters - outside) * min(layers, depth(config)) // max(1, depth(config))


def activation_bytes(
    config: Settings,
    tokens: int,
    keeps_attention_scores: bool = False,
    keeps_all_logits: bool = False,
) -> int:
    """In fp32, for one sequence: a cache for all layers, and the temporaries of one."""
    width = width_of(config)
    heads = _number(config, "num_attention_heads", "n_head", "n_heads", otherwise=1)
    groups = _number(config, "num_key_value_heads", "multi_query_group_num", otherwise=heads)
    head = _number(config, "head_dim", "kv_channels", otherwise=width // heads)
    inner = _number(config, "intermediate_size", "ffn_hidden_size", otherwise=4 * width)
    experts = _number(config, "num_experts_per_tok", otherwise=1)
    inner = max(inner, experts * _number(config, "moe_intermediate_size", otherwise=inner))
    scores = 3 * heads * tokens if keeps_attention_scores else 0
    per_token = 2 * depth(config) * groups * head + 4 * inner + 8 * width + scores
    rows = _KEPT_STEPS + (tokens if keeps_all_logits else 0)
    return 4 * (tokens * per_token + rows * vocabulary_size(config))


def token_bytes(config: Settings) -> int:
    return activation_bytes(config, 1) - activation_bytes(config, 0)
