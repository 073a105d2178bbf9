"""Load a model through a stack or for a reference, and make its settings neutral."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from types import MethodType
from typing import Any

import torch
import transformers

from .. import vendors
from ..checkpoints.config import config_of, kind_of, memory_for, stored_dtype
from ..checkpoints.pretrained import TRANSFORMERS
from ..model.kinds import inputs_of
from ..model.loaded import LoadedModel, as_list
from ..protocol.checkpoints import ModelFiles
from ..protocol.frames import Inapplicable, Refusal
from ..protocol.loading import ModelKind
from ..protocol.quantisation import WantedScheme
from ..protocol.stacks import StackSpec
from ..protocol.verdicts import Blame, Cause
from ..runtime.torch_dtypes import DTYPES
from ..stacks.base import Stack

# Everything else in a checkpoint's generation settings would change or hide the raw scores.
_KEPT_SETTINGS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("cache_implementation", "cache_config", "transformers_version"),
}


def load(
    files: ModelFiles, dtype: str, stack: StackSpec, scheme: WantedScheme | None = None
) -> Any:
    """A LoadedModel or an Engine."""
    chosen = vendors.create(stack)
    chosen.dtype, chosen.wanted = (f"int{scheme['bits']}", scheme) if scheme else (dtype, {})
    _require_plain_model(chosen, stack.name, files)
    if engine := chosen.engine(files):
        return engine
    _require_host_memory(files, chosen.weights_dtype)
    return _loaded_by(chosen, files, chosen.dtype)


def _require_plain_model(stack: Stack, name: str, files: ModelFiles) -> None:
    if stack.loads_with_transformers:
        return
    if (kind := kind_of(config_of(files))) is not ModelKind.TEXT:
        raise Inapplicable(f"{kind} models are not run on the {name} stack")
    if files.adapter and not (files.artifact or stack.has_its_model_already):
        raise Inapplicable(
            f"the {name} stack cannot load an adapter; merge it into the model, "
            "export that, and name the export in `artifact`"
        )


def _require_host_memory(files: ModelFiles, dtype: str) -> None:
    """Weights that need no cast stay mapped, where transformers can. The rest must fit."""
    memory = memory_for(replace(files, folder=files.artifact or files.folder))
    size = memory.size
    needed = size.parameters * DTYPES[dtype].itemsize if dtype in DTYPES else size.file_bytes
    is_mapped = TRANSFORMERS >= (4, 51) and dtype in ("auto", stored_dtype(files))
    if needed > memory.free and not is_mapped:
        raise Refusal(
            f"Loading the model in {dtype} needs {needed / 1e9:,.1f} GB of host memory, and "
            f"{max(0, memory.free) / 1e9:,.1f} GB is free: test it in the checkpoint's own dtype, "
            "or keep its first blocks with `layers = 2`.",
            Cause.OUT_OF_MEMORY,
        )


def _loaded_by(chosen: Stack, files: ModelFiles, dtype: str) -> LoadedModel:
    chosen.dtype = dtype
    chosen.select_card()
    model, missing = chosen.read(files)
    _note_what_it_shows(chosen, model)
    neutralise_generation_settings(model)
    weights = dict(model.named_parameters()) if chosen.shows_weights else {}
    count = sum(weight.numel() for weight in weights.values())
    in_fp32 = {name for name, weight in weights.items() if weight.dtype == torch.float32}
    del weights  # so that the float weights can be freed when they are quantised
    model = chosen.place(model, dtype)
    _note_what_it_shows(chosen, model)
    chosen.synchronize(model)
    return LoadedModel(model, chosen, files, missing, count, in_fp32, inputs_of(model, files))


def _note_what_it_shows(stack: Stack, model: Any) -> None:
    if model is None:
        raise TypeError("the stack's `load` and `place` must return the model")
    if not isinstance(model, torch.nn.Module):
        stack.shows_weights = stack.shows_layers = False


def load_for_reference(
    files: ModelFiles, dtype: str, streamed_in: int | None = None
) -> LoadedModel:
    if streamed_in is None:
        return _load_stock(files, dtype)
    from ..streaming.streamed import Stream, deferring_weights

    with deferring_weights():
        loaded = _load_stock(files, dtype)
    loaded.stream = Stream(loaded.model, streamed_in)
    return loaded


def _load_stock(files: ModelFiles, dtype: str) -> LoadedModel:
    loaded = _loaded_by(vendors.create(StackSpec()), replace(files, artifact=None), dtype)
    if loaded.quantised:
        raise Refusal(
            "The checkpoint is quantised already, so it cannot be the reference: test it in the "
            "dtype `native`, or name its float parent in `reference.source`."
        )
    if loaded.missing:
        raise Refusal(
            f"The checkpoint lacks {len(loaded.missing)} weight(s), such as {loaded.missing[0]}, "
            "so no reference can be computed from it. Use a complete checkpoint.",
            cause=Cause.MISSING_WEIGHTS,
            blame=Blame.MODEL,
        )
    sizes: Counter[tuple[str, torch.dtype]] = Counter()
    for parameter in loaded.model.parameters():
        sizes[parameter.device.type, parameter.dtype] += parameter.numel()
    wanted = ("cpu", DTYPES[dtype])
    strays = set(sizes) - {wanted, ("cpu", torch.float32)}
    if strays or not sizes[wanted]:
        device, found = min(strays or sizes, key=str)
        raise Refusal(
            f"The reference needs {dtype} on the CPU, but the model loaded itself as {found} on "
            f"{device}. Prevent that with the model's `load` arguments, or name a float "
            "checkpoint in `reference.source`.",
            cause=Cause.FALLBACK,
            blame=Blame.MODEL,
        )
    return loaded


def neutralise_generation_settings(model: Any) -> None:
    """Reset them on the model's own object: a fresh one passed to generate() inherits from it."""
    settings = getattr(model, "generation_config", None)
    if settings is None:  # such a model cannot generate, which its first check reports
        return
    for name, default in vars(transformers.GenerationConfig()).items():
        if name not in _KEPT_SETTINGS and not name.startswith("_"):
            setattr(settings, name, default)
    settings.use_cache = True
    # With a static or hybrid cache, transformers compiles by itself on a GPU. Only a target's
    # `compile` may, since hooks would land inside the graph.
    settings.disable_compile = True
    if not hasattr(transformers.GenerationConfig(), "disable_compile"):  # 4.47 compiles regardless
        model.get_compiled_call = MethodType(lambda model, _: model.__call__, model)
    settings._from_model_config = False  # or transformers 4 rebuilds them from the model's config
    if settings.pad_token_id is None or settings.pad_token_id < 0:
        settings.pad_token_id = [*as_list(settings.eos_token_id), 0][0]
