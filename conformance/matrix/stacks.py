"""Each stack's declaration, kept out of `worker/` as validation must not import a stack."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, cast
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, JsonValue, model_validator

from conformance.catalogue import CHECKS, Feature
from conformance.matrix import names
from conformance.matrix.values import Command, FloatDtype, Table, Text, one_of
from conformance.worker.protocol.engines import NO_SERVER
from conformance.worker.protocol.records import Settings

_KERNELS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention")
SDPA_BACKENDS = ("flash", "efficient", "cudnn", "math")
# The arguments of vllm.LLM whose product is its number of workers, each of which takes a card.
_VLLM_SPLITS = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")


def _web_address(url: str) -> str:
    if url.strip().lower() == NO_SERVER:
        return NO_SERVER
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError('write it like "http://localhost:8000/v1".')
    if parts.username or parts.query:
        raise ValueError(
            "results record the address, so it must have no password and no query; "
            "give the key in `api_key`, or in --api-key."
        )
    return parts.geturl()


def _header_value(key: str) -> str:
    if not (key.strip().isascii() and key.strip().isprintable()):
        raise ValueError("holds a character that no HTTP header may have; copy the key again.")
    return key.strip()


class Options(Table):
    """The base of every stack's `options` table."""

    def variables(self, kind: str) -> dict[str, str]:
        """What must be set before the worker imports torch."""
        return {}

    @property
    def cards(self) -> int | None:
        """How many cards the stack spreads a model over, where its own options decide that."""
        return None


class TorchOptions(Options):
    """The options of the `torch`, `xla` and `torchao` stacks."""

    compile: bool = False
    compile_backend: Text | None = None
    autocast: bool = False
    attention: Annotated[str, one_of("attention kernel", _KERNELS)] | None = None
    sdpa_backend: Annotated[str, one_of("SDPA backend", SDPA_BACKENDS)] | None = None
    static_cache: bool = False
    quantized_cache: Annotated[str, one_of("cache dtype", ("int8", "int4"))] | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> "TorchOptions":
        if self.compile_backend and not self.compile:
            raise ValueError("`compile_backend` does nothing alone; add `compile = true`.")
        if self.sdpa_backend and self.attention not in (None, "sdpa"):
            raise ValueError(f"`sdpa_backend` does nothing for {self.attention}; remove one.")
        if self.static_cache and self.quantized_cache:
            raise ValueError("a cache is static or quantised, not both; remove one.")
        return self


class HabanaOptions(Options):
    """The options of the `optimum-habana` stack."""

    mode: Annotated[str, one_of("mode", ("lazy", "eager", "compile"))] = "lazy"
    hpu_graphs: bool = False
    static_shapes: bool | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> "HabanaOptions":
        if self.hpu_graphs and self.mode != "lazy":
            raise ValueError('HPU graphs need lazy mode; set `mode = "lazy"`.')
        return self

    def variables(self, kind: str) -> dict[str, str]:
        return {"PT_HPU_LAZY_MODE": str(int(self.mode == "lazy"))}  # its default varies by release


class IpexOptions(Options):
    """The options of the `ipex` stack."""

    deployment_mode: bool = True
    optimize_dtype: FloatDtype | None = None


class IpexLlmOptions(Options):
    """The options of the `ipex-llm` stack."""

    def variables(self, kind: str) -> dict[str, str]:
        # The first hides most logits; the others switch themselves on for some GPUs.
        switches = ("LAST_LM_HEAD", "QUANTIZE_KV_CACHE", "COMPRESS_KV_CACHE")
        return {f"IPEX_LLM_{switch}": "0" for switch in switches}


class NpuOptions(Options):
    """The options of the `npu-library` stack."""

    def variables(self, kind: str) -> dict[str, str]:
        # Its CPU fallback computes fp16 layers in bf16 where it can, and takes no precision hint.
        return {"ONEDNN_MAX_CPU_ISA": "AVX2"} if kind == "cpu" else {}


class OpenvinoOptions(Options):
    """The options of the `openvino` stack."""

    properties: dict[str, JsonValue] = {}


class OpenaiOptions(Options):
    """The options of the `openai` stack."""

    url: Annotated[Text, AfterValidator(_web_address)] | None = None
    command: Command | None = None
    model: Text | None = None
    api_key: Annotated[str, AfterValidator(_header_value)] | None = None

    @model_validator(mode="after")
    def _names_one_server(self) -> "OpenaiOptions":
        if bool(self.url) == bool(self.command):
            raise ValueError(
                "give either `url`, for a running server, or `command`, which starts one."
            )
        if self.command and not any("{port}" in word for word in self.command):
            raise ValueError(
                'the suite chooses the server\'s port; add "--port", "{port}" to `command`.'
            )
        return self

    def variables(self, kind: str) -> dict[str, str]:
        return {"VLLM_NO_USAGE_STATS": "1", "TQDM_DISABLE": ""} if self.command else {}


class VllmOptions(Options):
    """The options of the `vllm` stack."""

    engine: dict[str, JsonValue] = {}

    @model_validator(mode="after")
    def _leaves_the_cell_alone(self) -> "VllmOptions":
        if taken := self.engine.keys() & {"model", "dtype", "trust_remote_code"}:
            raise ValueError(f"`engine.{min(taken)}` is set by the cell; remove it.")
        for key in _VLLM_SPLITS:
            if type(size := self.engine.get(key, 1)) is not int or size < 1:
                raise ValueError(f"`engine.{key}` must be a whole number from 1, with no quotes.")
        return self

    @property
    def cards(self) -> int:
        return math.prod(cast(int, self.engine.get(key, 1)) for key in _VLLM_SPLITS)

    def variables(self, kind: str) -> dict[str, str]:
        return {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_NO_USAGE_STATS": "1",
            "TQDM_DISABLE": "",  # in some phases of the warm-up, a bar is the only sign of progress
        }


class OnnxOptions(Options):
    """The options of the `onnxruntime` stack."""

    provider: Text | None = None
    provider_options: dict[str, JsonValue] = {}


class OwnOptions(Options):
    """The options of a lab's own stack, which may have any keys."""

    model_config = ConfigDict(extra="allow")


@dataclass(frozen=True)
class StackDeclaration:
    """What the matrix, the doctor, the diagnosis and the docs' table know of a stack."""

    options: type[Options] = Options
    kinds: tuple[str, ...] = ()  # of device; empty if the stack takes any
    dtypes: tuple[str, ...] = names.FLOAT_DTYPES  # it runs these unless the matrix lists dtypes
    other_dtypes: tuple[str, ...] = ()
    # The keys of [quantizations] that it obeys, besides `bits`, with their values if limited.
    tunes: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    tensor_parallel: bool = False  # with a worker process of ours on each card
    reuses_worker: bool = False  # False if it patches classes for the model that it is given
    cannot: dict[Feature, str] = field(default_factory=dict)  # what it hides, with the reason
    can: tuple[Feature, ...] = ()  # what it shows although it is an engine
    is_remote: bool = False  # the model is in another program, which the worker asks over HTTP
    starts_server: bool = False  # the suite starts that program, and so leases cards for it
    is_server: bool = False  # it batches the requests that it is given
    is_engine: bool = False  # it holds no torch model
    is_live: bool = False  # the model is in the process that called `conformance.check`
    package: str | None = None  # the distribution without which a target is absent
    modules: tuple[str, ...] = ()  # its top-level imports, to attribute traceback frames to it
    when_absent: str | None = None  # the doctor's advice, if the package is there and no device
    tf32_off: str | None = None  # how to turn TF32 off, if the stack has a switch of its own
    torch_extension: str | None = None  # a module that a script of one operator must import

    def given(self, options: Settings) -> "StackDeclaration":
        """The declaration for a target with these options."""
        if not (self.is_remote and options.get("command")):
            return self
        hidden = dict(self.cannot)
        del hidden[Feature.PLACEMENT]  # its log may show that
        advice = "Correct `device` or `cards`, or the list of cards in the target's `env`."
        return replace(self, starts_server=True, cannot=hidden, when_absent=advice)

    @property
    def runs_the_model(self) -> bool:
        """Whether the suite runs the model. A live one, or a server at a URL, has its own cards."""
        return self.starts_server or not (self.is_remote or self.is_live)

    @property
    def inapplicable(self) -> dict[str, str]:
        """The checks that do not apply, and why."""
        as_an_engine = {
            name: check.not_on_engines
            for name, check in CHECKS.items()
            if self.is_engine and check.not_on_engines and check.needs not in self.can
        }
        return as_an_engine | {
            name: self.cannot[check.needs]
            for name, check in CHECKS.items()
            if check.needs in self.cannot
        }


_INTEGERS = ("int8", "int4")
_GROUPED: dict[str, tuple[Any, ...]] = {"group_size": (), "symmetric": (), "compute": ()}
_OWN_CACHE = {Feature.CACHE: "the stack keeps a cache of its own, which it does not hand out"}
OWN = "custom"  # the marker of every stack that a lab writes
OWN_STACK_DECLARATION = StackDeclaration(
    OwnOptions,
    other_dtypes=(*_INTEGERS, "fp8", "native"),
    when_absent="Provide what the stack asks for.",
)
LIVE = "live"  # the stack of a model that `conformance.check` was given; no user writes it
LIVE_DECLARATION = StackDeclaration(
    other_dtypes=(*_INTEGERS, "fp8", "native"),
    cannot={
        Feature.FRESH_PROCESS: "this check needs a fresh process, and the model is loaded in yours"
    },
    reuses_worker=True,
    is_live=True,
)
STACKS = {
    "torch": StackDeclaration(
        TorchOptions, other_dtypes=("native",), tensor_parallel=True, reuses_worker=True
    ),
    "xla": StackDeclaration(
        TorchOptions,
        ("xla",),
        ("fp32", "bf16"),
        ("fp16", "native"),
        reuses_worker=True,
        package="torch-xla",
        modules=("torch_xla",),
        when_absent="Install the device's PJRT plugin, or set PJRT_DEVICE in the target's `env`.",
    ),
    "optimum-habana": StackDeclaration(
        HabanaOptions,
        ("hpu",),
        other_dtypes=("native",),
        cannot=_OWN_CACHE,
        package="optimum-habana",
        modules=("optimum", "habana_frameworks"),
    ),
    "ipex": StackDeclaration(
        IpexOptions,
        ("cpu", "xpu"),
        other_dtypes=_INTEGERS,
        tunes={**_GROUPED, "activations": ("int8",)},
        cannot=_OWN_CACHE,
        package="intel-extension-for-pytorch",
        modules=("intel_extension_for_pytorch",),
        torch_extension="intel_extension_for_pytorch",
    ),
    "ipex-llm": StackDeclaration(
        IpexLlmOptions,
        ("cpu", "xpu"),
        ("fp16", *_INTEGERS),
        ("bf16", "fp8"),
        {"symmetric": (), "compute": ()},
        package="ipex-llm",
        modules=("ipex_llm",),
    ),
    "npu-library": StackDeclaration(
        NpuOptions,
        ("npu", "cpu"),
        ("fp16", *_INTEGERS),
        package="intel-npu-acceleration-library",
        modules=("intel_npu_acceleration_library", "neural_compressor"),
    ),
    "openvino": StackDeclaration(
        OpenvinoOptions,
        ("cpu", "xpu", "npu"),
        other_dtypes=(*_INTEGERS, "native"),
        tunes={**_GROUPED, "activations": ("int8", "none"), "kv_cache": ()},
        cannot=_OWN_CACHE,
        package="optimum-intel",
        modules=("optimum", "openvino", "nncf"),
        when_absent="Install the device's driver, and check that this user may open the device.",
    ),
    "torchao": StackDeclaration(
        TorchOptions,
        dtypes=_INTEGERS,
        other_dtypes=("fp8", "native"),
        tunes={**_GROUPED, "activations": ("int8", "none")},
        reuses_worker=True,
        package="torchao",
        modules=("torchao",),
    ),
    "openai": StackDeclaration(
        OpenaiOptions,
        dtypes=("bf16",),
        other_dtypes=("fp32", "fp16", *_INTEGERS, "fp8", "native"),
        tunes={**_GROUPED, "activations": (), "kv_cache": ()},
        cannot={Feature.PLACEMENT: "a server does not show where its model runs"},
        is_remote=True,
        can=(Feature.WEIGHTS,),
        is_server=True,
        is_engine=True,
        when_absent="Give the server's address in `options.url`.",
    ),
    "vllm": StackDeclaration(
        VllmOptions,
        dtypes=("bf16",),
        other_dtypes=("fp32", "fp16", "native"),
        can=(Feature.WEIGHTS,),
        is_server=True,
        is_engine=True,
        modules=("vllm", "vllm_gaudi"),
        when_absent="Install vLLM's build, or its plugin, for this device.",
    ),
    "onnxruntime": StackDeclaration(
        OnnxOptions,
        dtypes=("fp32",),
        other_dtypes=("fp16",),
        cannot=_OWN_CACHE,
        package="optimum-onnx",
        modules=("optimum", "onnxruntime"),
        when_absent="Install the build of onnxruntime that has this provider.",
        tf32_off="add `options.provider_options.use_tf32 = 0` to the target",
    ),
    "mlx": StackDeclaration(
        kinds=("mps", "cpu"),
        other_dtypes=(*_INTEGERS, "native"),
        tunes={"group_size": (32, 64, 128), "compute": ()},
        is_engine=True,
        can=(Feature.WEIGHTS,),
        package="mlx-lm",
        modules=("mlx", "mlx_lm"),
        tf32_off='add `env.MLX_ENABLE_TF32 = "0"` to the target',
    ),
    "chatglm-cpp": StackDeclaration(
        kinds=("cpu",),
        dtypes=("fp16", *_INTEGERS),
        tunes={"symmetric": ()},
        is_engine=True,
        package="chatglm-cpp",
        modules=("chatglm_cpp",),
    ),
}
