"""The rules for a server's prompts and its tokenizer."""

from dataclasses import replace

import pytest

from conformance import shipped
from conformance.oracle.contract.rendering import is_exact, judge_served_prompt
from conformance.oracle.tokenizer import judge_spelling
from conformance.worker.protocol.exchanges import CHAT, ApiRequest, Exchange, Usage
from conformance.worker.protocol.templates import ChatPrompt, Rendered, ShownPrompt
from conformance.worker.protocol.tokenizer import Spelling

REQUEST = ApiRequest("the request", CHAT, {})
TRUE = 'user: {"a": "é b", "c": [1, 2]}'


def prompt(text):
    return ChatPrompt(list(text.encode()), text)


def shown(text=None, count=None, request=REQUEST):
    answer = Exchange(request, usage=Usage(count))
    return ShownPrompt(answer) if text is None else ShownPrompt(answer, prompt(text), request)


def judged(found, *right):
    return judge_served_prompt(Rendered([prompt(each) for each in right or [TRUE]]), found)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('user: {"a":"é b","c":[1,2]}', "spacing"),
        ('user: {\n "a": "é b",\n "c": [1, 2]\n}', "spacing"),
        ('user: {"c": [1, 2], "a": "\\u00e9 b"}', "order of keys or escapes"),
        ('user: {"a": "éb", "c": [1, 2]}', None),
        ('user:{"a": "é b", "c": [1, 2]}', None),
    ],
)
def test_a_difference_in_json_alone_is_named(text, named):
    finding = judged(shown(text))
    assert finding.cause == "chat-template"
    assert f"JSON's {named}" in finding.problem if named else "JSON" not in finding.problem


def test_any_of_the_right_prompts_passes():
    finding = judged(shown("b", 1), "a", "b")
    assert finding.judged and not finding.problem


def test_the_same_text_in_other_tokens_is_red():
    found = replace(shown(TRUE), prompt=ChatPrompt([1], TRUE))
    assert "cut into other tokens" in judged(found).problem


def test_a_route_that_the_chat_route_contradicts_is_not_believed():
    found = shown("other", len(TRUE.encode()))
    assert not is_exact(found) and not judged(found).problem
    assert "has 5 tokens" in judged(shown(TRUE, 5)).problem


def test_with_no_ids_and_no_count_nothing_is_judged():
    assert judged(shown()).judged is None


def test_a_private_prompt_is_not_quoted():
    finding = judged(shown("user: zebulon", request=replace(REQUEST, private=True)))
    assert finding.breach is None
    assert "zebulon" not in finding.problem and "é" not in finding.problem


@pytest.mark.parametrize(
    ("seen", "words"),
    [
        ({"ids": [1, 5, 6], "count": 3, "decoded": " hi"}, None),
        ({"ids": [1, 9], "count": 2}, None),
        ({"ids": [1, 1, 5, 6]}, "adds a BOS"),
        ({"ids": [5, 6]}, "adds no BOS"),
        ({"ids": [1, 5, 7]}, "other ids from position 3"),
        ({"ids": [1, 5, 6], "count": 4}, "an added or a missing BOS"),
        ({"count": 7}, "7 tokens"),
        ({"decoded": ""}, "decodes the ids of 'hi' wrongly"),
    ],
)
def test_an_engines_tokenizer(seen, words):
    problem = judge_spelling(Spelling("hi", [[1, 5, 6], [1, 9]], ["hi", " hi"], 1, **seen)).problem
    assert words in problem if words else problem is None


def test_a_run_of_spaces_survives_in_a_message():
    assert r"'a \x20b'" in judged(shown("a  b"), "a b").problem
    assert r"' \x2042'" in judge_spelling(Spelling("  42", [[1]], [], None, [2])).problem


def test_the_hard_strings_are_many_and_differ():
    strings = [
        each for group in shipped.fixture("hard_strings")["groups"].values() for each in group
    ]
    assert len(set(strings)) == len(strings) >= 200
