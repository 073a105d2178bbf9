"""What each stack can do, and its options. Listed here: validation must not import a stack."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import JsonValue, model_validator

from conformance.matrix import names
from conformance.matrix.values import FloatDtype, Table, Text, one_of

_KERNELS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")


class Options(Table):
    def variables(self) -> dict[str, str]:
        """What must be set before the worker imports torch."""
        return {}


class TorchOptions(Options):
    compile: bool = False
    compile_backend: Text | None = None
    autocast: bool = False
    attention: Annotated[str, one_of("attention kernel", _KERNELS)] | None = None
    static_cache: bool = False

    @model_validator(mode="after")
    def _is_consistent(self) -> "TorchOptions":
        if self.compile_backend and not self.compile:
            raise ValueError("`compile_backend` does nothing alone; add `compile = true`.")
        return self


class HabanaOptions(Options):
    mode: Annotated[str, one_of("mode", ("lazy", "eager", "compile"))] = "lazy"
    hpu_graphs: bool = False
    static_shapes: bool | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> "HabanaOptions":
        if self.hpu_graphs and self.mode != "lazy":
            raise ValueError('HPU graphs need lazy mode; set `mode = "lazy"`.')
        return self

    def variables(self) -> dict[str, str]:
        return {"PT_HPU_LAZY_MODE": str(int(self.mode == "lazy"))}  # its default has changed


class IpexOptions(Options):
    deployment_mode: bool = True
    optimize_dtype: FloatDtype | None = None


class IpexLlmOptions(Options):
    def variables(self) -> dict[str, str]:
        # The first hides most logits; the others switch themselves on for some GPUs.
        switches = ("LAST_LM_HEAD", "QUANTIZE_KV_CACHE", "COMPRESS_KV_CACHE")
        return {f"IPEX_LLM_{switch}": "0" for switch in switches}


class OpenvinoOptions(Options):
    properties: dict[str, JsonValue] = {}


@dataclass(frozen=True)
class StackFacts:
    options: type[Options] = Options
    kinds: tuple[str, ...] = names.DEVICE_KINDS
    dtypes: tuple[str, ...] = names.FLOAT_DTYPES  # those that it runs unless the matrix lists any
    other_dtypes: tuple[str, ...] = ()
    # The keys of [quantizations] that it obeys, besides `bits`, with their values if limited.
    tunes: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    tensor_parallel: bool = False
    reuses_worker: bool = False  # vendor stacks patch classes for the model that they are given


_INTEGERS = ("int8", "int4")
_GROUPED: dict[str, tuple[Any, ...]] = {"group_size": (), "symmetric": (), "compute": ()}
STACKS = {
    "torch": StackFacts(
        TorchOptions, other_dtypes=("native",), tensor_parallel=True, reuses_worker=True
    ),
    "optimum-habana": StackFacts(HabanaOptions, ("hpu",), other_dtypes=("native",)),
    "ipex": StackFacts(
        IpexOptions,
        ("cpu", "xpu"),
        other_dtypes=_INTEGERS,
        tunes={**_GROUPED, "activations": ("int8",)},
    ),
    "ipex-llm": StackFacts(
        IpexLlmOptions,
        ("cpu", "xpu"),
        ("fp16", *_INTEGERS),
        ("bf16", "fp8"),
        {"symmetric": (), "compute": ()},
    ),
    "npu-library": StackFacts(Options, ("npu", "cpu"), ("fp16", *_INTEGERS)),
    "openvino": StackFacts(
        OpenvinoOptions,
        ("cpu", "xpu", "npu"),
        other_dtypes=(*_INTEGERS, "native"),
        tunes={**_GROUPED, "activations": ("int8", "none"), "kv_cache": ()},
    ),
    "torchao": StackFacts(
        TorchOptions,
        dtypes=_INTEGERS,
        other_dtypes=("fp8", "native"),
        tunes={**_GROUPED, "activations": ("int8", "none")},
        reuses_worker=True,
    ),
}
