"""The tensors of the float checkpoint that an artifact was made from, as its files hold them."""

from __future__ import annotations

import zipfile
from pathlib import Path

import torch

from ...checkpoints import damage
from ...checkpoints.config import config_of
from ...protocol.checkpoints import ModelFiles
from ...protocol.frames import Refusal
from ...protocol.verdicts import Cause
from ...streaming.files import SafetensorsFile
from .packing import Tensors


def parent_tensors(files: ModelFiles) -> Tensors:
    """They are mapped, so that only those in use take memory."""
    folder = Path(files.folder, files.load.get("subfolder", ""))
    sources = damage.weight_files(folder, files.load)
    if fault := damage.absent_weights(folder, files.load) or damage.fault_among(sources):
        raise Refusal(fault, Cause.MODEL_UNAVAILABLE)
    if not sources or config_of(files).get("quantization_config"):
        raise Refusal("the checkpoint has no float weights to compare", Cause.UNREADABLE_WEIGHTS)
    tensors: Tensors = {}
    for source in sources:
        if source.suffix == ".safetensors":
            opened = SafetensorsFile(source)
            tensors.update({name: opened.mapped(name) for name in opened.keys()})  # noqa: SIM118
        else:
            is_mapped = zipfile.is_zipfile(source)
            tensors.update(torch.load(str(source), "cpu", weights_only=True, mmap=is_mapped))
    return tensors
