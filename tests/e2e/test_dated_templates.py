"""Chat templates that write today's date into the prompt."""

import json
from datetime import datetime
from pathlib import Path
from types import MethodType, SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from conformance import shipped
from conformance.catalogue import CHECKS
from conformance.oracle.tolerance import expected_from
from conformance.references.service import Reference
from conformance.worker.checks import chat
from conformance.worker.checks.round_trips import use_tokenizer
from conformance.worker.model import tokenizing
from conformance.worker.protocol.tokenizer import TokenizerReport
from conformance.worker.serving import loading
from tests.support.checkpoints import small_checkpoint

INPUTS = shipped.fixture("prompts")["tokenizer"]
SAID = {"earlier": [], "queries": ["Name a river.", "And another?"], "steps": 4}
STORED_ON = [datetime(2026, 12, 1), datetime(2027, 2, 28)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files = small_checkpoint(tmp_path_factory.mktemp("dated") / "mini")
    config = Path(files.tokenizer, "tokenizer_config.json")
    settings = json.loads(config.read_text())
    settings["chat_template"] = "It is {{ strftime_now('%d %b %Y') }}." + settings["chat_template"]
    config.write_text(json.dumps(settings))
    return files


@pytest.fixture
def set_clock(monkeypatch):
    return lambda day: monkeypatch.setattr(
        chat_template_utils, "datetime", SimpleNamespace(now=lambda: day)
    )


@pytest.fixture
def as_stored(monkeypatch, set_clock):
    """Computes as release 0.1.0 did: by the clock. Afterwards it is another day."""

    def compute(day, operation, *args, **kwargs):
        set_clock(day)
        with monkeypatch.context() as patch:
            patch.setattr(tokenizing, "reads_the_clock", lambda _: False, raising=False)
            answer = operation(*args, **kwargs)
        set_clock(datetime(2027, 3, 15))
        return answer

    return compute


def own_chat(model, tokenizer, query, history):
    history = [*history, {"role": "user", "content": query}]
    text = tokenizer.apply_chat_template(history, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    reply = tokenizer.decode(model.generate(ids)[0, ids.shape[1] :])
    return reply, [*history, {"role": "assistant", "content": reply}]


@pytest.fixture(params=["template", "own chat"])
def loaded(request, files):
    loaded = loading.load_for_reference(files, "fp32")
    if request.param == "own chat":
        loaded.model.chat = MethodType(own_chat, loaded.model)
    return loaded


def prompts(turns):
    return [turn.prompt for turn in turns]


def tokenizer_problems(files, true_ids):
    findings = []
    cell = SimpleNamespace(
        is_engine=False,
        tokenize=lambda **inputs: tokenizing.tokenize(files, **inputs),
        reference=lambda kind: Reference("", [], TokenizerReport(true_ids, None, None)),
        judge=lambda finding, **_: findings.append(finding),
        passed=lambda summary: None,
        checkpoint=lambda: SimpleNamespace(files=files),
        loaded=SimpleNamespace(ask=lambda use, stage: use_tokenizer(use.files, use.texts)),
    )
    CHECKS["tokenizer"].test(cell)
    return [finding.problem for finding in findings if finding.problem]


def test_a_reference_is_the_same_on_every_day(files, loaded, set_clock):
    answers = []
    for day in STORED_ON:
        set_clock(day)
        turns = chat.true_chat(loaded, **SAID).paths
        answers.append((tokenizing.tokenize(files, **INPUTS), prompts(turns)))
    assert answers[0] == answers[1]
    assert "It is 26 Jul 2024." in answers[0][0].rendered_chat


@pytest.mark.parametrize("day", STORED_ON)
def test_a_stored_chat_is_held_on_its_own_day(loaded, as_stored, day):
    paths = as_stored(day, chat.true_chat, loaded, **SAID).paths
    assert f"{day:%d %b %Y}" in loaded.tokenizer.decode(paths[0].prompt)
    assert prompts(
        chat.force_chat(
            loaded, [expected_from(p).request() for p in paths], replies=[], **SAID
        ).turns
    ) == prompts(paths)


@pytest.mark.parametrize("day", STORED_ON)
def test_stored_ids_are_matched_on_their_own_day(files, as_stored, day):
    true_ids = as_stored(day, tokenizing.tokenize, files, **INPUTS).ids
    assert tokenizer_problems(files, true_ids) == []


def test_no_day_excuses_another_difference(files, as_stored):
    true_ids = as_stored(STORED_ON[1], tokenizing.tokenize, files, **INPUTS).ids
    rendered = true_ids["the chat template"]
    rendered[-2] += 1
    (problem,) = tokenizer_problems(files, true_ids)
    assert f"from position {len(rendered) - 1}:" in problem
