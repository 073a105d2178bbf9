"""What a quantised checkpoint's files say, beyond its weights, that bears on its references."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ...checkpoints import damage
from ...checkpoints.config import config_of
from ...model.earlier_references import was_misread
from ...protocol.checkpoints import ModelFiles
from ...protocol.frames import Refusal
from ...protocol.handlers import handles
from ...protocol.quantisation import InputScale, InspectQuantised, StoredQuantisation
from ...protocol.records import Settings
from ...runtime.tensor_table import tensor_table
from .formats import READERS, method_of, require_readable

_SCALE, _ZERO = ".input_scale", ".input_zero_point"


@handles(InspectQuantised)
def inspect_quantised(files: ModelFiles) -> StoredQuantisation:
    files = replace(files, folder=files.artifact or files.folder)
    if not (settings := config_of(files).get("quantization_config")):
        return StoredQuantisation()
    sources = damage.weight_files(Path(files.folder, files.load.get("subfolder", "")), files.load)
    sources = [file for file in sources if file.suffix == ".safetensors"]
    if damage.fault_among(sources):  # a server reads none
        return StoredQuantisation(was_misread(settings))
    is_readable = _is_readable(settings, sources)
    return StoredQuantisation(was_misread(settings), _input_scales(sources), is_readable)


def _is_readable(settings: Settings, sources: list[Path]) -> bool:
    try:
        require_readable(settings)
    except Refusal:
        return False
    marks = tuple(f".{mark}" for mark in READERS[method_of(settings)][1])
    return any(name.endswith(marks) for file in sources for name in tensor_table(file))


def _input_scales(sources: list[Path]) -> dict[str, InputScale]:
    from safetensors import safe_open

    numbers = {}
    for source in sources:
        with safe_open(source, "pt") as file:
            names = (name for name in file.keys() if name.endswith((_SCALE, _ZERO)))  # noqa: SIM118
            tensors = {name: file.get_tensor(name).float() for name in names}
        numbers.update({name: float(each) for name, each in tensors.items() if each.numel() == 1})
    modules = [name[: -len(_SCALE)] for name in numbers if name.endswith(_SCALE)]
    return {
        each: InputScale(numbers[each + _SCALE], numbers.get(each + _ZERO, 0)) for each in modules
    }
