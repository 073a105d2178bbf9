"""The support matrix as Markdown and CSV."""

import csv
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from conformance.cli import main
from conformance.execution.record.header import new_header
from conformance.matrix.read import read_matrix
from conformance.results.scope import Scope
from tests.support.run_folders import case, write_run
from tests.support.running import MINI


def report(runs):
    assert main(["report", str(runs), "--out", str(runs / "site")]) == 0
    with (runs / "site" / "support.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file)), (runs / "site" / "support.md").read_text(encoding="utf-8")


def test_a_square_lists_only_what_passed_every_check_that_ran(tmp_path):
    write_run(tmp_path, 1, case(dtype="int8"))
    write_run(
        tmp_path,
        2,
        case(),
        case("skip", check="chat"),
        case(dtype="fp16"),
        case("not-run", dtype="fp16", check="chat"),
        case(dtype="fp32", check="load", evidence=None),
        case("known", target="u"),
        case("skip", model="n-mini"),
        case(model="n-mini", target="u"),
        case("skip", target="gone"),
    )
    rows, markdown = report(tmp_path)
    assert rows == [
        ["model", "source", "kind", "t", "u", "t: not passing", "u: not passing"],
        ["m", "", "real", "fp32 (weak), bf16", "none", "fp16 (not-run)", "bf16 (known)"],
        ["n-mini", "", "miniature", "", "bf16", "", ""],
    ]
    assert "| `m` | ✓&nbsp;`fp32` (weak) ✓&nbsp;`bf16` ○&nbsp;`fp16` | !&nbsp;`bf16` |" in markdown
    assert markdown.endswith("Not tested: `gone`.\n")


@pytest.mark.parametrize("name", ["=1+1", "@a", "-2|`<b>[a](b)", '\t+a,"b"\n'])
def test_text_stays_text(tmp_path, name):
    write_run(tmp_path, 1, case(model=name, target=name, dtype=name))
    rows, markdown = report(tmp_path)
    assert [rows[0][3], rows[1][0], rows[1][3]] == ["'" + name.strip()] * 3
    page = MarkdownIt().enable("table").render(markdown)
    assert (page.count("<td>"), "<b>" in page, "<a " in page) == (2, False, False)


@pytest.mark.parametrize("name", ["support.md", "support.csv"])
def test_someone_elses_file_of_that_name_is_kept(tmp_path, name):
    run = write_run(tmp_path, 1, case())
    (tmp_path / name).write_text("Ask us for help.")
    assert main(["report", str(run), "--out", str(tmp_path)]) == 4
    assert (tmp_path / name).read_text() == "Ask us for help."


def badge(runs):
    return ElementTree.parse(min(runs.glob("site/badges/target-*"))).findtext("{*}title")


def scopes(*checks, models=("m",)):
    return {"t": Scope(models={name: ["bf16"] for name in models}, checks={"bf16": list(checks)})}


@pytest.mark.parametrize("later", [1.2, 1.9, 5])
@pytest.mark.parametrize(("verdict", "sign"), [("fail", "✗"), ("known", "!"), ("error", "?")])
def test_a_red_stays_until_its_case_is_run_again(tmp_path, later, verdict, sign):
    write_run(tmp_path, 1, case(check="load"), case(), case(verdict, check="long"))
    write_run(tmp_path, later, case(check="load"), case())
    rows, markdown = report(tmp_path)
    assert (rows[1][3], f"| {sign}&nbsp;`bf16`" in markdown) == ("none", True)
    assert rows[1][4].startswith(f"bf16 ({verdict}")
    assert ("1 known" if verdict == "known" else "1 red") in badge(tmp_path)
    assert len(list(tmp_path.glob("site/cases/*long*"))) == 1

    write_run(tmp_path, 6, case(check="load"), case(), case(check="long"))
    assert report(tmp_path)[0][1][3] == "bf16"


def test_a_badge_counts_every_verdict(tmp_path):
    verdicts = ("pass", "pass", "fail", "known", "skip")
    write_run(tmp_path, 1, *(case(verdict, f"m{at}") for at, verdict in enumerate(verdicts)))
    report(tmp_path)
    assert badge(tmp_path).endswith(": 1 red, 2 of 5 pass, 1 known, 1 skipped")


def test_results_that_are_out_of_date_say_so_in_their_column(tmp_path):
    write_run(tmp_path, 1, case(), case("fail", dtype="fp16"))
    write_run(tmp_path, 5, case(target="u"))
    rows, markdown = report(tmp_path)
    assert rows[1][3:] == ["bf16 (out of date)", "bf16", "fp16 (fail; out of date)", ""]
    assert "| Model | `t` (out of date, 2026-01-01) | `u` |" in markdown


def test_a_night_without_the_device_clears_no_red(tmp_path):
    write_run(tmp_path, 1, case(), case("fail", check="long"))
    write_run(tmp_path, 2, case("skip"), case("skip", check="long"), absent="no card")
    assert report(tmp_path)[0][1][3] == "none"
    write_run(tmp_path, 3, case())
    assert report(tmp_path)[0][1][3] == "none"


def test_a_red_goes_with_its_model_but_dropping_its_check_leaves_the_cell_partial(tmp_path):
    both = scopes("decode", "long", models=("m", "old"))
    failures = case("fail", check="long"), case("fail", model="old")
    write_run(tmp_path, 1, case(), *failures, scopes=both)
    write_run(tmp_path, 2, case(), scopes=scopes("decode"), matrix="other.toml")
    assert [row[3] for row in report(tmp_path)[0][1:]] == ["none", "none"]
    write_run(tmp_path, 3, case(), scopes=scopes("decode"))
    assert report(tmp_path)[0][1:] == [["m", "", "real", "bf16 (partial)", ""]]
    write_run(tmp_path, 4, case(), case("skip", check="long"), scopes=scopes("decode", "long"))
    assert report(tmp_path)[0][1][3] == "bf16 (partial)"


def test_a_check_that_passed_and_left_the_matrix_is_not_missed(tmp_path):
    write_run(tmp_path, 1, case(), case(check="long"), scopes=scopes("decode", "long"))
    write_run(tmp_path, 2, case(), scopes=scopes("decode"))
    assert report(tmp_path)[0][1][3] == "bf16"


@pytest.mark.parametrize("told_by", ["the matrix", "an earlier night"])
def test_a_cell_that_lacks_checks_is_partial_everywhere(tmp_path, told_by):
    if told_by == "an earlier night":
        write_run(tmp_path, 1, case(), case(check="long"))
    write_run(tmp_path, 2, case(), scopes=told_by == "the matrix" and scopes("decode", "long"))
    rows, markdown = report(tmp_path)
    assert (rows[1][3], "✓&nbsp;`bf16` (partial)" in markdown) == ("bf16 (partial)", True)
    assert badge(tmp_path).endswith("1 of 1 pass, 1 partial cell")
    assert 'title="It lacks long"' in (tmp_path / "site/index.html").read_text(encoding="utf-8")
    assert "partial, lacks long" in min(tmp_path.glob("site/targets/*")).read_text(encoding="utf-8")


def test_each_mark_carries_the_versions_that_earned_it(tmp_path):
    whole = [case(model=model, check=check) for model in "ab" for check in ("load", "decode")]
    write_run(tmp_path, 1, *whole, versions={"torch": "2.12"})
    write_run(tmp_path, 1.2, whole[0], versions={"torch": "2.13"})
    rows, markdown = report(tmp_path)
    assert [row[3] for row in rows[1:]] == [
        "bf16 (2026-01-01 torch 2.13; 2026-01-01 torch 2.12)",
        "bf16 (2026-01-01 torch 2.12)",
    ]
    assert "| `a` | ✓&nbsp;`bf16`<sup>1,2</sup> |\n| `b` | ✓&nbsp;`bf16`<sup>2</sup> |" in markdown
    assert "`t`<sup>2</sup>: `2026-01-01, torch stack, torch 2.12," in markdown
    assert badge(tmp_path).endswith("4 of 4 pass, mixed versions")
    index = (tmp_path / "site/index.html").read_text(encoding="utf-8")
    assert 'title="2026-01-01, torch 2.12">2</sup>' in index


def test_a_gap_makes_a_weak_mark_and_a_modified_package_is_named(tmp_path):
    software = {"versions": {"transformers": "5.1"}, "modified": {"transformers": "1 file"}}
    write_run(tmp_path, 1, case(gaps=["The image was not judged."]), **software)
    rows, markdown = report(tmp_path)
    assert (rows[1][3], "`bf16` (weak)" in markdown) == ("bf16 (weak)", True)
    assert badge(tmp_path).endswith("1 weak cell")
    assert "transformers 5.1 (modified: 1 file)" in markdown
    for page in ("site/targets/*", "site/nights/*"):
        text = min(tmp_path.glob(page)).read_text(encoding="utf-8")
        assert "weak in decode" in text
        assert "5.1 (modified: 1 file)" in text


def test_one_opinion_is_said_once_and_is_not_weak(tmp_path):
    advice = "Set `reference.python`. <b>x</b> [a](b) www.example.org"
    alone = case("skip", check="software", cause="one-opinion", advice=advice)
    write_run(tmp_path, 1, case(), case("fail", check="software", cause="software-differs"))
    write_run(tmp_path, 2, case(), alone)
    rows, markdown = report(tmp_path)
    assert (rows[1][3], "| ✓&nbsp;`bf16` |" in markdown) == ("bf16 (one opinion)", True)
    page = MarkdownIt().render(markdown)
    assert ("<b>" in page, "<a " in page) == (False, False)
    for text in (page, (tmp_path / "site/index.html").read_text(encoding="utf-8")):
        assert text.count("no second environment") == text.count("<code>reference.python<") == 1


def test_a_run_records_the_cases_of_its_matrix_that_it_did_not_select(tmp_path):
    matrix = f'checks = ["decode", "weights"]\ndtypes = ["bf16"]\n{MINI}'
    targets = '[targets.t]\ndevice = "cpu"\n[targets.u]\ndevice = "cuda"\n'
    (tmp_path / "m.toml").write_text(matrix + targets)
    scope = Scope(models={"mini": ["bf16"]}, checks={"bf16": ["decode"]})
    header = new_header(read_matrix("m.toml", tmp_path, {}), planned=[], inputs={})
    scope.unlisted = header.scopes["t"].unlisted
    assert header.scopes == {"t": scope, "u": scope}
    assert {"decode", "rollout", "soak"} & set(scope.unlisted["bf16"]) == {"soak"}
