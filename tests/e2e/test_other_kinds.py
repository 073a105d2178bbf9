"""Models that read an encoder's text, an audio or an image, and models with an adapter."""

import json
import wave

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image

from tests.support.checkpoints import model_table, small_checkpoint
from tests.support.running import CPU, planted_target, run_matrix

CHECKS = ["decode", "generate", "batch", "chat", "operators", "layers"]
# model: (its keys, a fault in the part that text models lack)
MODELS = {
    "t5": ('architecture = "t5"', "distances_doubled"),
    "whisper": (
        'architecture = "whisper"\nauto_class = "AutoModelForSpeechSeq2Seq"',
        "convolution_skewed",
    ),
    "llava": ('architecture = "llava"', "convolution_skewed"),
    "qwen2-vl": ('architecture = "qwen2_vl"', "convolution_skewed"),
}
BF16 = CPU + 'dtypes = ["bf16"]\n'


def table(model):
    return f"[models.{model}]\n{MODELS[model][0]}\n"


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("model", ["t5", "qwen2-vl", *slow("whisper", "llava")])
def test_it_is_green_and_a_fault_in_its_encoder_is_red(run, model):
    fault = MODELS[model][1]
    matrix = f"checks = {CHECKS}\n" + table(model) + BF16 + planted_target(fault, dtype="bf16")
    finished = run(matrix, "-k", f"not {fault} or decode")
    assert finished.not_passed(target="cpu") == []
    assert [case["check"] for case in finished.select(target="cpu")] == CHECKS
    case = finished.case(target=fault)
    assert (case["verdict"], case["cause"]) == ("fail", "mismatch"), case


@pytest.mark.slow
@pytest.mark.parametrize("source", ["google/flan-t5-small", "openai/whisper-tiny"])
def test_a_trained_model_is_green(run, source):
    finished = run(f'checks = {CHECKS}\nmodels.real.source = "{source}"\n{BF16}')
    assert [check for _, _, check, _ in finished.not_passed()] == ["chat"]
    assert finished.case(check="chat")["verdict"] == "skip"


def write_medium(path, seed):
    noise = np.random.default_rng(seed).integers(0, 256, (84, 56, 3), np.uint8)
    if path.suffix == ".png":
        Image.fromarray(noise).save(path)
        return
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, 44100, 0, "NONE", ""))
        file.writeframes(noise.tobytes() * 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "key", "name"), [("qwen2-vl", "image", "a.png"), ("whisper", "audio", "a.wav")]
)
def test_a_prompts_file_names_a_labs_own_medium(run, tmp_path, model, key, name):
    (tmp_path / "ours.jsonl").write_text(json.dumps({"prompt": "What?", key: name}))
    matrix = 'checks = ["decode"]\nprompts = "ours.jsonl"\n' + table(model) + BF16
    digests = set()
    for seed in (0, 1):
        write_medium(tmp_path / name, seed)
        finished = run(matrix)
        assert finished.not_passed() == []
        digests.add(finished.case()["reference_digest"])
    assert len(digests) == 2

    (tmp_path / name).write_text("neither")
    case = run(matrix).case()
    assert case["verdict"] == "error"
    assert f"{key} cannot be read" in case["message"]


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    files = small_checkpoint(folder / "base")
    other = small_checkpoint(folder / "other", num_hidden_layers=3)
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(files.folder)
    peft.get_peft_model(model, settings).save_pretrained(folder / "lora")
    tables = {
        "plain": model_table(files),
        "apart": model_table(files, 'adapter = "lora"'),
        "merged": model_table(files, 'adapter = { source = "lora", merged = true }'),
        "misfit": model_table(other, 'adapter = "lora"'),
    }
    matrix = "".join(text.replace(".mini]", f".{name}]") for name, text in tables.items())
    matrix += BF16 + planted_target("low_rank_product_lost", dtype="bf16")
    wanted = "decode or (apart and not low_rank)"
    return run_matrix(folder, f'checks = ["decode", "layers"]\n{matrix}', "-k", wanted)


def test_an_adapter_is_green_merged_or_not_and_has_its_own_reference(adapted):
    for model in ("apart", "merged"):
        assert adapted.not_passed(model=model, target="cpu") == []
    plain, apart = (adapted.case(model=m, target="cpu", check="decode") for m in ("plain", "apart"))
    assert plain["reference_digest"] != apart["reference_digest"]


def test_a_fault_in_the_adapters_product_is_red_only_where_it_runs(adapted):
    cases = adapted.select(target="low_rank_product_lost")
    verdicts = {case["model"]: case["verdict"] for case in cases if case["model"] != "misfit"}
    assert verdicts == {"plain": "pass", "apart": "fail", "merged": "pass"}


def test_an_adapter_of_another_model_is_refused(adapted):
    case = adapted.case(model="misfit", target="cpu")
    assert case["verdict"] != "pass"
    assert "does not fit the model" in case["message"]
