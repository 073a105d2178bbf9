"""Make a run's recorded calls without the suite: `python rivals.py bare|usual CALLS DEVICE`.

`bare` loads each model once and only generates. In `usual`, each test loads the model on the
device and again on the CPU in fp32, and generates with both. Either imports only once.
"""

import json
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load(folder: str, dtype: str, device: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
    model.generation_config.eos_token_id = None  # as many steps as were recorded
    model.generation_config.pad_token_id = 0
    return model


def generate(model: Any, call: dict[str, Any]) -> None:
    ids, mask = (torch.tensor(call[key], device=model.device) for key in ("ids", "mask"))
    model.generate(ids, attention_mask=mask, **call["arguments"])


def bare(calls: list[dict[str, Any]], device: str) -> None:
    model, has_tokenizer = None, False
    for call in calls:
        if call["call"] == "load":
            model, has_tokenizer = load(call["folder"], call["dtype"], device), False
        elif call["call"] == "tokenizer" and not has_tokenizer:
            has_tokenizer = AutoTokenizer.from_pretrained(call["folder"]) is not None
        elif call["call"] == "generate":
            generate(model, call)


def usual(calls: list[dict[str, Any]], device: str) -> None:
    cell: dict[str, Any] = {}
    models: list[Any] = []
    for call in calls:
        if call["call"] == "test":
            models = []
        elif call["call"] == "load":
            cell, models = call, [load(call["folder"], call["dtype"], device)]
        elif call["call"] == "tokenizer":
            AutoTokenizer.from_pretrained(call["folder"])
        else:
            models = models or [load(cell["folder"], cell["dtype"], device)]
            if len(models) == 1:
                models.append(load(cell["folder"], "float32", "cpu"))
            for model in models:
                generate(model, call)


if __name__ == "__main__":
    pattern, file, device = sys.argv[1:]
    with open(file) as lines:
        {"bare": bare, "usual": usual}[pattern]([json.loads(line) for line in lines], device)
