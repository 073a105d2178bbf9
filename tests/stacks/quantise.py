"""Quantise a checkpoint with a real tool: `quantise.py HOW SOURCE TOKENIZER DESTINATION`.

A process for each, since the tools patch transformers.
"""

import sys

import torch
import transformers

how, source, tokenizer_folder, destination = sys.argv[1:]
tool, _, scheme = how.partition(":")
tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
samples = torch.randint(4, 1024, (16, 128), generator=torch.Generator().manual_seed(0)).tolist()
calibration = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples]
AUTO = transformers.AutoModelForCausalLM

if tool == "bitsandbytes":
    kind, _, nested = scheme.partition("-")
    settings = transformers.BitsAndBytesConfig(
        load_in_8bit=kind == "int8",
        load_in_4bit=kind != "int8",
        bnb_4bit_quant_type="fp4" if kind == "fp4" else "nf4",
        bnb_4bit_use_double_quant=bool(nested),
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = AUTO.from_pretrained(source, quantization_config=settings, dtype=torch.bfloat16)
    model.save_pretrained(destination)
elif tool == "llm-compressor":
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = AUTO.from_pretrained(source, dtype=torch.bfloat16)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    oneshot(model=model, processor=tokenizer, recipe=recipe)
    model.save_pretrained(destination, save_compressed=True)
else:
    from gptqmodel import GPTQModel, QuantizeConfig

    more = {"quant_method": "awq", "format": "gemm", "sym": False} if scheme == "awq" else {}
    more = {"desc_act": True, "sym": False} if scheme == "reordered" else more
    more = {"damp_percent": 0.002} if scheme == "undamped" else more
    tokenizer.save_pretrained(source)
    model = GPTQModel.load(source, QuantizeConfig(bits=4, group_size=64, device="cpu", **more))
    backend = "torch_awq" if scheme == "awq" else "torch"
    model.quantize(calibration, tokenizer=tokenizer, batch_size=4, backend=backend)
    model.save(destination)
