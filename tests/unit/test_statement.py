"""What a statement claims of a target in each state."""

import pytest

from conformance.dashboard.statement.pages import Statement, statement_page
from conformance.history.archive import read_runs
from conformance.history.targets import fold
from conformance.results.case import Attempt
from conformance.results.invocation import Invocation
from conformance.results.scope import Scope
from conformance.results.visible_faults import FaultKind, VisibleFault
from tests.support.run_folders import HOSTILE, case, write_run


def statement(folder, name="t"):
    return Statement(next(t for t in fold(read_runs([folder])).targets if t.name == name))


def scopes(checks=("decode",), unlisted=(), **models):
    by_dtype = {"bf16": list(checks), "fp16": list(checks)}
    scope = Scope(models=models or {"m": ["bf16"]}, checks=by_dtype, unlisted={"bf16": unlisted})
    return {"t": scope}


@pytest.mark.parametrize(
    ("other", "label", "words"),
    [
        (case(check="long"), "Pass", "passed both cases that were run, with m in bf16."),
        (case("skip", check="long"), "Pass", "passed the 1 case that was run"),
        (case("skip", check="long", excluded=True), "Partial pass", "the 1 case"),
        (case(check="long", gaps=["No."]), "Pass, partly on weak evidence", "both"),
        (
            case(check="long", attempts=[Attempt(verdict="fail"), Attempt(verdict="pass")]),
            "Pass, partly on weak evidence",
            "both",
        ),
        (case("known", check="long"), "Known failures", "1 of 2 cases and failed 1 in known"),
        (case("not-run", check="long"), "Interrupted: no overall verdict", "no verdict in 1 of 2"),
        (case("error", check="long"), "Incomplete: no overall verdict", "no verdict in 1 of 2"),
        (case("fail", check="long"), "Fail", "failed 1 of 2 cases"),
        (case(model="x-mini", dtype="fp16"), "Pass", "(1 miniature with random weights), each in"),
        (case("skip", model="x", dtype="fp16"), "Pass", "run, with m in bf16."),
    ],
)
def test_the_answer_says_no_more_than_was_measured(other, label, words, tmp_path):
    write_run(tmp_path, 1, case(), other)
    answer = statement(tmp_path).answer
    assert answer.label == label and words in answer.sentence
    assert (answer.verdict == "pass") == (label == "Pass")


def test_loading_alone_is_a_weak_pass(tmp_path):
    write_run(tmp_path, 1, case(check="load", evidence=None))
    found = statement(tmp_path)
    assert found.answer.label == "Pass, partly on weak evidence"
    assert found.record.weak[0].text == "No check compared the device's answer with the reference."


def test_an_absent_target_and_a_silent_one_say_so(tmp_path):
    write_run(tmp_path, 1, case())
    write_run(tmp_path, 5, case("skip", target="u"), absent="no card")
    assert statement(tmp_path).answer.label == "Pass, out of date"
    assert statement(tmp_path, "u").answer[1:3] == (
        "Not tested",
        "On 2026-01-05, the target u was not tested, because it was absent.",
    )


def test_all_that_the_matrix_has_or_could_have_and_that_did_not_run_is_listed(tmp_path):
    scope = scopes(["decode", "long"], ["batch", "soak"], m=["bf16", "fp16"], n=["bf16"])
    write_run(tmp_path, 1, case(), scopes=scope)
    found = statement(tmp_path)
    assert found.answer.label == "Partial pass"
    assert [(each.reason[:22], *each.extents[0]) for each in found.omissions[:4]] == [
        ("In the matrix, but not", [], "m in fp16; n in bf16"),
        ("Run by default, but th", ["batch"], "m in bf16"),
        ("In the matrix, but not", ["long"], "m in bf16"),
        ("Run only on request, a", ["soak"], "m in bf16"),
    ]
    assert "rollout" in found.omissions[4].extents[0].checks
    assert found.omissions[5].extents == [([], "fp32 and any quantised dtype")]


@pytest.mark.parametrize("change", [{"versions": {"torch": "2"}}, {"env": {"FAST": "1"}}])
def test_two_set_ups_of_one_night_are_not_one_pass(change, tmp_path):
    write_run(tmp_path, 1, case(), case(check="long"), case(check="batch"))
    write_run(tmp_path, 1.1, case(check="long"), **change)
    found = statement(tmp_path)
    assert found.answer.label == "Pass, from several set-ups"
    assert [found.record.run_of(each) for each in found.record.cases] == [1, 2, 1]


def test_two_calls_on_live_models_are_not_one_pass(tmp_path):
    call = Invocation(command="conformance.check(model)", in_python=True)
    write_run(tmp_path, 1, case(), case(check="long"), invocation=call)
    answer = statement(tmp_path).answer
    assert answer.label == "Pass"
    assert any("no second opinion" in each.sentence for each in answer.caveats)
    write_run(tmp_path, 1.1, case(check="long"), invocation=call)
    assert statement(tmp_path).answer.label == "Pass, from several set-ups"


def test_an_earlier_release_did_not_record_what_it_left_out(tmp_path):
    write_run(tmp_path, 1, case(), invocation=None)
    assert statement(tmp_path).answer.label == "Pass, completeness not recorded"


def test_shards_are_one_set_up_unless_a_models_files_changed(tmp_path):
    write_run(tmp_path, 1, case(model_digest="a"))
    write_run(tmp_path, 1.1, case(check="long", model_digest="a"))
    assert statement(tmp_path).answer.label == "Pass"
    write_run(tmp_path, 1.2, case(check="batch", model_digest="b"))
    found = statement(tmp_path)
    assert found.answer.label == "Pass, from several set-ups"
    assert [(m.digest, m.runs) for m in found.record.models] == [("a", {1, 2}), ("b", {3})]


@pytest.mark.parametrize(
    ("later", "label"),
    [
        ([case()], "Fail"),
        ([case(), case("skip", check="long")], "Partial pass"),
        ([case(), case(check="long")], "Pass, partly on weak evidence"),
    ],
)
def test_omitting_skipping_or_repeating_a_failure_gives_no_clean_pass(later, label, tmp_path):
    write_run(tmp_path, 1, case(), case("fail", check="long"))
    write_run(tmp_path, 2, *later)
    assert statement(tmp_path).answer.label == label


def test_a_size_holds_for_every_model_and_is_rounded_up(tmp_path):
    def passing(model, check, size, verdict="pass"):
        fault = VisibleFault(kind=FaultKind.LOGIT_ERROR, size=size, spread=2.0)
        return case(verdict, model, check=check, visible_faults=[fault])

    cases = [passing("m", "decode", 0.01), passing("m", "long", 0.5), passing("n", "long", 0.0301)]
    write_run(tmp_path, 1, *cases, passing("n", "software", 1e-4), passing("o", "long", 9, "fail"))
    (row,) = statement(tmp_path).faults
    assert (row.everywhere.size, row.models) == ("0.031 (1.6% of the spread)", 2)
    assert (row.anywhere.size, row.anywhere.case.model) == ("0.5 (25% of the spread)", "m")


def test_each_target_gets_a_safe_file_of_its_own(tmp_path):
    names = ["cpu", "llama+fast", "A", "a", "both", "NUL", "../up", ".", HOSTILE, "x" * 300]
    write_run(tmp_path, 1, *(case(target=name) for name in names))
    write_run(tmp_path, 1, case(target="both"), lab="other")
    history = fold(read_runs([tmp_path]))
    pages = {statement_page(target, history).lower() for target in history.targets}
    plain = {page for page in pages if page.rpartition("-")[2][10:] != ".html"}
    assert len(pages) == 11 and plain == {"statements/cpu.html", "statements/llama+fast.html"}
    assert all(page.count("/") == 1 and len(page) < 120 for page in pages)
