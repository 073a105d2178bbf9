"""`stops`, `stream` and `schema` on a real llama-server, healthy and with planted breaches.

The checks run in this process, since a worker for each breach would take seconds to start.
"""

import contextlib
import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.servers.mended import ListsABareStop, ReleasesHeldText, mended
from benchmarks.servers.proxy import Fault, proxy
from conformance.catalogue import CHECKS
from conformance.execution.attempts import outcome_of
from conformance.execution.cell.cell import Cell, CheckState
from conformance.execution.cell.contract.asking import reference_request
from conformance.matrix.stacks import STACKS
from conformance.oracle.contract.exchanges import unsupported_in
from conformance.oracle.tolerance import expected_from
from conformance.references.service import Reference
from conformance.worker.checks.plain_replies import true_plain_replies
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.exchanges import CHAT
from conformance.worker.reference.truth import control
from conformance.worker.serving.loading import load_for_reference
from conformance.worker.vendors.engines.http import Client
from conformance.worker.vendors.openai.exchanges import send
from tests.support import breaches
from tests.support.breaches import (
    BREACHES,
    answering,
    changing,
    choice_of,
    refusing,
    text_of,
    with_text,
)
from tests.support.llama import llama_server, needs_llama_server, tiny_checkpoint, tiny_gguf
from tests.support.reciting import reciter_checkpoint, reciter_gguf

pytestmark = needs_llama_server
CAUSES = {"stops": "stop-ignored", "stream": "stream-differs", "schema": "schema-violated"}
MODELS = {
    "tiny": (tiny_checkpoint, tiny_gguf),
    "invalid-text": (lambda: tiny_checkpoint(True), lambda: tiny_gguf("F16", True)),
    "reciter": (reciter_checkpoint, reciter_gguf),
}
BARE_STOP = "sent to /completions with a `stop` that is no list, the reply holds a stop string."
SCHEMA_KEYS = ("response_format", "json_schema")
HELD_TEXT = "when the budget ends, the stream loses the text that it held back"


def reference_of(folder):
    files = ModelFiles(str(folder), str(folder))
    truth = true_plain_replies(
        load_for_reference(files, "fp32", None), **vars(reference_request([]))
    )
    controls = control(load_for_reference(files, "fp16", None), truth.paths)
    paths = [expected_from(p, "fp16", c) for p, c in zip(truth.paths, controls, strict=True)]
    return Reference("", paths, truth)


def without_chats(reference):
    pairs = zip(reference.paths, reference.reply.replies, strict=True)
    paths, replies = zip(*(pair for pair in pairs if pair[1].request.route != CHAT), strict=True)
    return Reference("", list(paths), replace(reference.reply, replies=list(replies)))


class ServedCell(Cell):
    def __init__(self, url, reference):
        self.state, self._client, self._reference = CheckState(), Client(url, None), reference
        self.plan = SimpleNamespace(
            target=SimpleNamespace(declaration=STACKS["openai"]),
            prompts=[],
            has_private_prompts=False,
        )
        self.loaded = SimpleNamespace(log=str)

    def reference(self, kind):
        return self._reference

    def ask(self, request, private=False):
        return send(self._client, "m", {"temperature": 0}, request.requests, request.together)


@pytest.fixture(scope="module")
def checked():
    with contextlib.ExitStack() as servers:

        @functools.cache
        def served(model):
            folder, file = (make() for make in MODELS[model])
            bare = servers.enter_context(llama_server(file))
            return bare, servers.enter_context(mended(bare)), reference_of(folder)

        def run(check, fault=None, model="tiny", is_certain=True, is_mended=True, has_chats=True):
            bare, url, reference = served(model)
            if not has_chats:
                reference = without_chats(reference)
            if not is_certain:  # as in a coarse cell, where any step may be a near-tie
                flat = [
                    replace(p, trace=replace(p.trace, logits=p.trace.logits * 1e-9))
                    for p in reference.paths
                ]
                reference = replace(reference, paths=flat)
            with proxy(url if is_mended else bare, fault) as between:
                cell = ServedCell(between.url, reference)
                outcome = outcome_of(cell, lambda: CHECKS[check].test(cell))
            return SimpleNamespace(
                **vars(outcome),
                gaps=cell.state.gaps,
                unsupported=[each.what for each in unsupported_in(cell.state.findings)],
                requests=len(between.calls),
            )

        yield run


@pytest.mark.parametrize("model", MODELS)
def test_a_healthy_server_is_green_within_the_budget_of_requests(checked, model):
    cases = [checked(check, model=model) for check in CAUSES]
    assert [case.message for case in cases if case.verdict != "pass"] == []
    assert sum(case.requests for case in cases) <= 140
    assert all(f"({case.requests} requests)" in case.message for case in cases)
    assert "also where a character spans tokens" in cases[1].message
    if model == "tiny":
        assert [gap for case in cases for gap in case.gaps] == []


@pytest.mark.parametrize(
    ("mend", "faults"),
    [
        (None, [HELD_TEXT, BARE_STOP]),
        (ListsABareStop(), [HELD_TEXT]),
        (ReleasesHeldText(), [BARE_STOP]),
    ],
)
def test_the_bare_llama_server_has_exactly_two_breaches(checked, mend, faults):
    case = checked("stops", mend, is_mended=False)
    assert (case.verdict, case.cause, case.blame) == ("fail", "stop-ignored", "stack")
    assert [each for each in (HELD_TEXT, BARE_STOP) if each in case.message] == faults
    assert case.message.count("On ") == len(faults)


@pytest.mark.parametrize("name", ["only-ascii-stops", "ignores-the-newer-budget"])
def test_those_two_hide_no_other_breach(checked, name):
    fault, words = BREACHES["stops"][name]
    assert words in checked("stops", fault, is_mended=False).message


@pytest.mark.parametrize(("check", "name"), [(c, name) for c in BREACHES for name in BREACHES[c]])
def test_a_breach_is_red(checked, check, name):
    fault, words = BREACHES[check][name]
    case = checked(check, fault)
    assert (case.verdict, case.cause, case.blame) == ("fail", CAUSES[check], "stack"), case.message
    assert words in case.message


@pytest.mark.parametrize(
    ("check", "name"),
    [("stops", "cuts-one-early"), ("stream", "drops-the-last-text"), ("stream", "garbles")],
)
def test_a_breach_is_red_where_every_step_may_be_a_near_tie(checked, check, name):
    assert checked(check, BREACHES[check][name][0], is_certain=False).cause == CAUSES[check]


@pytest.mark.parametrize(
    ("fault", "other_check"),
    [
        (BREACHES["stream"]["drops-the-last-text"][0], "stops"),
        (BREACHES["stream"]["never-finishes"][0], "stops"),
        (BREACHES["stops"]["one-token-more"][0], "stream"),
        (changing(lambda body: body.update(repeat_penalty=3.0)), "stream"),
    ],
)
def test_a_breach_is_not_laid_on_another_check(checked, fault, other_check):
    assert checked(other_check, fault).verdict == "pass"


def test_each_end_token_must_be_honoured(checked):
    second = 0  # <|endoftext|>, which the file does not name as its end token
    assert "2 end tokens" in checked("stops", model="reciter").message
    unknown = changing(lambda body: body.setdefault("logit_bias", {}).update({second: -100}))
    case = checked("stops", unknown, "reciter")
    assert (case.cause, "the end of the turn" in case.message) == ("stop-ignored", True)


def test_text_that_is_held_back_must_come_at_the_end_of_the_turn(checked):
    case = checked("stops", breaches.LosesHeldTextAtTheEnd(), "reciter")
    assert case.cause == "stop-ignored"
    assert "unfinished when the turn ends" in case.message


def test_an_end_token_that_nothing_reaches_is_a_gap(checked):
    case = checked("stops", changing(lambda body: body.pop("logit_bias", None)))
    assert case.verdict == "pass"
    assert any("No reply reached the end token 2 (<eos>)" in gap for gap in case.gaps)


def test_replies_that_part_by_chance_are_no_breach(checked):
    count = itertools.count()

    def wavers(asked, reply):
        if not asked.get("stream") and "response_format" not in asked:
            with_text(reply, f"{text_of(reply)[:-2]} {next(count)}")

    case = checked("stream", answering(wavers), is_certain=False)
    assert case.verdict == "pass"
    assert any("changed when asked again" in gap for gap in case.gaps)


@pytest.mark.parametrize(
    ("check", "field", "status", "verdict", "unsupported"),
    [
        ("schema", "response_format", 400, "skip", ["schemas"]),
        (
            "stream",
            "stream",
            501,
            "skip",
            ["streams on /chat/completions", "streams on /completions"],
        ),
        ("stream", "stream_options", 422, "pass", ["usage in streams"]),
        ("stops", "stop", 400, "pass", ["stop strings"]),
    ],
)
def test_a_clean_refusal_is_not_supported(checked, check, field, status, verdict, unsupported):
    case = checked(check, refusing(status, field))
    assert (case.verdict, case.unsupported) == (verdict, unsupported)
    assert f"Not supported: {', '.join(unsupported)}." in " ".join([case.message, *case.gaps])
    assert case.cause == ("not-supported" if verdict == "skip" else None)


@pytest.mark.parametrize("model", ["tiny", "invalid-text"])
def test_a_servers_error_is_no_refusal(checked, model):
    case = checked("stops", refusing(500, "stop"), model)
    assert (case.verdict, case.cause) == ("fail", "server-error")


@pytest.mark.parametrize("check", ["stops", "stream"])
def test_replies_that_are_all_empty_are_no_evidence(checked, check):
    case = checked(check, answering(lambda asked, reply: with_text(reply, "")))
    assert (case.verdict, case.cause) == ("error", "no-evidence"), case.message


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (None, "pass"),
        (BREACHES["schema"]["in-a-fence"][0], "fail"),
        (changing(lambda body: [body.pop(key, 0) for key in SCHEMA_KEYS]), "skip"),
    ],
)
def test_without_a_chat_template_only_an_ignored_schema_is_a_skip(checked, fault, verdict):
    assert checked("schema", fault, has_chats=False).verdict == verdict


def test_a_long_reply_that_ignores_its_schema_is_not_taken_for_a_thought(checked):
    def rambles(asked, reply):
        if "response_format" in asked:
            choice_of(with_text(reply, "Sure, here is"))["finish_reason"] = "length"

    assert checked("schema", answering(rambles), "reciter").cause == "schema-violated"


def test_replies_that_are_all_cut_are_no_evidence(checked):
    class Cuts(Fault):
        def request(self, call):
            if "response_format" in call.body:
                call.body["max_tokens"] = 1

    case = checked("schema", Cuts())
    assert (case.verdict, case.cause) == ("error", "no-evidence")
