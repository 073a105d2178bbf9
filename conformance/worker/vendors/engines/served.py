"""Read what an engine's file says of itself, and hold that against the checkpoint's config."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...checkpoints.config import config_of, stored_dtype
from ...checkpoints.gguf_header import is_gguf, read_header
from ...checkpoints.pretrained import load_config
from ...protocol.artifacts import Difference, ServedFile
from ...protocol.checkpoints import ModelFiles
from ...protocol.frames import Refusal
from ...protocol.quantisation import Scheme
from ...protocol.verdicts import Cause
from ...reference.gguf import metadata, schemes
from ...reference.gguf.architectures import text_config
from ...reference.quantisation.formats import require_readable
from ...reference.quantisation.stored import inspect_quantised
from ...stacks.quantised_matrices import declared_rounding

if TYPE_CHECKING:
    from .base import Engine

_SHAPE = ("model_type", "num_hidden_layers", "hidden_size")
_NUMBERS = (
    *("num_attention_heads", "num_key_value_heads", "num_experts_per_tok", "hidden_act"),
    *("rms_norm_eps", "layer_norm_eps", "sliding_window", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "attn_logit_softcapping", "final_logit_softcapping"),
)


def inspect(engine: Engine, path: str) -> ServedFile | None:
    if is_gguf(Path(path)):
        return _of_gguf(engine, Path(path))
    files = replace(engine.files, folder=path, artifact=None)
    return _of_folder(engine, files) if config_of(files).get("quantization_config") else None


def _of_gguf(engine: Engine, path: Path) -> ServedFile:
    found = ServedFile(None, is_gguf=True)
    try:
        header = read_header(path)
        if unknown := header.of_unknown_types:
            number = header.tensors[unknown[0]].type_number
            why = f"its tensor {unknown[0]} has ggml's type {number}, which the suite does not know"
            return replace(found, why_unreadable=why)
        if not any(len(each.shape) > 1 for each in header.tensors.values()):
            raise Refusal(f"{path} holds no weights: name the model's own file in `artifact`.")
        scheme, dtype = schemes.scheme_of(header), schemes.float_dtype_of(header)
        if scheme:
            scheme = _as_declared(engine, scheme)
        found = replace(found, scheme=scheme, float_dtype=dtype, size=header.size)
        count, differences = metadata.compare(header, load_config(engine.files))
    except Refusal as refusal:
        if refusal.cause != Cause.UNREADABLE_WEIGHTS:
            raise
        return replace(found, why_unreadable=str(refusal))
    return replace(found, settings=count, differences=differences)


def _of_folder(engine: Engine, files: ModelFiles) -> ServedFile:
    config = config_of(files)
    weights, inputs = declared_rounding(config)
    compute = stored_dtype(files) or "fp16"
    scheme = Scheme(*weights, inputs, compute, engine.native_cache(config), head=False)
    found = ServedFile(_as_declared(engine, scheme))
    try:
        require_readable(config["quantization_config"])
    except Refusal:
        return replace(found, why_unreadable="the suite cannot read its format of quantisation")
    own, due = (text_config(load_config(each)) for each in (files, engine.files))
    pairs = {k: (getattr(own, k, None), getattr(due, k, None)) for k in (*_SHAPE, *_NUMBERS)}
    differences = [
        Difference(key, str(one), key, str(other), key in _SHAPE)
        for key, (one, other) in pairs.items()
        if one != other
    ]
    count = sum(pair != (None, None) for pair in pairs.values())
    scales = inspect_quantised(files).input_scales
    return replace(found, settings=count, differences=differences, input_scales=scales)


def _as_declared(engine: Engine, scheme: Scheme) -> Scheme:
    """A file does not say how it is computed, so the engine or [quantizations] may."""
    wanted = engine.stack.wanted
    compute = wanted.get("compute") if engine.stack.has_its_model_already else engine.computes_in
    return replace(
        scheme,
        activations=None if wanted.get("activations") == "none" else scheme.activations,
        compute=compute or scheme.compute,
        kv_cache=wanted.get("kv_cache", scheme.kv_cache),
    )
