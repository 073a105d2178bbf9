"""Write a Llama checkpoint as a GGUF file, quantise one, and plant faults in one."""

import json
import os
import subprocess
from pathlib import Path

import gguf
from safetensors.torch import load_file


def llama_program(name):
    """A program of llama.cpp, from beside the one that LLAMA_SERVER names."""
    return Path(os.environ["LLAMA_SERVER"]).with_name(name)


def write_gguf(folder, path, metadata=None):
    """In f16, from a Llama with a byte-level BPE. `metadata` replaces the values of its keys."""
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    out = gguf.GGUFWriter(path, "llama")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])
    _add_tokenizer(out, folder, config)
    _replace(out, metadata or {})
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):  # ggml turns neighbours, not halves
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        stored = weight.half() if weight.ndim > 1 else weight.float()
        out.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), stored.numpy())
    return _finish(out, path)


def quantise(source, path, kind, *flags):
    """`kind` is one of llama-quantize's, such as Q4_0 or Q4_K_M."""
    command = [llama_program("llama-quantize"), *flags, source, path, kind, "1"]
    subprocess.run(command, check=True, capture_output=True)
    return Path(path)


def edit(source, path, metadata=None, tensors=None):
    """Copies a file with changes.

    `metadata` has a value for each key to change or add, or None to remove it. `tensors` has a
    function for each name, from the stored array (bytes, if it is quantised) to another or to None.
    """
    reader = gguf.GGUFReader(source)
    out = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            out.add_key_value(key, field.contents(), *field.types)
    _replace(out, metadata or {})
    for tensor in reader.tensors:
        change = (tensors or {}).get(tensor.name)
        if (data := change(tensor.data.copy()) if change else tensor.data) is not None:
            out.add_tensor(tensor.name, data, raw_dtype=tensor.tensor_type)
    return _finish(out, path)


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
    ends = config["eos_token_id"]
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
