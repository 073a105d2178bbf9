"""The trials, in the order in which they start, and the matrix that holds those of the suite."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.accelerator.records import ROUNDING, Part, Survey, Trial, lack_key
from conformance.catalogue import CHECKS
from conformance.matrix.stacks import SDPA_BACKENDS
from tests.support import fault_table

CHECKOUT = Path(__file__).resolve().parent.parent.parent
DTYPES = ("bf16", "fp16", "fp32")
STOCK, COMPILE, FLEX = "stock", "compile", "flex_attention"
# torch 2.11 prefers cuDNN's attention on an H100, which builds a plan for each new length.
WITHOUT_CUDNN = {"TORCH_CUDNN_SDPA_DEPRIORITIZED": "1"}


def _model(architecture: str, heads: int, groups: int, head: int, **config: int) -> dict[str, Any]:
    shape = {"num_attention_heads": heads, "num_key_value_heads": groups}
    config = {"hidden_size": heads * head, "max_position_embeddings": 4096, **shape, **config}
    return {"architecture": architecture, "config": config}


def _wide(*shape: Any, mlp: int, vocabulary: int) -> dict[str, Any]:
    return {**_model(*shape, intermediate_size=mlp, vocab_size=vocabulary), "miniature": "wide"}


# The wide ones have the heads of Qwen2.5 0.5B, Llama 3 8B and Gemma 2B. The last two have a smaller
# MLP and vocabulary, so that one core computes their references in time.
MODELS = {
    "llama-mini": _model("llama", 4, 2, 64),
    "phi3-mini": _model("phi3", 4, 4, 96),  # ungrouped heads, which some kernels need
    "gemma2-mini": {"architecture": "gemma2"},
    "mixtral-mini": {"architecture": "mixtral"},
    "qwen2-wide": _wide("qwen2", 14, 2, 64, mlp=4864, vocabulary=151_936),
    "llama-wide": _wide("llama", 32, 8, 128, mlp=2048, vocabulary=4096),
    "gemma-wide": _wide("gemma", 8, 1, 256, mlp=8192, vocabulary=4096),
}
MODELS["qwen2-wide"]["config"]["tie_word_embeddings"] = True

KERNELS: dict[str, dict[str, Any]] = {
    **{f"sdpa_{name}": {"sdpa_backend": name} for name in SDPA_BACKENDS},
    **{name: {"attention": name} for name in ("eager", "flash_attention_2", "flash_attention_3")},
}
# Compiling takes most of such a cell's time, so its checks are dealt to several workers.
_COMPILED_TOGETHER = (
    ("load", "placement", "decode", ROUNDING, "generate", "chat", "repeat"),
    ("batch", "long", "shapes"),
    ("cache",),
    ("sample", "beam"),
)
SETTINGS: dict[str, dict[str, Any]] = {
    STOCK: {},
    **KERNELS,
    FLEX: {"attention": FLEX},
    **{f"{COMPILE}_{at + 1}": {"compile": True} for at in range(len(_COMPILED_TOGETHER))},
    f"{COMPILE}_static_cache": {"compile": True, "static_cache": True},
}
# fault: (its dtype, the cause that each check must give)
PLANTED: dict[str, tuple[str, dict[str, str]]] = {
    **{
        fault: (how.get("dtype", "fp32"), {check: cause for check, (cause, _) in red.items()})
        for fault, (how, red, _) in fault_table.FAULTS.items()
        if "device" not in how  # that one stands in for a card
    },
    "leaks_on_the_device": ("fp32", {"soak": "leak"}),
    "tf32_switched_on": ("fp32", {"decode": "approximation"}),
}

_ON_TORCH = [
    name
    for name, check in CHECKS.items()
    if not (check.engines_only or check.servers_only or check.features_only or check.quantised_only)
]
NOT_APPLICABLE = [name for name in CHECKS if name not in _ON_TORCH]
_EVERY = (*_ON_TORCH, ROUNDING)
# `soak` is slow, and the other two give one answer whatever the kernel.
_USUAL = tuple(name for name in _EVERY if name not in ("soak", "software", "tools"))
_LOGITS = ("placement", "decode", ROUNDING)
_SHORT = (*_LOGITS, "batch", "operators", "layers")


def trials(survey: Survey) -> list[Trial]:
    return list(dict.fromkeys([*_of_the_suite(survey), *_in_process(survey)]))


def _cells(
    models: Iterable[str], settings: Iterable[str], dtypes: Iterable[str], checks: Iterable[str]
) -> list[Trial]:
    return [
        Trial(part=Part.SUITE, model=model, setting=setting, dtype=dtype, check=check)
        for dtype in dtypes
        for setting in settings
        for model in models
        for check in checks
    ]


def _of_the_suite(survey: Survey) -> Iterator[Trial]:
    """The most valuable come first, and among equals the slowest, so that all end together."""
    best, others, wide = DTYPES[:1], DTYPES[1:], ("llama-wide", "gemma-wide")
    llama, families = ["llama-mini"], ["mixtral-mini", "gemma2-mini"]

    def with_each_kernel(dtypes: Iterable[str]) -> Iterator[Trial]:
        for dtype in dtypes:
            for kernel in KERNELS:
                is_lacking = lack_key(kernel, *llama, dtype) in survey.lacks
                yield from _cells(llama, [kernel], [dtype], _USUAL)
                yield from _cells(
                    ["phi3-mini"], [kernel], [dtype], _USUAL if is_lacking else _SHORT
                )

    yield from _cells(llama, [STOCK], DTYPES, _EVERY)
    yield from _cells([*families, "qwen2-wide", "llama-wide"], [STOCK], best, _USUAL)
    yield from _cells(llama, [f"{COMPILE}_1"], best, _COMPILED_TOGETHER[0])
    yield from _cells(wide, [STOCK], best, _SHORT)
    for fault, (dtype, causes) in PLANTED.items():
        for trial in _cells(llama, [fault], [dtype], causes):
            yield trial.model_copy(update={"is_faulty": True})
    for at, checks in enumerate(_COMPILED_TOGETHER, 1):
        yield from _cells(llama, [f"{COMPILE}_{at}"], best, checks)
    yield from _cells(llama, [FLEX], best, _SHORT)
    yield from with_each_kernel(best)
    yield from _cells(families, [STOCK], others, _SHORT)
    yield from _cells(llama, [f"{COMPILE}_1", FLEX], others, _LOGITS)
    yield from _cells(llama, [f"{COMPILE}_static_cache"], best, _LOGITS)
    yield from _cells(["qwen2-wide", *wide], [STOCK], others, _SHORT)
    yield from with_each_kernel(others)
    yield from _cells(wide, KERNELS, best, (*_LOGITS, "operators"))


def _in_process(survey: Survey) -> Iterator[Trial]:
    def named(part: Part, model: str, dtype: str, checks: Any, is_faulty: bool) -> Iterator[Trial]:
        for name, check in checks:
            yield Trial(
                part=part, model=model, setting=name, dtype=dtype, check=check, is_faulty=is_faulty
            )

    for model, more in (("llama-mini", []), ("mixtral-mini", survey.expert_faults)):
        for dtype in DTYPES:
            for names, is_faulty in ((survey.variants, False), (survey.faults + more, True)):
                yield from named(
                    Part.RULES, model, dtype, ((n, "decode") for n in names), is_faulty
                )
    for dtype in DTYPES[:2]:  # several of these faults change nothing in fp32
        healthy = [(n, check) for n in survey.inside_variants for check in ("operators", "layers")]
        yield from named(Part.INSIDE, "llama-mini", dtype, healthy, False)
        yield from named(Part.INSIDE, "llama-mini", dtype, survey.inside_faults.items(), True)


def due_cause(trial: Trial) -> str:
    return PLANTED[trial.setting][1][trial.check]


def why_unavailable(trial: Trial, survey: Survey, kind: str) -> str | None:
    if trial.setting == "tf32_switched_on" and not survey.has_tf32:
        return "The device has no TF32."
    if trial.setting == "leaks_on_the_device" and kind != "cpu" and not survey.counts_memory:
        return "The device keeps no count of its memory."
    kernel = COMPILE if trial.setting.startswith(COMPILE) else trial.setting
    keys = (lack_key(each, trial.model, trial.dtype) for each in (STOCK, kernel))
    return next(filter(None, map(survey.lacks.get, keys)), None)


def matrix(
    chosen: list[Trial], device: str, imports: list[str], compiler: str | None, workers: int
) -> dict[str, Any]:
    """It has more cases than were chosen. selection.py leaves those out."""
    targets: dict[str, Any] = {}
    for trial in chosen:
        options = SETTINGS.get(trial.setting, {})
        if compiler and options.get("compile"):
            options = {**options, "compile_backend": compiler}
        target = targets.setdefault(
            trial.setting,
            {
                "device": device,
                "imports": imports,
                "required": True,
                "workers_per_card": workers,
                "options": options,
                "env": _planting(trial.setting, device) if trial.is_faulty else {},
                "dtypes": [],
            },
        )
        target["dtypes"] = sorted({*target["dtypes"], trial.dtype})
    return {
        "checks": sorted({trial.check for trial in chosen}),
        "lengths": [512],
        "models": {trial.model: MODELS[trial.model] for trial in chosen},
        "targets": targets,
    }


def _planting(fault: str, device: str) -> dict[str, str]:
    how = fault_table.FAULTS.get(fault, ({},))[0]
    return {
        "PLANTED": fault,
        "PLANTED_DEVICE": device.partition(":")[0],
        "PLANTED_MODULE": how.get("module", ""),
        **WITHOUT_CUDNN,
    }
