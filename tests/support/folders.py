"""Write a checkpoint's linear layers in int8, as compressed-tensors does."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def in_int8(source, folder, rounds_inputs=False, before=None, after=None, **config):
    """`before` may change the float tensors, and `after` the stored ones."""
    folder = Path(shutil.copytree(source, folder))
    tensors = load_file(Path(source, "model.safetensors"))
    if before:
        before(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().amax(1, keepdim=True).clamp(min=1e-8) / 127
        tensors[name] = (tensors[name] / scale).round().to(torch.int8)
        tensors[f"{name}_scale"] = scale
    if after:
        after(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    int8 = {"type": "int", "num_bits": 8, "symmetric": True}
    group = {"targets": ["Linear"], "weights": {**int8, "strategy": "channel", "dynamic": False}}
    if rounds_inputs:
        group["input_activations"] = {**int8, "strategy": "token", "dynamic": True}
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "int-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_bytes()), **config}))
    return folder
