"""Requests are rendered, and replies are read, by what any chat template shows of itself."""

from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.servers import reciter
from conformance.references.chat_requests import shipped_requests
from conformance.worker.checks.spelling import true_spelling
from conformance.worker.checks.templates import render, template_variables
from conformance.worker.checks.written_replies import read_reply

TURNS = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:\nBODY<|im_end|>\n{% endfor %}"
CALLS = "{{ m.content or '' }}{% for c in m.tool_calls or [] %}CALL{% endfor %}"
ARGUMENTS = "{% for k, v in c.function.arguments.items() %}ARGUMENT{% endfor %}"
VALUE = "{{ v if v is string else v | tojson }}"
BOOKED = {"name": 'Ada "A" {guests}', "guests": 4, "outdoors": True}
# For each way of writing a call: the template's part for one, and what a model writes.
FORMATS = {
    "bare JSON": (
        '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}',
        '{"name":"book_table","parameters":'
        '{"name":"Ada \\"A\\" {guests}","guests":4,"outdoors":true}}',
    ),
    "JSON as a string": (
        "[CALL]{{ c.function.name }}[ARGS]{{ '' + c.function.arguments }}",
        '[CALL]book_table[ARGS]{"name": "Ada \\"A\\" {guests}", "guests": 4, "outdoors": true}',
    ),
    "tags": (
        "<function={{ c.function.name }}>\n"
        + ARGUMENTS.replace("ARGUMENT", f"<parameter={{{{ k }}}}>\n{VALUE}\n</parameter>\n")
        + "</function>",
        '<function=book_table>\n<parameter=name>\nAda "A" {guests}\n</parameter>\n'
        "<parameter=guests>\n4\n</parameter>\n<parameter=outdoors>\ntrue\n</parameter>\n</function>",
    ),
    "Python": (
        "[{{ c.function.name }}("
        + ARGUMENTS.replace(
            "ARGUMENT",
            "{{ k }}={{ \"'\" + v + \"'\" if v is string else v }}{{ '' if loop.last else ', ' }}",
        )
        + ")]",
        "[book_table(name='Ada \"A\" {guests}', guests=4, outdoors=True)]",
    ),
}
QUESTIONS = {each.name: each.body for each in shipped_requests("questions", ["enable_thinking"])}
BOOKING = QUESTIONS["the request for a call with a number"]


@pytest.fixture(scope="module")
def holding():
    tokenizer = reciter.new_tokenizer([])

    def model(template):
        tokenizer.chat_template = template
        return SimpleNamespace(tokenizer=tokenizer)

    return model


def read(model, body, text):
    return read_reply(model, body, model.tokenizer.encode(text + reciter.END_OF_TURN))


def prompts(model, body, **more):
    return [each.text for each in render(model, body, **more).prompts]


@pytest.mark.parametrize("name", FORMATS)
def test_calls_are_read_in_the_templates_own_format(holding, name):
    call, text = FORMATS[name]
    model = holding(TURNS.replace("BODY", CALLS.replace("CALL", call)))
    written = read(model, BOOKING, f"One moment. {text}{text}")
    assert written.content == "One moment."
    assert [(each.name, each.arguments) for each in written.calls] == [("book_table", BOOKED)] * 2
    assert read(model, BOOKING, text[:-1]) is None
    assert read(model, BOOKING, "No.").calls == []


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"arguments": {}, "name": "book_table"}\n</tool_call>',
        '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>',
        '<tool_call>\n{"name": "book_table", "arguments": {}}\n</tool_call> Done.',
        '{"name": "book_table", "arguments": {}}',
        "<think>Never closed",
    ],
)
def test_a_reply_in_another_form_is_not_read(holding, text):
    assert read(holding(reciter.TEMPLATE), BOOKING, text) is None


@pytest.mark.parametrize("opener", ["<think>\n", ""])
@pytest.mark.parametrize("cuts", [False, True])
def test_a_thought_is_read_wherever_it_was_opened(holding, opener, cuts):
    cutting = TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}")
    written = read(holding(cutting if cuts else reciter.TEMPLATE), {}, f"{opener}Hm.\n</think>\n5")
    assert (written.thoughts, written.content) == ("Hm.", "5")


@pytest.mark.parametrize(
    ("template", "has_tools"),
    [
        (reciter.TEMPLATE, True),
        ({"default": "", "tool_use": "{{ tools }}"}, True),
        ("You have no tools. {{ 'tools' }}{{ messages[0].tools }}", False),
    ],
)
def test_only_a_variable_shows_that_a_template_has_tools(holding, template, has_tools):
    assert ("tools" in template_variables(holding(template))) == has_tools


PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
LOOP = "{% for part in messages[0].content %}({{ part.text }}){% endfor %}"


@pytest.mark.parametrize(
    ("template", "content", "right"),
    [
        ("{{ messages[0].content }}", PARTS, ["a\nb", "ab", "a b"]),
        ("{{ '' + messages[0].content }}", PARTS, ["a\nb", "ab", "a b"]),
        (
            "{{ messages[0].content if messages[0].content is string }}.",
            PARTS,
            ["a\nb.", "ab.", "a b."],
        ),
        (LOOP, PARTS, ["(a)(b)"]),
        (LOOP, "zebulon", ["(zebulon)"]),
        ("({{ messages[0].content }})", None, ["()"]),
        ("{{ raise_exception('No') }}", "a", []),
    ],
)
def test_content_takes_the_forms_that_the_template_shows_whole(holding, template, content, right):
    assert prompts(holding(template), {"messages": [{"role": "user", "content": content}]}) == right


@pytest.mark.parametrize(
    ("expression", "right"),
    [
        ("given | tojson", ['{"a": 1}']),
        ("given", ['{"a":1}']),
        ("given if given is string else given | tojson", ['{"a": 1}', '{"a":1}']),
    ],
)
def test_arguments_are_never_encoded_twice(holding, expression, right):
    call = {"function": {"name": "f", "arguments": '{"a":1}'}}
    body = {"messages": [{"role": "assistant", "content": "", "tool_calls": [call]}]}
    given = "{% set given = messages[0].tool_calls[0].function.arguments %}"
    assert prompts(holding(f"{given}{{{{ {expression} }}}}"), body) == right


def test_null_content_is_not_made_empty_where_that_loses_a_call(holding):
    call = {"function": {"name": "zebulon", "arguments": "{}"}}
    body = {"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]}
    template = "{% set m = messages[0] %}{{ m.tool_calls[0].function.name if m.content != '' }}."
    assert prompts(holding(template), body) == ["zebulon."]


def test_a_server_may_follow_tokenizer_json_where_transformers_does_not(tmp_path):
    reciter.new_tokenizer(["a  "]).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    in_file = tokenizer.encode("  42")
    tokenizer.backend_tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    spelling, rebuilt = true_spelling(tokenizer, "  42")
    assert spelling.true_ids == [rebuilt, in_file] and rebuilt != in_file
    tokenizer.chat_template = "{{ messages[0].content }}"
    rendered = render(SimpleNamespace(tokenizer=tokenizer), reciter.asking("  42"))
    assert [each.ids for each in rendered.by_jinja] == [rebuilt, in_file]


def test_a_servers_date_may_be_a_day_off_and_its_time_is_not_compared(holding):
    body = reciter.asking("")
    days = prompts(holding("{{ strftime_now('%F') }}"), body, is_today=True)
    today = datetime.fromisoformat(days[0])
    assert abs(today - datetime.now()) < timedelta(1.1)
    assert days[1:] == [f"{today + timedelta(n):%F}" for n in (-1, 1)]
    told = prompts(holding("{{ date_string or 'long ago' }}"), body, is_today=True)
    assert told[:2] == ["long ago", f"{today:%d %b %Y}"]
    assert prompts(holding("{{ strftime_now('%H:%M') }}"), body, is_today=True) == []
