"""A weak pass, one opinion and a modified package, in the terminal, the ticket and the exports."""

import io
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from allure_commons.model2 import TestResult as AllureResult
from rich.console import Console

from conformance.exports.allure import describe
from conformance.exports.junit import rewrite_junit
from conformance.matrix.read import read_matrix
from conformance.plugin.summary import print_summary
from conformance.quickstart.ticket import write_ticket
from conformance.quickstart.verdict import rows_of, show_checks, verdict_of
from conformance.results.folder import read_run
from conformance.results.grid import CellSummary
from conformance.results.weakness import WeakPasses
from tests.support.run_folders import case, write_run
from tests.support.running import MINI

GAP = "The image was not judged."
GENERATE = case(check="generate", evidence="tokens")
WITH_GAP = case(check="chat", gaps=[GAP], message="2 turns match.")
ALONE = case("skip", check="software", cause="one-opinion", advice="Set `reference.python`.")
DIFFERS = case("fail", check="software", cause="software-differs", message="llama.py differs.")
MODIFIED = {"versions": {"tokenizers": "0.9"}, "modified": {"tokenizers": "1 file"}}


def run_of(tmp_path, *cases, **target):
    return read_run(write_run(tmp_path, 1, *cases, **target))


@pytest.mark.parametrize(
    ("cases", "weakness"),
    [
        ([case(), GENERATE], None),
        ([case(), ALONE], None),
        ([GENERATE], "weak, only tokens compared"),
        ([case(check="software"), GENERATE], "weak, only tokens compared"),
        ([case(check="software")], "weak, no answer compared"),
        ([case(), WITH_GAP], "weak in chat"),
        ([case(), case(check="long", evidence="coarse")], "weak in long"),
    ],
)
def test_what_makes_a_cell_weak(cases, weakness):
    cell = CellSummary(cases)
    assert (cell.weakness, bool(cell.why_weak)) == (weakness, bool(weakness))


def test_the_summary_of_a_run_hides_no_weak_row_and_is_brief_about_one_opinion(tmp_path):
    others = [
        each.model_copy(update={"model": f"m{at}"}) for at in range(20) for each in (case(), ALONE)
    ]
    run = run_of(tmp_path, case(), WITH_GAP, *others, **MODIFIED)
    (tmp_path / "m.toml").write_text(MINI + '[targets.t]\ndevice = "cpu"')
    shown = io.StringIO()
    terminal = SimpleNamespace(
        ensure_newline=int,
        section=str,
        write=lambda text, **_: shown.write(text),
        line=lambda text, **_: shown.write(text + "\n"),
    )
    print_summary(terminal, run, tmp_path, read_matrix("m.toml", tmp_path, {}), None)
    lines = [line.strip() for line in shown.getvalue().split("\n")]
    assert lines[0] == "t  tokenizers 0.9 (modified: 1 file)"
    assert lines[2:4] == ["m  pass 2/2 weak", "20 other models pass in every dtype"]
    assert f"WEAK m-t-bf16: chat: {GAP}" in lines
    assert [line for line in lines if "reference.python" in line] == [
        "One opinion on t: `software` had no second environment to compare with. "
        "Set `reference.python`."
    ]


def test_the_rows_and_the_last_line_of_check(tmp_path):
    run = run_of(tmp_path, ALONE, case(), GENERATE, WITH_GAP)
    console = Console(file=io.StringIO(), width=120)
    show_checks(console, run)
    (row,) = (row for row in rows_of(CellSummary(run.cases)) if row.verdict == "weak pass")
    assert (row.case.check, row.message) == ("chat", f"2 turns match. {GAP}")
    assert "reference.python" in console.file.getvalue()
    assert verdict_of(run).plain == (
        "PASS: m on t passes 3 checks in bf16. In bf16 the evidence of chat is weak. "
        "`software` had no second environment to compare with."
    )


def test_red_software_hides_no_fault_of_the_device(tmp_path):
    run = run_of(tmp_path, DIFFERS, case("fail", message="Far off."), **MODIFIED)
    assert verdict_of(run).plain.startswith(
        "FAIL: m on t fails decode in bf16 (mismatch). It also fails software (software-differs)"
    )
    ticket = write_ticket(run, tmp_path).read_text(encoding="utf-8")
    for words in ("software: llama.py differs.", "decode: Far off.", "0.9 (modified: 1 file)"):
        assert words in ticket
    assert "The device does not cause that difference." in ticket


def test_junit_and_allure_name_the_weak_pass_and_no_other(tmp_path):
    run = run_of(tmp_path, case(), GENERATE, WITH_GAP)
    (file := tmp_path / "junit.xml").write_text("<testsuites><testsuite/></testsuites>")
    rewrite_junit(file, run, None)
    (weak,) = ElementTree.parse(file).findall(".//property[@name='weak']/../..")
    assert weak.findtext("system-out") == f"Weak pass. {GAP} 2 turns match."

    passes, told = WeakPasses(), []
    for each in run.cases:
        describe(result := AllureResult(), each, passes.why_weak(each), "hpu", None)
        tags = [label.value for label in result.labels if label.name == "tag"]
        told.append((result.status, tags, GAP in result.statusDetails.message))
    assert told == [("passed", [], False), ("passed", [], False), ("passed", ["weak"], True)]
