"""Each architecture and type of a GGUF file, as the suite reads it and as llama-server does."""

import json
import subprocess
import urllib.request
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.servers.gguf_files import edit, llama_program, quantise, write_gguf
from conformance.oracle.scheme import WEIGHT_FACTOR
from conformance.worker.checkpoints.contents import digest_artifact
from conformance.worker.checkpoints.gguf_header import read_header
from conformance.worker.checkpoints.gguf_types import TYPES
from conformance.worker.checkpoints.pretrained import load_config
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.frames import Refusal
from conformance.worker.reference.gguf import metadata, schemes
from conformance.worker.reference.gguf.architectures import ARCHITECTURES
from conformance.worker.reference.gguf.control import round_inputs_as_ggml
from conformance.worker.reference.quantisation.distances import measure_artifact
from conformance.worker.reference.quantisation.float_copy import dequantise
from conformance.worker.reference.quantisation.simulate_quantisation import rounding_activations
from conformance.worker.serving.loading import load_for_reference
from tests.support.checkpoints import small_checkpoint
from tests.support.llama import llama_server, needs_llama_server, tiny_checkpoint, tiny_gguf

pytestmark = needs_llama_server

PROMPT = torch.randint(300, 1000, (90,), generator=torch.Generator().manual_seed(0)).tolist()
LENGTHS = range(10, 91, 5)
EXPERTS = {"moe_intermediate_size": 256, "norm_topk_prob": True}
CONFIGS = {  # what llama.cpp takes for granted, and what would otherwise go untried
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": None},
    "granite": {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "qwen2_moe": {**EXPERTS, "norm_topk_prob": False, "shared_expert_intermediate_size": 256},
    "qwen3_moe": EXPERTS,
    "gemma2": {"query_pre_attn_scalar": 64},
    "gemma3_text": {
        "query_pre_attn_scalar": 64,
        "num_hidden_layers": 6,
        "layer_types": [*["sliding_attention"] * 5, "full_attention"],
    },
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},
}


def converted(folder, architecture="llama", **config):
    config = {"intermediate_size": 512, "num_key_value_heads": 2, **config}
    files = small_checkpoint(folder / "model", architecture, **config)
    for file in Path(files.tokenizer).iterdir():
        file.rename(Path(files.folder, file.name))
    return replace(files, artifact=str(write_gguf(files.folder, folder / "model.gguf")))


def tiny(file):
    return ModelFiles(str(tiny_checkpoint()), artifact=str(file))


def differences(files):
    found = metadata.compare(read_header(Path(files.artifact)), load_config(files))[1]
    return {each.key: (each.found, each.due) for each in found}


def worst_ratio(files):
    return max(measure_artifact(files).ratios.values())


def errors(files, folder, *flags, cache="fp16"):
    """The median error of llama-server, and of the control, against the file's float copy."""
    copy = ModelFiles(dequantise(files, str(folder / "copy")))
    loaded, ids = load_for_reference(copy, "fp32"), torch.tensor([PROMPT])
    with torch.no_grad():
        truth = loaded.model(ids).logits[0]
        round_inputs_as_ggml(loaded, files.artifact)
        with rounding_activations(loaded, cache):
            control = loaded.model(ids).logits[0]
    found = []
    with llama_server(files.artifact, *flags) as url:
        for length in LENGTHS:
            # The bias keeps the reply a whole character. The scores are from before it.
            body = {"prompt": PROMPT[:length], "n_predict": 1, "n_probs": 64}
            data = json.dumps({**body, "logit_bias": [[500, 100]]}).encode()
            with urllib.request.urlopen(url.removesuffix("v1") + "completion", data) as reply:
                top = json.load(reply)["completion_probabilities"][0]["top_logprobs"]
            place = length - 1, [each["id"] for each in top]
            scores = torch.tensor([each["logprob"] for each in top])
            found.append([(each - truth[place]).std() for each in (scores, control[place])])
    return np.median(found, axis=0)


def slow_but(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("architecture", slow_but(("llama", "qwen3_moe", "gemma2"), ARCHITECTURES))
def test_an_architecture_is_read_as_the_server_reads_it(tmp_path, architecture):
    files = converted(tmp_path, architecture, **CONFIGS.get(architecture, {}))
    file = quantise(files.artifact, tmp_path / "q4.gguf", "Q4_K_M")
    files = replace(files, artifact=str(file))
    assert differences(files) == {}
    assert worst_ratio(files) < 1.3
    server, control = errors(files, tmp_path)
    assert 0.6 < server / control < 1.4


@pytest.mark.slow
def test_gemma_3_is_read_without_its_vision_tower_and_its_spare_rows(tmp_path):
    text = converted(tmp_path / "text", "gemma3_text", **CONFIGS["gemma3_text"])
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config={**load_config(text).to_dict(), "vocab_size": 1024 + 64},
        vision_config={**vision, "num_hidden_layers": 1},
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    weights = load_for_reference(text, "fp32").model.model.state_dict()
    weights["embed_tokens.weight"] = torch.cat(
        [weights["embed_tokens.weight"], torch.zeros(64, 256)]
    )
    model.model.language_model.load_state_dict(weights)
    model.save_pretrained(tmp_path / "whole")
    file = quantise(text.artifact, tmp_path / "q4.gguf", "Q4_K_M")
    files = ModelFiles(str(tmp_path / "whole"), artifact=str(file))
    assert differences(files) == {} and worst_ratio(files) < 1.3
    server, control = errors(files, tmp_path)
    assert 0.6 < server / control < 1.4


KINDS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q5_K", "IQ4_NL", "IQ4_XS")


@pytest.mark.parametrize("kind", slow_but(("Q4_0",), KINDS))
def test_a_type_is_read_and_rounded_as_the_server_does(tmp_path, kind):
    files = tiny(tiny_gguf(kind))
    scheme = schemes.scheme_of(read_header(tiny_gguf(kind)))
    assert kind in scheme.stored_as and scheme.format == "int" + kind.lstrip("IQ")[0]
    assert worst_ratio(files) < 1.3
    server, control = errors(files, tmp_path)
    assert 0.6 < server / control < 1.4


@pytest.mark.parametrize(("kind", "dtype"), [("F32", "fp32"), ("F16", "fp16"), ("BF16", "bf16")])
def test_a_float_file_has_the_checkpoints_weights(kind, dtype):
    assert schemes.float_dtype_of(read_header(tiny_gguf(kind))) == dtype
    assert worst_ratio(tiny(tiny_gguf(kind))) <= 1


@pytest.mark.parametrize("cache", ["q8_0", "q4_0"])
def test_the_control_covers_a_quantised_cache(tmp_path, cache):
    flags = ("--flash-attn", "on", "-ctk", cache, "-ctv", cache)
    server, control = errors(tiny(tiny_gguf()), tmp_path, *flags, cache=cache)
    assert 0.6 < server / control < 1.5


def test_the_table_of_types_is_ggmls():
    for number, kind in TYPES.items():
        theirs = gguf.GGMLQuantizationType(number)
        assert (theirs.name, *gguf.GGML_QUANT_SIZES[theirs]) == kind[:3]


def test_a_split_file_is_the_whole_one_and_each_part_counts(tmp_path):
    split = [llama_program("llama-gguf-split"), "--split-max-tensors", "8"]
    subprocess.run([*split, tiny_gguf("Q4_0"), tmp_path / "m"], check=True, capture_output=True)
    first, _, last = sorted(tmp_path.iterdir())
    assert measure_artifact(tiny(first)) == measure_artifact(tiny(tiny_gguf("Q4_0")))
    digest, data = digest_artifact(str(first)), last.read_bytes()
    last.write_bytes(data[:-100] + bytes(100))
    assert digest_artifact(str(first)) != digest
    last.unlink()
    with pytest.raises(Refusal, match=r"00003-of-00003\.gguf is missing"):
        digest_artifact(str(first))
    with pytest.raises(Refusal, match="is one of 3 parts"):
        digest_artifact(str(first.rename(tmp_path / "renamed.gguf")))


def test_a_tied_head_that_the_file_keeps_apart_is_the_files(tmp_path):
    files = converted(tmp_path, tie_word_embeddings=True)
    embedding = load_file(Path(files.folder, "model.safetensors"))["model.embed_tokens.weight"]
    head = {"output.weight": embedding.half().numpy()}
    apart = edit(files.artifact, tmp_path / "apart.gguf", tensors=head)
    file = quantise(apart, tmp_path / "q4.gguf", "Q4_0")
    assert {read_header(file).tensors[name].type.name for name in (*head, "token_embd.weight")} == {
        "Q4_0",
        "Q6_K",
    }
    server, control = errors(replace(files, artifact=str(file)), tmp_path)
    assert server / control < 1.4


def spoil_a_block(data):
    data[7, 18:20] = (data[7, 18:20].view(np.float16) * 2).view(np.uint8)  # its scale
    return data


def not_reordered(data):
    return data.reshape(-1, 32, 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)


@pytest.mark.parametrize(
    ("kind", "tensor", "change", "name"),
    [
        ("Q4_0", "blk.1.attn_v.weight", spoil_a_block, "model.layers.1.self_attn.v_proj.weight"),
        ("Q4_0", "blk.0.attn_k.weight", not_reordered, "model.layers.0.self_attn.k_proj.weight"),
        ("Q4_K_M", "output_norm.weight", lambda data: data * 1.02, "model.norm.weight"),
        ("F16", "token_embd.weight", lambda data: data * 1.002, "model.embed_tokens.weight"),
        ("Q8_0", "output.weight", lambda data: None, "lm_head.weight"),
        ("F16", "output.weight", lambda data: data * np.nan, "lm_head.weight"),
    ],
)
def test_a_damaged_tensor_alone_is_far(tmp_path, kind, tensor, change, name):
    file = edit(tiny_gguf(kind), tmp_path / "bad.gguf", tensors={tensor: change})
    ratios = measure_artifact(tiny(file)).ratios
    assert [each for each, ratio in ratios.items() if not ratio <= WEIGHT_FACTOR] == [name]


def test_an_importance_matrix_may_clip_a_few_weights_but_not_move_a_row(tmp_path):
    def ratio(change, metadata):
        tensors = {"blk.1.attn_v.weight": change}
        return worst_ratio(tiny(edit(tiny_gguf("Q4_0"), tmp_path / "m.gguf", metadata, tensors)))

    calibrated = {"quantize.imatrix.entries_count": 14}
    assert ratio(spoil_a_block, calibrated) < 1.5 < WEIGHT_FACTOR < ratio(spoil_a_block, {})
    assert ratio(lambda data: data[[1, 0, *range(2, len(data))]], calibrated) > WEIGHT_FACTOR


@pytest.mark.parametrize(
    ("tensors", "words", "cause"),
    [
        ({"blk.1.ffn_up.weight": lambda data: None}, "has no tensor blk.1.ffn_up", "bad-input"),
        ({"blk.1.ffn_up.weight": lambda data: data[:256]}, r"shape \[256, 256\]", "bad-input"),
        ({"blk.0.odd.weight": np.ones(8, "f4")}, "blk.0.odd.weight is none", "unreadable-weights"),
    ],
)
def test_a_tensor_without_a_partner_is_refused(tmp_path, tensors, words, cause):
    with pytest.raises(Refusal, match=words) as refused:
        measure_artifact(tiny(edit(tiny_gguf(), tmp_path / "bad.gguf", tensors=tensors)))
    assert refused.value.cause == cause


def test_an_unknown_architecture_is_refused():
    with pytest.raises(Refusal, match="lays out a gpt_neox model") as refused:
        metadata.compare(read_header(tiny_gguf()), transformers.GPTNeoXConfig())
    assert refused.value.cause == "unreadable-weights"


def test_a_checkpoints_tensor_with_no_known_place_is_refused(tmp_path):
    files = converted(tmp_path)
    weights = load_file(file := Path(files.folder, "model.safetensors"))
    save_file({**weights, "model.layers.0.odd.weight": torch.ones(8)}, file.with_name("new"))
    file.with_name("new").replace(file)
    with pytest.raises(Refusal, match=r"does not know where .* model\.layers\.0\.odd"):
        measure_artifact(files)


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("rope.freq_base", 10001.0, ("10001", "10000")),
        ("rope.dimension_count", 32, ("32", "64")),
        ("rope.scaling.factor", 1.1, ("1.1", "1")),
        ("rope.scaling.attn_factor", 1.1, ("1.1", "1")),
        ("attention.layer_norm_rms_epsilon", 1e-5, ("1e-05", "1e-06")),
        ("attention.head_count", 8, ("8", "4")),
        ("attention.head_count_kv", None, ("not set", "2")),
        ("attention.sliding_window", 64, ("64", "not set")),
        ("block_count", 1, ("1", "2")),
        ("context_length", 2048, ("2048", "4096")),
    ],
)
def test_a_setting_that_differs_is_named_with_both_values(tmp_path, key, value, shown):
    file = edit(tiny_gguf(), tmp_path / "bad.gguf", {f"llama.{key}": value})
    assert differences(tiny(file)) == {f"llama.{key}": shown}


def test_a_window_that_the_converter_drops_is_a_difference(tmp_path):
    files = converted(tmp_path, "mistral", sliding_window=32)
    assert differences(files) == {"llama.attention.sliding_window": ("not set", "32")}


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_scaled_rope_must_be_in_the_file(tmp_path, kind):
    scaling = {"rope_type": kind, "factor": 4.0}
    scaling |= {"original_max_position_embeddings": 512} if kind == "yarn" else {}
    files = converted(tmp_path, rope_scaling=scaling, max_position_embeddings=2048)
    assert differences(files) == {}
    assert errors(files, tmp_path)[0] < 0.01
    lost = edit(files.artifact, tmp_path / "bad.gguf", {"llama.rope.scaling.type": "none"})
    assert differences(replace(files, artifact=lost)) == {"llama.rope.scaling.type": ("none", kind)}


def test_phi_3s_long_factors_and_gain_must_be_in_the_file(tmp_path):
    factors = {
        "long": np.linspace(1, 9, 32, dtype="f4"),
        "short": np.linspace(1, 2, 32, dtype="f4"),
    }
    scaling = {"type": "longrope", **{f"{k}_factor": v.tolist() for k, v in factors.items()}}
    lengths = {"original_max_position_embeddings": 1024, "max_position_embeddings": 4096}
    files = converted(tmp_path, "phi3", rope_scaling=scaling, **lengths)
    gain = {"phi3.rope.scaling.attn_factor": 1.2**0.5}
    tables = {f"rope_factors_{name}.weight": values for name, values in factors.items()}
    assert differences(files).keys() == {*gain, *tables}
    files = replace(files, artifact=str(edit(files.artifact, tmp_path / "m.gguf", gain, tables)))
    assert differences(files) == {}
    assert errors(files, tmp_path)[0] < 0.01


def test_llama_3s_frequencies_must_be_in_the_file(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
    scaling |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    files = converted(tmp_path, rope_scaling=scaling)
    assert differences(files) == {"rope_freqs.weight": ("not set", "32 factors")}
    used = load_for_reference(files, "fp32").model.model.rotary_emb.inv_freq.numpy()
    table = (10_000 ** -(np.arange(32) / 32) / used).astype("f4")

    def with_table(values):
        file = edit(files.artifact, tmp_path / "new.gguf", tensors={"rope_freqs.weight": values})
        return replace(files, artifact=str(file))

    assert differences(with_table(table)) == {}
    assert errors(with_table(table), tmp_path)[0] < 0.01
    assert differences(with_table(table.clip(max=7.9))).popitem()[1] == ("7.9", "8")
