"""Have a control round each product's input as ggml does for the type of its matrix."""

from __future__ import annotations

from pathlib import Path

import torch

from ...checkpoints.gguf_header import read_header
from ...model.loaded import LoadedModel
from ...protocol.artifacts import RoundInputsAsGgml
from ...protocol.handlers import handles_with_model
from .architectures import EMBEDDING, HEAD, architecture_of, place_of


@handles_with_model(RoundInputsAsGgml)
def round_inputs_as_ggml(loaded: LoadedModel, path: str) -> None:
    tensors = read_header(Path(path)).tensors
    tensors = {HEAD: tensors[EMBEDDING], **tensors}
    architecture = architecture_of(loaded.text_config.model_type)
    for name, module in loaded.model.named_modules():
        place = place_of(name, architecture)
        if not place or isinstance(module, (torch.nn.Embedding, torch.nn.ModuleList)):
            continue
        stored = tensors.get(f"{place.stem}.weight")
        if stored and stored.type.inputs.format != "fp32" and len(stored.shape) > 1:
            loaded.rounded_inputs[name] = stored.type.inputs
