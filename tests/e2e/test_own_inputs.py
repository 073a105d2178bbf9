"""What a lab's prompts ask for is judged, or the case says that it was not."""

import base64
import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import transformers
from PIL import Image

from conformance.matrix.media import own_medium
from conformance.references.store import cache_folder
from conformance.worker.model.media import image_of
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.reference.truth import last_scores, prompt_of
from conformance.worker.serving.loading import load_for_reference
from tests.support.checkpoints import model_table, small_checkpoint
from tests.support.completions_server import serving
from tests.support.running import CPU, MINI, planted_target, run_matrix

TOOLS = [{"type": "function", "function": {"name": "zebulon", "parameters": {}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "zebulon", "arguments": "{}"}}
ASKED = {"role": "user", "content": "Rain?"}
LOOP = [
    ASKED,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "Yes"},
]
TEMPLATE = """{{ bos_token }}{{ tools | tojson if tools }}{% for m in messages %}
{% if m.role == 'system' %}{{ raise_exception('No ' + m.content) }}{% endif %}
{{ m.role }}: {{ m.tool_calls | tojson if m.tool_calls }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{ '<boi>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{% endfor %}"""
# As a vendor's fork might.
DROPS_TOOLS = """
import transformers

class Stack:
    def place(self, model, dtype):
        base = transformers.PreTrainedTokenizerBase
        render = base.apply_chat_template
        base.apply_chat_template = lambda *given, tools=None, **more: render(*given, **more)
        return model
"""
LINES = [
    {"prompt": "What is this?", "image": "a.png", "id": 7},
    {"messages": [ASKED], "image": "a.png"},
    {"messages": [ASKED], "tools": TOOLS},
    {"messages": LOOP},
    {"prompt": "many words " * 200},
    {"messages": [{"role": "user", "content": "many words " * 200}]},
    {"messages": [{"role": "developer", "content": "zebulon"}, ASKED], "zebulon": 1},
]


def seeing_checkpoint(folder):
    """Gemma 3 with its real processor."""
    vision = {"image_size": 32, "patch_size": 8}
    ids = {"boi_token_index": 1021, "eoi_token_index": 1022, "image_token_index": 1023}
    files = small_checkpoint(folder, "gemma3", vision_config=vision, mm_tokens_per_image=4, **ids)
    saved = json.loads((folder / "tokenizer" / "tokenizer.json").read_text())
    vocabulary = {token: at for token, at in saved["model"]["vocab"].items() if at < 1021}
    saved["model"].update(vocab=vocabulary, merges=saved["model"]["merges"][:-3])
    (folder / "tokenizer" / "tokenizer.json").write_text(json.dumps(saved))
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<img>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        files.tokenizer, extra_special_tokens=marks
    )
    assert tokenizer.convert_tokens_to_ids(list(marks.values())) == list(ids.values())
    tokenizer.chat_template = TEMPLATE
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, TEMPLATE, image_seq_length=4)
    processor.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[1021:] = 0  # a trained model never predicts these
    model.save_pretrained(folder)
    return ModelFiles(str(folder), str(folder))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    noise = np.random.default_rng(0).integers(0, 256, (40, 56, 4), np.uint8)
    Image.fromarray(noise).save(folder / "a.png")
    return folder


@pytest.fixture(scope="module")
def seeing(folder):
    return seeing_checkpoint(folder / "seeing")


@pytest.fixture(scope="module")
def lab(folder, seeing):
    (folder / "p.jsonl").write_text("\n".join(map(json.dumps, LINES[:4])))
    (folder / "q.jsonl").write_text("\n".join(map(json.dumps, LINES[4:])))
    (folder / "fork.py").write_text(DROPS_TOOLS)
    matrix = """
        dtypes = ["fp32"]
        checks = ["decode", "generate", "chat", "long"]
        lengths = [64, 4096]
        prompts = ["p.jsonl", { file = "q.jsonl", private = true }]
        models.short = { architecture = "llama", config = { max_position_embeddings = 256 } }
        models.blind.architecture = "gemma3"
        targets.fork = { device = "cpu", stack = "fork.py:Stack" }
    """
    matrix += model_table(seeing) + CPU + planted_target("convolution_skewed")
    wanted = "short-cpu or (mini-cpu and not long) or (blind-cpu and decode)"
    wanted += " or (mini-fork and chat) or (mini-convolution and (decode or chat))"
    return run_matrix(folder, matrix, "-k", wanted)


def gaps(lab, model, check):
    case = lab.case(model=model, target="cpu", check=check)
    assert case["verdict"] == "pass", case
    return case.get("gaps", [])


def test_a_model_with_a_processor_is_judged_on_images(lab):
    assert gaps(lab, "mini", "decode") == gaps(lab, "mini", "generate") == []
    assert "of 7 prompts" in lab.case(model="mini", target="cpu", check="decode")["message"]
    decode, chat = lab.select(target="convolution_skewed")
    assert (decode["cause"], chat["cause"]) == ("mismatch", "mismatch")
    assert "chat p.jsonl:2" in chat["message"]


def test_an_image_reaches_the_model_as_its_processor_gives_it(seeing, folder):
    medium = own_medium("image", folder / "a.png", "p")
    medium = replace(medium, through_processor=True).as_sent()
    loaded = load_for_reference(seeing, "fp32")
    ours = last_scores(loaded, prompt_of(loaded, "What is this?", 0, medium), [[]], 1)
    processor = transformers.AutoProcessor.from_pretrained(seeing.folder)
    given = processor(images=image_of(medium), text="<boi>What is this?", return_tensors="pt")
    assert (loaded.model(**given).logits[:, -1:] - ours).abs().max() < 1e-5


def test_both_sides_resize_with_pillow_unless_a_stored_reference_did_not(tmp_path, monkeypatch):
    loaded = load_for_reference(small_checkpoint(tmp_path, "llava"), "fp32")
    prompt = prompt_of(loaded, "Hi", 0)
    with_pillow = last_scores(loaded, prompt, [[]], 1)
    # Stands for the one that transformers chooses where it finds torchvision.
    monkeypatch.setattr(loaded.inputs._processor, "resample", Image.Resampling.NEAREST)
    assert last_scores(loaded, prompt, [[]], 1).equal(with_pillow)
    stored = prompt._replace(medium=replace(prompt.medium, is_resized_by_pillow=None))
    assert not last_scores(loaded, stored, [[]], 1).equal(with_pillow)


def test_an_image_that_is_not_judged_is_a_gap(lab):
    why = "a miniature has no processor to prepare one."
    assert gaps(lab, "blind", "decode") == [
        f"The model also reads images, which were not judged: {why}",
        f"For p.jsonl:1, the image was not judged: {why}",
    ]


@pytest.mark.parametrize("check", ["decode", "generate"])
def test_a_cut_prompt_and_an_image_for_a_text_model_are_gaps(lab, check):
    assert gaps(lab, "short", check) == [
        "For p.jsonl:1, the image was not judged: the model takes none.",
        "For q.jsonl:1, only the start was judged: the model's context holds 256 tokens.",
    ]


def test_keys_that_are_no_input_are_named_without_weakening_a_pass(lab):
    assert "not used: `id`." in lab.case(model="mini", target="cpu", check="decode")["message"]


def test_tools_are_rendered_on_both_sides(lab):
    refused = "the model's chat template refuses the conversation (TemplateError)."
    assert gaps(lab, "mini", "chat") == [f"For q.jsonl:3, nothing was judged: {refused}"]
    assert "On chat p.jsonl:3, the prompt's token ids differ" in lab.case(target="fork")["message"]


def test_what_a_template_or_a_context_leaves_out_is_a_gap(lab):
    assert gaps(lab, "short", "chat") == [
        "For p.jsonl:2, the image was not judged: the model takes none.",
        "For p.jsonl:3, the model's chat template leaves out the tools.",
        "For p.jsonl:4, the model's chat template leaves out the calls of tools.",
        "For q.jsonl:2, nothing was judged: the conversation is longer than the model allows.",
    ]


def test_a_length_that_was_asked_for_and_not_reached_is_a_gap(lab):
    too_short = "The model's context of 256 tokens is too short to reach 4096."
    assert gaps(lab, "short", "long") == [too_short]


def test_nothing_of_a_private_line_is_written(lab):
    written = "".join(file.read_text() for file in lab.folder.rglob("*.*"))
    assert "zebulon" not in lab.output + written


def test_the_store_holds_no_image(lab, folder):
    start = base64.b64encode((folder / "a.png").read_bytes())[:200]
    entries = list(cache_folder().glob("references/*/*.entry"))
    assert entries and not any(start in entry.read_bytes() for entry in entries)


@pytest.mark.slow
def test_what_a_speech_model_does_not_hear_is_a_gap(run, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 31 * 8_000)
    soundfile.write(tmp_path / "a.wav", noise, 8_000, "PCM_24")
    (tmp_path / "p.jsonl").write_text('{"audio": "a.wav"}\n{"prompt": "Hello"}')
    matrix = 'checks = ["decode"]\ndtypes = ["fp32"]\nprompts = "p.jsonl"\n[models.w]\n'
    matrix += 'architecture = "whisper"\nauto_class = "AutoModelForSpeechSeq2Seq"\n'
    assert gaps(run(matrix + CPU), "w", "decode") == [
        "For p.jsonl:1, only the first 30 seconds of the audio were judged.",
        "For p.jsonl:2, the text was not judged: a speech model reads none.",
    ]


@pytest.mark.slow
def test_a_server_renders_a_labs_calls_of_tools(run, tmp_path):
    files = small_checkpoint(tmp_path / "mini", max_position_embeddings=512)
    lines = [{"messages": LOOP}, {"prompt": "many words " * 200}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    matrix = 'checks = ["decode", "chat"]\ndtypes = ["fp32"]\nprompts = "p.jsonl"\n'
    with serving(tmp_path / "mini") as url:
        server = f'[targets.cpu]\ndevice = "cpu"\nstack = "openai"\noptions.url = "{url("ids")}"'
        finished = run(matrix + model_table(files) + server)
    assert "the model's context holds 512 tokens" in gaps(finished, "mini", "decode")[0]
    chat = finished.case(check="chat")
    assert chat["verdict"] == "pass"
    assert "p.jsonl:1, the engine's own rendering" not in " ".join(chat["gaps"])


MEASURES = """
import pathlib, psutil

class Stack:
    def generate(self, model, input_ids, **arguments):
        with open(pathlib.Path(r"{}"), "a") as file:
            print(psutil.Process().memory_info().rss, file=file)
        return model.generate(input_ids=input_ids, **arguments)
"""


@pytest.mark.slow
def test_a_workers_memory_does_not_grow_with_the_prompts(run, tmp_path):
    (tmp_path / "p.txt").write_text("".join(f"Line {at} is\n" for at in range(40)))
    (tmp_path / "mine.py").write_text(MEASURES.format(tmp_path / "sizes"))
    top = 'checks = ["decode"]\ndtypes = ["fp32"]\nprompts = "p.txt"\n'
    assert run(top + MINI + CPU + 'stack = "mine.py:Stack"').not_passed() == []
    sizes = list(map(int, (tmp_path / "sizes").read_text().split()))
    assert sizes[-1] - sizes[-35] < 20e6
