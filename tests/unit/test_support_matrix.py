"""The support matrix as Markdown and CSV."""

import csv

import pytest
from markdown_it import MarkdownIt

from conformance.cli import main
from tests.support.run_folders import case, write_run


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
        ["model", "source", "kind", "t", "u"],
        ["m", "", "real", "fp32 (weak), bf16", "none"],
        ["n-mini", "", "miniature", "", "bf16"],
    ]
    assert "| `m` | ✓&nbsp;`fp32` (weak) ✓&nbsp;`bf16` ?&nbsp;`fp16` | !&nbsp;`bf16` |" in markdown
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
