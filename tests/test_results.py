"""Run folders, secrets and the dashboard."""

import json
from html.parser import HTMLParser

import pytest

from conformance.cli import main
from conformance.results.case import Case, CaseId
from conformance.results.folder import Header, RunFolderError, RunWriter, TargetRecord, read_run
from conformance.results.secrets import Scrubber, is_secret_name
from conformance.results.text import last_lines, one_line

HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="y">{{ 7 * 7 }}'


def write_run(folder, verdicts, lab="haifa", day=1, text="fine"):
    """One cell, with a check for each verdict; None leaves the case without a line."""
    planned = [CaseId(model="m", target="t", dtype="bf16", check=c) for c in verdicts]
    header = Header(
        run_id=folder.name,
        lab=lab,
        started=f"2026-01-{day:02}T00:00:00Z",
        planned=planned,
        targets={"t": TargetRecord(device="hpu", stack="torch", device_name=text)},
    )
    writer = RunWriter(folder, header)
    for case in planned:
        if verdict := verdicts[case.check]:
            writer.append(Case(**case.model_dump(), verdict=verdict, message=text, log=text))
    return folder


class Page(HTMLParser):
    def __init__(self, *runs, out):
        super().__init__()
        self.tags, self.cells, self.text = set(), [], ""
        assert main(["report", *map(str, runs), "--out", str(out)]) == 0
        self.feed((out / "index.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "td" and attributes:
            self.cells.append(dict(attributes)["class"])

    def handle_data(self, data):
        self.text += data


def test_a_planned_case_with_no_whole_line_is_not_run(tmp_path):
    folder = write_run(tmp_path / "run", {"load": "pass", "decode": None})
    with open(folder / "cases.jsonl", "a") as file:
        file.write('{"model": "m", "targ')
    run = read_run(folder)
    assert [case.verdict.value for case in run.cases] == ["pass", "not-run"]
    assert "line 2" in run.problems[0]


def test_unknown_keys_are_ignored_and_a_newer_format_is_refused(tmp_path):
    folder = write_run(tmp_path / "run", {"load": "pass"})
    for name in ("run.json", "cases.jsonl"):
        fields = json.loads((folder / name).read_text())
        (folder / name).write_text("\ufeff" + json.dumps({**fields, "later": 1}) + "\r\n\r\n")
    assert read_run(folder).cases[0].verdict.value == "pass"
    (folder / "run.json").write_text('{"format": 2}')
    with pytest.raises(RunFolderError, match="format 2"):
        read_run(folder)


@pytest.mark.parametrize(
    ("verdicts", "shown"),
    [
        (["pass", "skip"], ["pass"]),
        (["pass", None], ["not-run"]),
        (["error", "fail"], ["fail"]),
        (["skip", "skip"], []),
    ],
)
def test_a_cell_shows_its_worst_verdict_and_a_skip_is_no_pass(tmp_path, verdicts, shown):
    folder = write_run(tmp_path / "run", dict(zip(("load", "decode"), verdicts, strict=True)))
    assert Page(folder, out=tmp_path / "site").cells == shown


def test_the_latest_run_of_each_lab_is_shown(tmp_path):
    runs = [
        write_run(tmp_path / "new", {"load": "fail"}, day=3),
        write_run(tmp_path / "old", {"load": "pass"}, day=1),
        write_run(tmp_path / "other", {"load": "pass"}, lab="oslo", day=2),
    ]
    assert Page(*runs, out=tmp_path / "site").cells == ["fail", "pass"]


def test_text_stays_text_on_the_page(tmp_path):
    folder = write_run(tmp_path / "run", {HOSTILE: "fail"}, lab=HOSTILE, text=HOSTILE)
    page = Page(folder, out=tmp_path / "site")
    assert not page.tags & {"script", "img", "link"}
    assert HOSTILE in page.text


def test_text_stays_text_in_a_terminal():
    assert one_line("a\x1b[31mb\x1b]0;title\x07\nc\udc80") == "ab\ufffd]0;title\ufffd c\ufffd"
    assert last_lines("1\n2\r3\n", lines=2) == "2\n3"


@pytest.mark.parametrize(
    "name",
    ["HF_TOKEN", "api_key", "APIKEY", "DB_PASSWORD", "secretValue", "TOKEN_2", "SECRETVALUE"],
)
def test_names_that_say_secret(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name", ["TOKENIZERS_PARALLELISM", "tokenizer", "max_new_tokens", "KEYBOARD"]
)
def test_names_that_do_not(name):
    assert not is_secret_name(name)


def test_scrubbing():
    scrubber = Scrubber(["open.sesame", "1"])
    assert scrubber.text(f"1 open.sesame openXsesame hf_{'a' * 34}") == "1 *** openXsesame ***"
    table = {"key": 12, "url": ["a?open.sesame"], "more": {"token": "${T}", "secret": "${S:-x}"}}
    assert scrubber.table(table) == {
        "key": "***",
        "url": ["a?***"],
        "more": {"token": "${T}", "secret": "***"},
    }
