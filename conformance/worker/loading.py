"""Load a model and its tokenizer."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers

from . import stacks
from .channel import Refusal
from .stacks.stock import Stack

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TRANSFORMERS = tuple(int(part) for part in transformers.__version__.split(".")[:2])
_DTYPE_ARGUMENT = "dtype" if _TRANSFORMERS >= (4, 56) else "torch_dtype"

# Everything else in a checkpoint's generation settings would change or hide the raw scores.
_KEPT_SETTINGS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("cache_implementation", "cache_config", "transformers_version"),
}


@dataclass
class Loaded:
    model: Any
    stack: Stack
    files: dict[str, Any]
    missing: list[str]
    loaded_in_fp32: set[str]  # the weights that the model's own code left so, before any stack

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.files)

    @property
    def text_config(self) -> Any:
        return getattr(self.model.config, "text_config", None) or self.model.config

    @property
    def eos_ids(self) -> list[int]:
        return as_list(self.model.generation_config.eos_token_id)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def tensor(self, rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.long).to(self.model.device)


def as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)


def load(files: dict[str, Any], dtype: str, stack: dict[str, Any]) -> Loaded:
    chosen = stacks.create(**stack)
    config = load_config(files)
    arguments = {**files["load"], _DTYPE_ARGUMENT: DTYPES[dtype]}
    if all(isinstance(getattr(config, name, None), bool) for name in DTYPES):
        # Model code with a flag for each dtype casts itself unless one of them is set.
        arguments.update({name: name == dtype for name in DTYPES})
    with _refusing_untrusted_code():
        model, report = auto_class(config, files).from_pretrained(
            files["folder"],
            trust_remote_code=files["trust_remote_code"],
            output_loading_info=True,
            **arguments,
        )
    _neutralise_generation_settings(model)
    in_fp32 = {name for name, weight in model.named_parameters() if weight.dtype == torch.float32}
    missing = sorted(report["missing_keys"])
    return Loaded(chosen.place(model.eval()), chosen, files, missing, in_fp32)


def load_for_reference(files: dict[str, Any], dtype: str) -> Loaded:
    loaded = load(files, dtype, {"name": "torch", "device": "cpu", "options": {}})
    if loaded.missing:
        raise Refusal(
            f"The checkpoint lacks {len(loaded.missing)} weight(s), such as {loaded.missing[0]}, "
            "so it has no true answer: use a complete checkpoint.",
            cause="missing-weights",
            blame="model",
        )
    sizes: Counter[tuple[str, torch.dtype]] = Counter()
    for parameter in loaded.model.parameters():
        sizes[parameter.device.type, parameter.dtype] += parameter.numel()
    wanted = ("cpu", DTYPES[dtype])
    strays = set(sizes) - {wanted, ("cpu", torch.float32)}
    if strays or not sizes[wanted]:
        device, found = min(strays or sizes, key=str)
        raise Refusal(
            f"Asked for {dtype} on the CPU, the model loaded itself as {found} on {device}: "
            "stop that through its `load` arguments, or name a float `reference.source`.",
            cause="fallback",
            blame="model",
        )
    return loaded


def load_config(files: dict[str, Any]) -> Any:
    with _refusing_untrusted_code():
        return transformers.AutoConfig.from_pretrained(
            files["folder"],
            subfolder=files["load"].get("subfolder", ""),
            trust_remote_code=files["trust_remote_code"],
        )


def load_tokenizer(files: dict[str, Any]) -> Any:
    with _refusing_untrusted_code():
        return transformers.AutoTokenizer.from_pretrained(
            files["tokenizer"], trust_remote_code=files["trust_remote_code"]
        )


def auto_class(config: Any, files: dict[str, Any]) -> Any:
    name = files["auto_class"]
    if name is None:
        offered = getattr(config, "auto_map", None) or {}
        only_plain = "AutoModel" in offered and "AutoModelForCausalLM" not in offered
        name = "AutoModel" if only_plain and files["trust_remote_code"] else "AutoModelForCausalLM"
        if not offered and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise Refusal(
                f"A {config.model_type} model is not a causal language model: choose one that "
                "is, or name the class that loads it in `auto_class`."
            )
    if not hasattr(transformers, name):
        raise Refusal(
            f"transformers {transformers.__version__} has no {name}: correct `auto_class`."
        )
    return getattr(transformers, name)


@contextlib.contextmanager
def _refusing_untrusted_code() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise Refusal(
            "The model brings its own code: read it, then set `trust_remote_code = true` on the "
            "model in the matrix."
        ) from None


def _neutralise_generation_settings(model: Any) -> None:
    """Reset them on the model's own object: a fresh one passed to generate() inherits from it."""
    settings = getattr(model, "generation_config", None)
    if settings is None:  # such a model cannot generate, which its first check reports
        return
    for name, default in vars(transformers.GenerationConfig()).items():
        if name not in _KEPT_SETTINGS and not name.startswith("_"):
            setattr(settings, name, default)
    settings.use_cache = True
    settings._from_model_config = False  # or transformers 4 rebuilds them from the model's config
    if settings.pad_token_id is None or settings.pad_token_id < 0:
        settings.pad_token_id = [*as_list(settings.eos_token_id), 0][0]
