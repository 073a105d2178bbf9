"""The real chatglm-cpp converts a tiny ChatGLM-shaped model, and decodes it."""

import json
import shutil

import pytest
import sentencepiece
import torch

from conformance import shipped
from tests.support.glm_model.modeling_glm import ChatGLMConfig, ChatGLMModel
from tests.support.running import COMMAND, SUPPORT, execute, run_matrix
from tests.support.stack_questions import target

CHECKS = ["load", "placement", "tokenizer", "decode", "generate", "chat", "long", "repeat"]
MODEL = "[models.{name}]\nsource = '{folder}'\ntrust_remote_code = true\n{keys}\n"


def write_model(folder, **settings):
    shutil.copytree(SUPPORT / "glm_model", folder)
    classes = {"AutoConfig": "modeling_glm.ChatGLMConfig", "AutoModel": "modeling_glm.ChatGLMModel"}
    torch.manual_seed(0)
    model = ChatGLMModel(ChatGLMConfig(auto_map=classes, **settings))
    for weight in model.parameters():
        weight.data *= 2 if weight.ndim > 1 else 1  # so that attention and scores are not flat
    model.save_pretrained(folder)
    own = {"auto_map": {"AutoTokenizer": ["tokenization_glm.ChatGLMTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(shipped.fixture("prompts")["long"]["text"].splitlines()),
        model_prefix=str(folder / "pieces"),
        vocab_size=400,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return folder


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    from chatglm_cpp.convert import convert

    folder = tmp_path_factory.mktemp("chatglm")
    healthy = write_model(folder / "healthy")
    with (folder / "q8.bin").open("wb") as file:
        convert(file, str(healthy), dtype="q8_0")
    models = {
        "healthy": (healthy, 'dtypes = ["fp16", "int8", "int4"]'),
        # The converter obeys this setting, and the model's own code does not.
        "other-rope": (write_model(folder / "other", rope_ratio=50), 'dtypes = ["fp16"]'),
        "exported": (healthy, 'artifact = "q8.bin"\ndtypes = ["int8", "int4"]'),
    }
    matrix = f"lengths = [512]\nchecks = {[*CHECKS, 'quality']}\n"
    matrix += target("cpp", "chatglm-cpp", ["fp16", "int8", "int4"])
    for name, (source, keys) in models.items():
        matrix += MODEL.format(name=name, folder=source, keys=keys)
    return run_matrix(folder, matrix)


@pytest.mark.parametrize(
    ("model", "dtype"),
    [("healthy", "fp16"), ("healthy", "int8"), ("healthy", "int4"), ("exported", "int8")],
)
def test_a_healthy_cell_passes_on_tokens(converted, model, dtype):
    for check in CHECKS:
        assert converted.not_passed(model=model, dtype=dtype, check=check) == []
    assert converted.case(model=model, dtype=dtype, check="decode")["evidence"] == "tokens"


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_quality_has_the_top_tokens_and_no_kl(converted, dtype):
    case = converted.case(model="healthy", dtype=dtype, check="quality")
    assert (case["verdict"], case["kl"], case["top1_agreement"] > 0) == ("pass", None, True), case


def test_an_artifact_of_another_type_is_a_fallback(converted):
    case = converted.case(model="exported", dtype="int4", check="placement")
    assert case["message"] == "The weights are Q8_0, not Q4_0."


def test_a_wrong_constant_is_red_and_has_a_script(converted):
    assert converted.case(model="other-rope", check="decode")["cause"] == "mismatch"
    command = [*COMMAND, "explain", converted.folder, "other-rope", "cpp", "fp16"]
    assert "It shows the fault" in execute(command, converted.folder).stdout


def test_free_replies_are_right(run, tmp_path):
    matrix = 'checks = ["rollout", "sample"]\n' + target("cpp", "chatglm-cpp", ["int8"])
    matrix += MODEL.format(name="healthy", folder=write_model(tmp_path / "healthy"), keys="")
    assert run(matrix).not_passed() == []
