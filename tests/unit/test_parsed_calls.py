"""The rules for what a server's parsers make of a reply."""

from dataclasses import replace

import numpy as np
import pytest

from conformance.oracle.contract.calls import fits_schemas, has_near_tie, judge_parsed
from conformance.oracle.trace import Expected
from conformance.worker.protocol.decoding import Trace
from conformance.worker.protocol.exchanges import CHAT, ApiRequest, Exchange, ToolCall
from conformance.worker.protocol.templates import WrittenCall, WrittenReply

CALLS = [WrittenCall("f", {"a": True, "b": "zebulon"}), WrittenCall("g", {})]
WRITTEN = WrittenReply("Hm.", "Wait.", CALLS, ["<think>", "</think>"])
F, G = ToolCall(0, "1", "f", '{"b":"zebulon","a":true}'), ToolCall(1, "2", "g", "{}")
RIGHT = Exchange(
    ApiRequest("the request", CHAT, {}),
    content="\n\nWait.\n",
    thoughts="Hm.\n",
    tool_calls=[F, G],
    finish_reasons=["tool_calls"],
)
UNPARSED = replace(RIGHT, thoughts="", content="<think>\nHm.\n</think>\nWait.")
FAULTS = [
    ({"tool_calls": [F]}, "lacks the calls"),
    ({"tool_calls": [G, F]}, "lacks the calls"),
    ({"tool_calls": [replace(F, name="ff"), G]}, "lacks the calls"),
    ({"tool_calls": [F, replace(G, arguments="")]}, "not JSON"),
    ({"tool_calls": [replace(F, arguments='{"a": 1, "b": "zebulon"}'), G]}, "other arguments"),
    ({"tool_calls": [F, replace(G, arguments='"{}"')]}, "other arguments"),
    ({"tool_calls": [F, replace(G, id="1")]}, "an id of its own"),
    ({"tool_calls": [F, replace(G, id="")]}, "an id of its own"),
    ({"deltas": [F, F, G]}, "an id of its own"),
    ({"thoughts": ""}, "other thoughts"),
    ({"content": "Wait.</tool_call>"}, "other content"),
    ({"finish_reasons": ["stop"]}, "finish_reason"),
    ({"finish_reasons": ["tool_calls", "tool_calls"]}, "finish_reason"),
]


def test_spacing_and_the_order_of_keys_are_free():
    finding = judge_parsed(RIGHT, WRITTEN)
    assert finding.judged and not finding.problem


@pytest.mark.parametrize(("changes", "words"), FAULTS)
def test_a_fault_is_red_and_quotes_nothing_private(changes, words):
    answer = replace(RIGHT, **changes)
    finding = judge_parsed(answer, WRITTEN)
    assert words in finding.problem and finding.cause == "tool-call" and finding.breach
    private = judge_parsed(replace(answer, request=replace(RIGHT.request, private=True)), WRITTEN)
    assert private.breach is None and '"' not in private.problem


def test_thoughts_may_stay_in_the_content_only_if_the_server_never_parses_them():
    assert judge_parsed(UNPARSED, WRITTEN, parses_thoughts=False).problem is None
    assert "other thoughts" in judge_parsed(UNPARSED, WRITTEN).problem
    cut = replace(UNPARSED, content="<think>\nHm.\n</think>")
    assert judge_parsed(cut, WRITTEN, parses_thoughts=False).problem


@pytest.mark.parametrize(
    ("arguments", "fits"),
    [({"a": 1, "b": 2}, True), ({"b": 2, "a": 1}, False), ({"a": "1"}, False), ({"c": 1}, False)],
)
def test_a_call_that_a_grammar_would_change_is_not_certain(arguments, fits):
    schema = {"properties": {"a": {"type": "integer"}, "b": {}}}
    tools = [{"function": {"name": "f", "parameters": schema}}]
    assert fits_schemas([WrittenCall("f", arguments)], tools) == fits


@pytest.mark.parametrize(("lead", "is_near"), [(3.0, False), (1e-6, True)])
def test_one_near_tie_makes_a_reply_uncertain(lead, is_near):
    logits = np.array([[9.0, 4, 2, 1], [9, 9 - lead, 2, 1]])
    zeros = np.zeros(2, int)
    trace = Trace(logits, np.zeros(2), zeros, zeros, zeros)
    path = Expected("a reply", [1], [0, 0], np.tile(np.arange(4), (2, 1)), trace)
    assert has_near_tie(path) == is_near
