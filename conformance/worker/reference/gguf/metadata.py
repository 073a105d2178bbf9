"""Hold a GGUF file's metadata against the checkpoint's config."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...checkpoints.gguf_header import Header
from ...protocol.artifacts import Difference
from ...protocol.records import Settings
from .architectures import architecture_of, head_size, text_config
from .tensors import dequantised

_USUAL_BASE = 10_000.0
_FP32 = 1e-6  # a file keeps its numbers in fp32
_COMPUTED = 1e-4  # a table that the converter worked out in fp32
_SHAPE = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_NUMBERS = {
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_used_count": "num_experts_per_tok",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class Setting(NamedTuple):
    """A key of the file, after the architecture's name, and the value that the config implies."""

    key: str
    name: str  # in the config
    due: Any
    when_absent: Any = None  # what llama.cpp then takes
    is_structural: bool = False


def compare(header: Header, config: Any) -> tuple[int, list[Difference]]:
    """How many settings were compared, and those that differ."""
    config = text_config(config)
    name = architecture_of(config.model_type).name
    if (found := header.metadata.get("general.architecture")) != name:
        return 1, [
            Difference("general.architecture", str(found), "model_type", config.model_type, True)
        ]
    count, differences = 0, []
    for each in (*_of_the_blocks(config), *_of_rope(config)):
        found = header.metadata.get(key := f"{name}.{each.key}")
        if (used := each.when_absent if found is None else found) or each.due:
            count += 1
            if not _is_same(used, each.due, _FP32):
                shown = _shown(found), each.name, _shown(each.due)
                differences.append(Difference(key, *shown, each.is_structural))
    for key, due in _rope_tables(config).items():
        table = dequantised(header.tensors[key]).tolist() if key in header.tensors else None
        if table or due:
            count += 1
            if not _is_same(table, due, _COMPUTED):
                differences.append(_of_tables(key, table, due))
    return count, differences


def _of_the_blocks(config: Any) -> Iterator[Setting]:
    for key, name in _SHAPE.items():
        due = getattr(config, name, None)
        implied = due if key.startswith("expert") else None  # llama.cpp goes by the tensors
        yield Setting(key, name, due, implied, is_structural=True)
    for key, name in _NUMBERS.items():
        yield Setting(key, name, getattr(config, name, None))
    name = "num_local_experts" if hasattr(config, "num_local_experts") else "num_experts"
    yield Setting("expert_count", name, getattr(config, name, None), is_structural=True)
    heads, width = config.num_attention_heads, config.hidden_size
    yield Setting(
        "attention.head_count_kv", "num_key_value_heads", config.num_key_value_heads, heads
    )
    for key in ("attention.key_length", "attention.value_length"):
        yield Setting(key, "head_dim", head_size(config), width // heads)
    yield Setting("vocab_size", "vocab_size", config.vocab_size, config.vocab_size)
    window = getattr(config, "sliding_window", None)
    if not getattr(config, "use_sliding_window", True):
        window = None
    is_idle = window and window >= config.max_position_embeddings
    yield Setting("attention.sliding_window", "sliding_window", window, window if is_idle else None)


def _rope_of(config: Any) -> Settings:
    """In the form of transformers 5, whichever release read the config."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    local = (rope.get("sliding_attention") or {}).get("rope_theta")
    names = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    beside = {name: getattr(config, name, None) for name in (*names, "rope_local_base_freq")}
    found = {"rope_local_base_freq": local, **rope.get("full_attention", rope)}
    found.setdefault("rope_type", found.get("type"))
    return {**beside, **{name: value for name, value in found.items() if value is not None}}


def _of_rope(config: Any) -> Iterator[Setting]:
    rope, size = _rope_of(config), head_size(config)
    kind = rope.get("rope_type")
    yield Setting("rope.freq_base", "rope_theta", rope["rope_theta"] or _USUAL_BASE, _USUAL_BASE)
    if local := rope["rope_local_base_freq"]:
        yield Setting("rope.freq_base_swa", "rope_local_base_freq", local, _USUAL_BASE)
    turned = int(size * (rope["partial_rotary_factor"] or 1))
    yield Setting("rope.dimension_count", "the size of RoPE", turned, size)
    factor = rope.get("factor", 1) if kind in ("linear", "yarn") else 1
    yield Setting("rope.scaling.factor", "RoPE's factor", factor, 1)
    yield Setting("rope.scale_linear", "RoPE's factor", factor, factor)  # the key's earlier name
    if factor != 1 or kind == "dynamic":
        yield Setting("rope.scaling.type", "rope_type", kind, "linear")
    longest = config.max_position_embeddings
    trained = rope["original_max_position_embeddings"] or longest
    is_long = kind in ("longrope", "su")
    if kind == "yarn" or is_long:
        name = "original_max_position_embeddings"
        yield Setting("rope.scaling.original_context_length", name, trained, longest)
    if kind == "yarn":
        for name, usual in (("beta_fast", 32), ("beta_slow", 1)):
            yield Setting(f"rope.scaling.yarn_{name}", name, rope.get(name, usual), usual)
        given = rope.get("attention_factor", rope.get("attn_factor"))
        yield Setting("rope.scaling.yarn_attn_factor", "attention_factor", given)
    gain = 1.0
    if is_long and longest > trained:
        gain = rope.get("attention_factor") or (1 + math.log(longest / trained, trained)) ** 0.5
    yield Setting("rope.scaling.attn_factor", "RoPE's attention_factor", gain, 1)


def _rope_tables(config: Any) -> dict[str, list[float] | None]:
    """What each frequency is divided by. A file keeps these as tensors."""
    rope, size, divisors = _rope_of(config), head_size(config), None
    if rope.get("rope_type") == "llama3":
        frequencies = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        divisors = (1 / (kept + (1 - kept) / rope["factor"])).tolist()
    return {
        "rope_freqs.weight": divisors,
        "rope_factors_long.weight": rope.get("long_factor"),
        "rope_factors_short.weight": rope.get("short_factor"),
    }


def _of_tables(key: str, table: list[float] | None, due: list[float] | None) -> Difference:
    if table and due and len(table) == len(due):
        at = next(at for at, pair in enumerate(zip(table, due)) if not _is_same(*pair, _COMPUTED))
        return Difference(f"{key}[{at}]", _shown(table[at]), "RoPE's scaling", _shown(due[at]))
    found, wanted = (f"{len(each)} factors" if each else _shown(None) for each in (table, due))
    return Difference(key, found, "RoPE's scaling", wanted)


def _is_same(found: Any, due: Any, tolerance: float) -> bool:
    """A file may give a number for each layer."""
    if found is None or due is None or isinstance(found, str) or isinstance(due, str):
        return bool(found == due)
    if isinstance(due, list) and np.shape(found) != np.shape(due):
        return False
    return bool(np.allclose(found, due, rtol=tolerance, atol=0))


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.7g}"
    return "not set" if value is None else str(value)
