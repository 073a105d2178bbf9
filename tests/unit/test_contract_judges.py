"""The judges of the chat contract, on answers that no planted fault gives."""

import json
from dataclasses import replace

import pytest
from jsonschema import Draft202012Validator

from conformance import shipped
from conformance.checks.test_schema import BATCHES
from conformance.checks.test_stops import stop_strings_in
from conformance.oracle.contract.foresight import Doubt, Foreseen, foreseen_from
from conformance.oracle.contract.schemas import bound_to, judge_beside, judge_schema
from conformance.oracle.contract.stops import judge_budget, judge_ending, judge_stop_strings
from conformance.oracle.contract.streams import judge_stream
from conformance.worker.protocol.exchanges import CHAT, COMPLETIONS, ApiRequest, Exchange, Usage
from conformance.worker.protocol.plain_replies import PlainReply
from conformance.worker.vendors.openai.exchanges import joined
from tests.support.traces import BF16, TRUTH

PLAIN, ASKED = ApiRequest("p", COMPLETIONS, {"max_tokens": 8}), ApiRequest("c", CHAT, {})
PIECES = ("One", " two", "", "鹦", "鹉", " three")
KNOWN = Foreseen(PIECES, ends=True, certain=7, prompt_tokens=3)


def reply(text, reason="stop", count=7, request=PLAIN, **fields):
    usage = Usage(3, count, 3 + count)
    return Exchange(request.having(**fields), content=text, finish_reasons=[reason], usage=usage)


WHOLE = reply(KNOWN.text())


def verdict(finding):
    if finding.problem:
        return "doubt" if isinstance(finding, Doubt) else "red"
    return "green" if finding.judged else "no evidence"


def test_what_is_certain_ends_at_the_first_near_tie():
    logits = TRUTH.logits * 10
    logits[4, 1] = logits[4, 0] - 0.001
    noise = BF16.control.logits - TRUTH.logits
    truth, control = (replace(TRUTH, logits=each) for each in (logits, logits + noise))
    path = replace(BF16, trace=truth, control=control)
    assert foreseen_from(path, PlainReply(PLAIN, list(PIECES), True)).certain == 4


@pytest.mark.parametrize(
    ("answer", "known", "due"),
    [
        (reply(KNOWN.text(), count=6), KNOWN, "green"),  # the end token need not be counted
        (reply(KNOWN.text() + " four", "length", 8), KNOWN, "red"),
        (reply(KNOWN.text() + " four", "length", 8), replace(KNOWN, certain=6), "green"),
        (reply(KNOWN.text() + " four", "length", 8), replace(KNOWN, prompt_tokens=4), "green"),
        (reply("Wrong numbers", "length", 8), KNOWN, "green"),  # `decode` says so
        (reply(KNOWN.text(), "eos_token"), Foreseen(), "red"),
    ],
)
def test_the_end_of_a_turn(answer, known, due):
    assert verdict(judge_ending(answer, known)) == due


@pytest.mark.parametrize(
    ("text", "count", "due"),
    [
        ("One two", 3, "green"),
        ("One two\ufffd", 3, "green"),
        ("One", 3, "red"),
        ("One two", 2, "red"),
    ],
)
def test_a_budget_may_cut_a_character(text, count, due):
    assert verdict(judge_budget(WHOLE, reply(text, "length", count, max_tokens=3), KNOWN)) == due


@pytest.mark.parametrize(
    ("stop", "text", "count", "certain", "due"),
    [
        (["鹦鹉"], "One two", 5, 7, "green"),
        (["鹦鹉"], "One two", 4, 7, "red"),  # the stop string takes five tokens
        (["鹦鹉"], "One two鹦", 5, 7, "red"),
        (["鹦鹉"], "One too", 5, 1, "doubt"),
        (["three", "two"], "One two鹦鹉 ", 6, 0, "red"),
        (["w", " two"], "One t", 2, 7, "green"),
        (["w", " two"], "One", 2, 7, "green"),
        ("four", KNOWN.text(), 7, 7, "green"),
    ],
)
def test_stop_strings(stop, text, count, certain, due):
    stopped = reply(text, count=count, stop=stop)
    assert verdict(judge_stop_strings(WHOLE, stopped, replace(KNOWN, certain=certain))) == due


@pytest.mark.parametrize("reason", ["length", "stop"])
@pytest.mark.parametrize(("stop", "words"), [("ee!", "it held back"), ("four", "text is wrong")])
def test_a_stream_may_not_lose_a_held_token(stop, words, reason):
    whole = reply(KNOWN.text(), reason)
    lacking = reply("One two鹦鹉", reason, stop=[stop], stream=True)
    assert words in judge_stop_strings(whole, lacking).problem
    assert "text differs" in judge_stream(whole, lacking).problem


def test_stop_strings_lie_where_their_names_say():
    found = {kind: stops[-1] for kind, stops in stop_strings_in(KNOWN).items()}
    assert list(found.values()) == ["thre", "鹦鹉", "鹦鹉"]
    assert stop_strings_in(Foreseen(("abc",) * 3))["a stop string across two tokens"][-1] == "cab"


@pytest.mark.parametrize(
    ("whole", "streamed", "certain", "due"),
    [
        ("One two", "One too", 7, "red"),
        ("One two", "One too", 1, "doubt"),
        ("One two\ufffd", "One two", 7, "green"),
        ("a\ufffd\ufffdb", "a\ufffdb", 0, "green"),
        ("One two鹦鹉", "One two\ufffd\ufffd鹉", 7, "red"),
        ("One two鹦", "One two\ufffd", 7, "red"),
    ],
)
def test_streamed_text(whole, streamed, certain, due):
    answers = reply(whole, "length"), reply(streamed, "length", stream=True)
    assert verdict(judge_stream(*answers, replace(KNOWN, certain=certain))) == due


def call(index=0, id=None, name=None, arguments=""):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    ("deltas", "content", "words"),
    [
        ([call(0, "a", "f"), call(arguments='{"x":'), call(arguments="1}")], "\n", None),
        ([call(0, "a", "f"), call(arguments='{"x":')], "", "tool calls differ"),
        ([call(0, "a", "f"), call(0, "b", arguments='{"x":1}')], "", "2 ids and 1 names"),
        ([call(0, "a", "f"), call(name="f", arguments='{"x":1}')], "", "1 ids and 2 names"),
        ([call(0, None, "f", '{"x":1}')], "", "0 ids"),
        ([call(0, "a", "f", '{"x":1}'), call(1, "a", "f", "{}")], "", "share an id"),
        ([call(0, "a", "f", '{"x":1}')], "</tool_call>", "text differs"),
    ],
)
def test_streamed_calls(deltas, content, words):
    message = {"content": None, "tool_calls": [call(0, "z", "f", '{"x": 1}')]}
    whole = joined(ASKED, [{"choices": [{"message": message, "finish_reason": "tool_calls"}]}])
    choices = [{"delta": {"tool_calls": [delta]}} for delta in deltas]
    choices.append({"delta": {"content": content}, "finish_reason": "tool_calls"})
    finding = judge_stream(whole, joined(ASKED.streamed(), [{"choices": [c]} for c in choices]))
    assert words in finding.problem if words else verdict(finding) == "green"


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([], "bad-reply"),
        ([{"choices": [{"delta": {"content": 5}}]}], "bad-reply"),
        ([{"choices": [{"delta": {"tool_calls": [call(arguments={"x": 1})]}}]}], "bad-reply"),
        ([{"choices": []}, {"error": {"code": 500}}], "server-error"),
        ([{"error": "it broke"}], "server-error"),
    ],
)
def test_a_stream_that_is_no_reply(events, cause):
    finding = judge_stream(WHOLE, joined(ASKED.streamed(), events))
    assert (finding.cause, finding.breach.request) == (cause, ASKED.streamed())


SCHEMA = {"type": "object", "properties": {"n": {"maximum": 3}}, "required": ["n"]}


@pytest.mark.parametrize(
    ("text", "reason", "due"),
    [
        (' {"n": 3}\n', "stop", "green"),
        ('{"n": 4}', "stop", "red"),
        ('{"n": NaN}', "stop", "red"),
        ('{"n": 3', "stop", "red"),
        ("", "stop", "red"),
        ("Sure! Here is", "length", "red"),
        ('{"n": 3} and', "length", "red"),
    ],
)
def test_a_constrained_reply(text, reason, due):
    assert verdict(judge_schema(reply(text, reason, request=bound_to(ASKED, SCHEMA)))) == due


def test_no_start_of_any_json_is_evidence():
    text = ' {"a\\"\\\\": [true, false, null, -1.5e+3, "\\u9e66\\ud83e\\udd9c鹉"] ,\n"b": {}}'
    for length in range(len(text) + 1):
        cut = reply(text[:length], "length", request=bound_to(ASKED, SCHEMA))
        assert verdict(judge_schema(cut)) == "no evidence", text[:length]


def test_a_free_reply_may_change_in_a_batch_only_at_a_near_tie():
    changed = reply("One too")
    assert verdict(judge_beside(WHOLE, changed, KNOWN, [ASKED])) == "red"
    assert verdict(judge_beside(WHOLE, changed, replace(KNOWN, certain=1), [ASKED])) == "green"
    assert verdict(judge_beside(WHOLE, changed, Foreseen(), [ASKED])) == "no evidence"


def test_every_shipped_schema_is_valid_and_is_sent():
    schemas = json.loads((shipped.FIXTURES / "schemas.json").read_bytes())
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    assert 1 + sum(constrained for constrained, _ in BATCHES) == len(schemas)
