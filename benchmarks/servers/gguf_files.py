"""Write a checkpoint as a GGUF file, quantise one, and plant faults in one."""

import json
import os
import re
import subprocess
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

_TURN_NEIGHBOURS = ("llama", "granite", "smollm3")  # in RoPE, where transformers turns halves
_SETTINGS = {  # a key of the config, and the writer's methods for it
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length value_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "rope_theta": "rope_freq_base",
    "local_theta": "rope_freq_base_swa",
    "factor": "rope_scaling_factor",
    "original_max_position_embeddings": "rope_scaling_orig_ctx_len",
    "sliding_window": "sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}


def llama_program(name):
    """A program of llama.cpp, from beside the one that LLAMA_SERVER names."""
    return Path(os.environ["LLAMA_SERVER"]).with_name(name)


def write_gguf(folder, path, metadata=None):
    """In f16, from a model with a byte-level BPE. `metadata` replaces the values of its keys."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_bytes())
    config = config.get("text_config", config)
    kind = config["model_type"].removesuffix("_text").replace("_", "")
    out = gguf.GGUFWriter(path, "llama" if kind in ("mistral", "mixtral") else kind)
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _add_settings(out, config)
    _add_tokenizer(out, folder, config)
    _replace(out, metadata or {})
    for name, weight in _tensors(load_file(folder / "model.safetensors"), out.arch, config):
        is_matrix = weight.ndim > 1 and "gate_inp" not in name
        out.add_tensor(name, (weight.half() if is_matrix else weight.float()).numpy())
    return _finish(out, path)


def quantise(source, path, kind, *flags):
    """`kind` is one of llama-quantize's, such as Q4_0 or Q4_K_M."""
    command = [llama_program("llama-quantize"), *flags, source, path, kind, "1"]
    subprocess.run(command, check=True, capture_output=True)
    return Path(path)


def edit(source, path, metadata=None, tensors=None):
    """Copies a file with changes.

    `metadata` has a value for each key to change or add, or None to remove it. `tensors` has a
    function for each name, from the stored array (bytes, if it is quantised) to another or to None,
    or an array to add.
    """
    reader = gguf.GGUFReader(source)
    out = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            out.add_key_value(key, field.contents(), *field.types)
    _replace(out, metadata or {})
    changes = dict(tensors or {})
    for tensor in reader.tensors:
        change = changes.pop(tensor.name, None)
        if (data := change(tensor.data.copy()) if change else tensor.data) is not None:
            out.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    for name, data in changes.items():
        out.add_tensor(name, data)
    return _finish(out, path)


def _add_settings(out, config):
    rope = config.get("rope_parameters") or {**config, **(config.get("rope_scaling") or {})}
    given = {**config, **rope.get("full_attention", rope)}
    given["local_theta"] = rope.get("sliding_attention", {}).get("rope_theta")
    if out.arch == "llama":  # llama.cpp has no window for it
        given.pop("sliding_window", None)
    if out.arch == "phi3":
        out.add_sliding_window(given.pop("sliding_window") or 0)
    if given.get("rope_type") in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(given["rope_type"]))
    else:
        given.pop("factor", None)
    for name, adders in _SETTINGS.items():
        for adder in adders.split() if given.get(name) else ():
            getattr(out, f"add_{adder}")(given[name])


def _tensors(weights, architecture, config):
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weight in weights.items():
        if name.startswith(("vision_tower.", "multi_modal_projector.")):
            continue
        name = name.removeprefix("language_model.")
        if ".experts.0." in name:
            count = config.get("num_local_experts") or config["num_experts"]
            each = (name.replace(".experts.0.", f".experts.{at}.") for at in range(count))
            weight = torch.stack([weights[one] for one in each])
            name = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", name)
            name = name.replace(".experts.0.", ".experts.")
        elif ".experts." in name:
            continue
        if architecture in _TURN_NEIGHBOURS and (count := heads.get(name.split(".")[-2])):
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            weight = weight.float() + 1
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), weight.squeeze()


def _add_tokenizer(out, folder, config):
    tokenizer, settings = (
        json.loads((folder / f"{name}.json").read_bytes())
        for name in ("tokenizer", "tokenizer_config")
    )
    kinds, added = gguf.TokenType, tokenizer["added_tokens"]
    ids = {**tokenizer["model"]["vocab"], **{token["content"]: token["id"] for token in added}}
    types = {t["id"]: kinds.CONTROL if t["special"] else kinds.USER_DEFINED for t in added}
    merges = tokenizer["model"]["merges"]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm" if "Digits" in str(tokenizer["pre_tokenizer"]) else "gpt-2")
    out.add_token_list(sorted(ids, key=ids.get))
    out.add_token_types([types.get(at, kinds.NORMAL) for at in range(len(ids))])
    out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    if config.get("bos_token_id") is not None:
        out.add_bos_token_id(config["bos_token_id"])
    ends = config.get("eos_token_id") or ids[settings["eos_token"]]
    for add, token in zip(
        (out.add_eos_token_id, out.add_eot_token_id),
        ends if isinstance(ends, list) else [ends],
        strict=False,
    ):
        add(token)
    out.add_add_bos_token(False)
    template = folder / "chat_template.jinja"
    out.add_chat_template(
        template.read_text("utf-8") if template.exists() else settings["chat_template"]
    )


def _replace(out, metadata):
    for key, value in metadata.items():
        old = out.kv_data[0].pop(key, None)
        if value is not None:
            is_count = type(value) is int  # llama.cpp takes no signed count
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            out.add_key_value(key, value, old.type if old else kind)


def _finish(out, path):
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return Path(path)
