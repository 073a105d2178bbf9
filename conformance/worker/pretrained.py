"""Read a checkpoint's config, tokenizer and model with stock transformers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

from .channel import Refusal
from .dtypes import DTYPES

_TRANSFORMERS = tuple(int(part) for part in transformers.__version__.split(".")[:2])
_DTYPE_ARGUMENT = "dtype" if _TRANSFORMERS >= (4, 56) else "torch_dtype"


def load_model(files: dict[str, Any], dtype: str, **more: Any) -> tuple[Any, list[str]]:
    """The model, and the weights that the checkpoint lacks. `dtype` may be "auto"."""
    config = load_config(files)
    arguments = {**files["load"], **more, _DTYPE_ARGUMENT: DTYPES.get(dtype, dtype)}
    if dtype in DTYPES and all(isinstance(getattr(config, name, None), bool) for name in DTYPES):
        # Model code with a flag for each dtype casts itself unless one of them is set.
        arguments.update({name: name == dtype for name in DTYPES})
    with _refusing_untrusted_code():
        model, report = auto_class(config, files).from_pretrained(
            files["folder"],
            trust_remote_code=files["trust_remote_code"],
            output_loading_info=True,
            **arguments,
        )
    return model.eval(), sorted(report["missing_keys"])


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
