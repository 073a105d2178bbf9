"""What this Python has: packages, and the device that a target names."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import platform
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .. import vendors
from ..protocol.frames import Refusal, lacking
from ..protocol.handlers import handles, handles_with_model
from ..protocol.servers import DescribeServer, ServerFacts, ServerSurvey, SurveyServer
from ..protocol.software import (
    DescribeEnvironment,
    Packages,
    Probe,
    ProbeReport,
    Requirements,
    Software,
)
from ..protocol.stacks import DEVICE_KINDS, StackSpec
from ..protocol.verdicts import Cause
from ..runtime.packages import described, reference_packages, start_up_hooks
from ..runtime.search_path import code_digest

if TYPE_CHECKING:
    from ..stacks.base import Stack

# transformers imports these only once a model or a tokenizer needs them.
_IMPORTED_LATER = ("tokenizers", "safetensors", "sentencepiece", "tiktoken", "jinja2")


def _require_packages() -> None:
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    if missing:
        raise Refusal(lacking(sys.executable, missing), cause=Cause.MISSING_LIBRARY)


@handles(Probe)
def probe(stack: StackSpec) -> ProbeReport:
    versions = versions_of_python(filter(None, [stack.package]))
    if missing := vendors.missing_package(stack):
        return ProbeReport(versions, f"{missing} is not installed", missing=missing)
    _require_packages()
    chosen = vendors.create(stack)
    imported = (module.partition(".")[0] for module in stack.imports)
    versions.update(_versions([*chosen.packages, *imported]))
    if absent := chosen.why_absent():
        is_unknown = chosen.kind not in DEVICE_KINDS and absent == chosen.backend.why_unknown()
        if stack.imports and is_unknown:
            raise Refusal(f"With {', '.join(stack.imports)} imported, {absent}: correct `device`.")
        missing = chosen.missing_package()
        return ProbeReport(versions, absent, missing=missing, is_kind_unknown=is_unknown)
    if (own := chosen.own_versions()) is not None:
        return ProbeReport(own, None, chosen.device_name(), chosen.driver())
    return report_on(chosen, versions, start_up_hooks())


def versions_of_python(packages: Iterable[str]) -> dict[str, str]:
    names = ("torch", "transformers", "numpy", *packages)
    return {"python": platform.python_version(), **_versions(names)}


def report_on(chosen: Stack, versions: dict[str, str], hooks: list[str]) -> ProbeReport:
    """Of a device that is there. `hooks` are more packages that may be modified."""
    packages = described([*sorted(versions.keys() - {"python"}), "tokenizers", *hooks])
    modified = {
        name: f"{code.modified} (contents {code.digest[:8]})"
        for name, code in packages.items()
        if code.modified
    }
    return ProbeReport(versions, None, chosen.device_name(), chosen.driver(), modified)


@handles_with_model(DescribeServer)
def describe_server(loaded: Any) -> ServerFacts:
    return loaded.stack.facts()


@handles(SurveyServer)
def survey_server(
    urls: list[str], api_key: str | None, model: str | None, artifact: str | None
) -> ServerSurvey:
    from ..vendors.openai.survey import survey  # late: no other stack needs it

    return survey(urls, api_key, model, artifact)


@handles(Requirements)
def requirements(stack: StackSpec) -> Packages:
    asked: dict[str, list[str]] = {}
    if not vendors.missing_package(stack):
        _require_packages()
        chosen = vendors.create(replace(stack, imports=[]))
        names = {"transformers", stack.package or "", *chosen.packages, *stack.imports}
        present = _versions(sorted(filter(None, names)))
        asked = {name: importlib.metadata.requires(name) or [] for name in present}
        if stack.package:
            asked[stack.package] += chosen.pins()
    names = {re.split(r"[^\w.-]", line)[0] for lines in asked.values() for line in lines}
    return Packages(asked, _versions(names), platform.python_version())


def _versions(packages: Iterable[str]) -> dict[str, str]:
    versions = {}
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


@handles(DescribeEnvironment)
def describe_environment() -> Software:
    _require_packages()
    import torch
    import transformers

    return Software(
        torch=str(torch.__version__),
        transformers=transformers.__version__,
        instructions=_instruction_set(),
        tokenizers=_versions(["tokenizers"]).get("tokenizers", ""),
        imported_code=code_digest({*sys.modules, *_IMPORTED_LATER}),
        importable_code=code_digest(),
        python=sys.executable,
        packages=reference_packages(),
    )


def _instruction_set() -> str:
    import torch

    parts = [platform.machine()]
    if hasattr(torch.backends, "cpu"):
        parts.append(torch.backends.cpu.get_cpu_capability())
    # oneDNN takes over half-precision matmuls where the CPU has instructions for them.
    for dtype in ("bf16", "fp16"):
        supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype}_supported", None)
        if supported is not None and supported():
            parts.append(dtype)
    return " ".join(parts)
