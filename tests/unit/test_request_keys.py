"""The keys of a whole request in a prompts file."""

import json

import pytest

from conformance.execution.cell.contract import validating
from conformance.matrix.layers import MatrixError
from conformance.references.questions import own_question
from tests.unit.test_prompt_files import ASKED, TOOLS, parts, read

SECRET = "zebulon"
SCHEMA = {"type": "object", "properties": {"Name": {"pattern": r"\p{L}+"}}}
BOUND = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
NAMED = {"type": "function", "function": {"name": "weather"}}


def prompt_with(folder, **keys):
    (prompt,) = read(folder, {"messages": [ASKED], "tools": TOOLS, **keys})
    return prompt


def bound_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("logged", "sent"),
    [
        ({"stop": "{", "stream": True}, {"stop": "{", "stream": True}),
        ({"stop_sequences": ["a", ""], "max_tokens": 64.0}, {"stop": ["a"], "max_tokens": 64}),
        ({"stop": [], "stream": False, "max_tokens": -1, "tool_choice": "auto"}, {}),
        ({"stop": float("nan"), "max_tokens": "8"}, {"max_tokens": 8}),
        ({"response_format": {"type": "text"}, "chat_template_kwargs": {}}, {}),
        ({"body": {"response_format": BOUND}}, {"response_format": BOUND}),
        ({"response_format": json.dumps(BOUND)}, {"response_format": BOUND}),
        (
            {"Response_Format": {"Type": "json_object", "schema": SCHEMA}},
            {"response_format": BOUND},
        ),
        ({"tool_choice": {"type": "tool", "name": "weather"}}, {"tool_choice": NAMED}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"chat_template_kwargs": {"Mood": 1}}, {"chat_template_kwargs": {"Mood": 1}}),
    ],
)
def test_a_request_is_put_in_openais_form(tmp_path, logged, sent):
    prompt = prompt_with(tmp_path, **logged)
    assert prompt.request.body == {"messages": [ASKED], "tools": TOOLS, **sent}
    assert (prompt.request.name, prompt.left_out, prompt.unused_keys) == (
        "request p.jsonl:1",
        (),
        (),
    )
    assert own_question("chat", prompt) == own_question("chat", prompt_with(tmp_path))


def test_parts_and_null_content_are_sent_as_they_were_logged(tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": parts("a", "b")},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "c", "tool_call_id": "c"},
    ]
    prompt = prompt_with(tmp_path, messages=messages)
    assert prompt.request.body["messages"] == messages
    assert [turn["content"] for turn in prompt.messages] == ["a\nb", "", "c"]
    assert set(prompt.messages[0]) == {"role", "content"}


def test_a_text_goes_to_the_chat_route_only_with_a_key_of_chats(tmp_path):
    plain, bound = read(tmp_path, [{"prompt": "a", "stop": "b"}, {"prompt": "a", **bound_to({})}])
    assert (plain.request.route, plain.request.body) == (
        "/completions",
        {"prompt": "a", "stop": "b"},
    )
    assert bound.request.route == "/chat/completions"
    assert own_question("chat", bound) is None  # which a store of an earlier release would lack


@pytest.mark.parametrize(
    "keys",
    [
        {"response_format": {"type": "structural_tag"}},
        {"tool_choice": {"type": "allowed_tools"}},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    ],
)
def test_a_form_that_no_check_knows_is_left_out(tmp_path, keys):
    prompt = prompt_with(tmp_path, **keys)
    assert prompt.left_out == (f"the key `{next(iter(keys))}`",)
    assert set(prompt.request.body) == {"messages", "tools"}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"stop": 5}, "`stop` must be text"),
        ({"stop": [SECRET, None]}, "`stop` must be text"),
        ({"stop": [SECRET] * 65}, "limit of 64"),
        ({"stop": SECRET * 100}, "500 characters"),
        ({"stop": "\ud800"}, "half of a character"),
        ({"stream": SECRET}, "true or false"),
        ({"max_tokens": SECRET}, "whole number"),
        ({"max_tokens": float("inf")}, "whole number"),
        ({"tool_choice": [SECRET]}, "`tool_choice` must be"),
        ({"chat_template_kwargs": SECRET}, "JSON object"),
        ({"response_format": SECRET}, "with a `type`"),
        (bound_to(SECRET), "`json_schema.schema`"),
        (bound_to({"properties": {SECRET: {"type": SECRET}}}), "a `type` in it is not valid"),
        (bound_to({"$schema": [SECRET]}), "`$schema` is not valid"),
        (bound_to({"maximum": float("nan")}), "NaN"),
        (bound_to({"anyOf": [{"$ref": f"http://{SECRET}.invalid/"}]}), "Nothing is fetched"),
        ({"tools": [{"name": "f", "parameters": {"$ref": f"file:///{SECRET}"}}]}, "Nothing is"),
    ],
)
def test_bad_input_is_named_and_not_quoted(tmp_path, keys, said):
    with pytest.raises(MatrixError) as raised:
        prompt_with(tmp_path, **keys)
    assert said in str(raised.value) and "line 1" in str(raised.value)
    assert SECRET not in str(raised.value)


def test_a_validation_that_takes_for_ever_is_stopped(monkeypatch):
    monkeypatch.setattr(validating, "SECONDS", 1)
    assert not validating.can_validate({"pattern": "^(a+)+$"}, "a" * 99 + "!")


@pytest.mark.parametrize(
    ("schema", "is_usable"),
    [
        ({"pattern": "^b"}, True),
        ({"pattern": "("}, False),
        ({"$ref": "#"}, False),
        ({"$ref": "#/$defs/missing"}, False),
    ],
)
def test_a_schema_that_cannot_be_applied_is_found(schema, is_usable):
    assert validating.can_validate(schema, "a") is is_usable
