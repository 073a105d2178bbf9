"""Stock torch, with torch.compile, autocast, an attention kernel or a static cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ..protocol.checkpoints import ModelFiles
from ..protocol.records import Settings
from ..runtime.torch_dtypes import DTYPES
from . import base, sdpa_backends

MOST_GRAPHS = 256  # past dynamo's own limit of 8, a new shape would run uncompiled in silence


def _reset_compiler() -> None:
    import torch._dynamo

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch._dynamo.config.cache_size_limit = MOST_GRAPHS


def compile_forward(module: Any, backend: str) -> None:
    _reset_compiler()
    module.forward = torch.compile(module.forward, backend=backend)


def uncompiled() -> list[str]:
    if torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        return []
    return ["torch.compile captured no graph, so the model ran eagerly."]


def _quantised_cache(config: Any, rounding: str) -> Settings:
    """A scale for each head and token, with only the newest token left in float."""
    text = config.get_text_config()
    head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    groups = {"axis_key": 1, "axis_value": 1, "q_group_size": head, "residual_length": 1}
    return {"backend": "hqq", "nbits": int(rounding[len("int") :]), **groups}


class Stack(base.Stack):
    """The `torch` stack."""

    def __init__(self, device: str, options: Settings) -> None:
        super().__init__(device, options)
        self.shows_layers = not options.get("compile")  # hooks would become part of the graph

    @property
    def _has_flex_attention(self) -> bool:
        """transformers compiles that kernel, whether or not the model is compiled."""
        return self.options.get("attention") == "flex_attention"

    @property
    def shows_operators(self) -> bool:
        return super().shows_operators and not self._has_flex_attention

    @property
    def weights_dtype(self) -> str:
        return "fp32" if self.options.get("autocast") else self.compute

    def read(self, files: ModelFiles, **arguments: Any) -> tuple[Any, list[str]]:
        if self.options.get("attention"):
            arguments["attn_implementation"] = self.options["attention"]
        return super().read(files, **arguments)

    def place(self, model: Any, dtype: str) -> Any:
        return self.with_options(self.on_device(super().place(model, dtype)))

    def with_options(self, model: Any) -> Any:
        if self.options.get("static_cache"):
            model.generation_config.cache_implementation = "static"
        if rounding := self.options.get("quantized_cache"):
            model.generation_config.cache_implementation = "quantized"
            model.generation_config.cache_config = _quantised_cache(model.config, rounding)
        if self.options.get("compile"):
            compile_forward(model, self.options["compile_backend"] or self.backend.compiler)
        elif self._has_flex_attention:
            _reset_compiler()
        return model

    def on_device(self, model: Any) -> Any:
        """A step between moving the model and compiling it."""
        return model

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            if self.options.get("autocast") and self.compute in ("bf16", "fp16"):
                modes.enter_context(torch.autocast(self.kind, DTYPES[self.compute]))
            if kernel := self.options.get("sdpa_backend"):
                modes.enter_context(sdpa_backends.preferring(kernel))
            yield

    def kv_cache(self, model: Any) -> str | None:
        return self.options.get("quantized_cache")

    def fallbacks(self, model: Any) -> list[str]:
        found = uncompiled() if self.options.get("compile") else []
        asked = self.options.get("attention")
        if asked and (used := getattr(model.config, "_attn_implementation", "eager")) != asked:
            found.append(f"Attention runs through {used}, not through {asked}.")
        if kernel := self.options.get("sdpa_backend"):
            seen = sdpa_backends.kernels_used(partial(self._two_tokens, model))
            if kernel not in seen:
                other = f"torch's {seen[0]} kernel" if seen else "another kernel"
                found.append(
                    f"Attention runs through {other}, not through its {kernel} kernel, which may "
                    "lack this device, this dtype or this model's heads."
                )
        if self.options.get("static_cache"):
            cache = self._two_tokens(model).past_key_values
            if not (getattr(cache, "is_compileable", False) or "Static" in type(cache).__name__):
                found.append(f"The cache is a {type(cache).__name__}, not a static one.")
        return found

    def _two_tokens(self, model: Any) -> Any:
        ids = torch.tensor([[5, 6, 7, 8]], device=model.device)
        return self.generate(model, ids, max_new_tokens=2, return_dict_in_generate=True)
