"""A conformance statement, as Chromium shows and prints it."""

import re

import pytest

from conformance.results.case import KnownEntry
from conformance.results.folder import Header, ModelRecord
from conformance.results.invocation import Invocation
from conformance.results.reproduction import Unsupported
from conformance.results.visible_faults import FaultKind, VisibleFault
from tests.support import format_1
from tests.support.pages import report, text, visit
from tests.support.run_folders import HOSTILE, case, write_run

WIDER_THAN_ITS_BOX = """[...document.querySelectorAll('html, td, th, dd, dt, pre, .cases > *')]
    .filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.outerHTML)"""
LINKS_TO_NOWHERE = """[...document.querySelectorAll('a')].map(a => a.getAttribute('href'))
    .filter(href => href[0] != '#' || !document.getElementById(href.slice(1)))"""


def with_header(folder, **fields):
    header = Header.model_validate_json((folder / "run.json").read_bytes())
    (folder / "run.json").write_text(header.model_copy(update=fields).model_dump_json(), "utf-8")


def test_every_state_stands_alone_and_fits_a_phone_and_paper(page, fleet):
    labels = {}
    for name in ("cpu", "hpu-lazy", "npu", "mac", "tpu", "llama", "llama+prefix-cache"):
        visit(page, fleet, f"statements/{name}.html")
        labels[name] = text(page, "#label")
        assert page.evaluate(LINKS_TO_NOWHERE) == []
        assert page.locator("script, img, iframe, link[href]:not([href='data:,'])").count() == 0
        for media, width in (("screen", 390), ("screen", 820), ("print", 680)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(WIDER_THAN_ITS_BOX) == []
    assert labels["cpu"] == "✓ Pass" and labels["tpu"] == "– Not tested"
    assert labels["mac"] == "! Pass, partly on weak evidence, out of date"
    assert labels["hpu-lazy"] == labels["npu"] == labels["llama"] == "✗ Fail"


def test_a_statement_has_the_facts_behind_its_answer(page, fleet):
    visit(page, fleet, "statements/npu.html")
    assert "transformers 5.27.1 modified: 1 file differs" in text(page, "#setup")
    assert "only the first 2 layers ran " + "a" * 64 in text(page, "#models")
    assert "a miniature with random weights" in text(page, "#models")
    assert "llama-1b int4 run 2 0.24 95% interval 0.22 to 0.26 69.0%" in text(page, "#quality")
    assert "The image of prompt 'cat' was not judged." in text(page, "#weak")
    for words in ("No second opinion", "too slow", "not selected", "fp32 and bf16"):
        assert words in text(page, "#not-run")
    visit(page, fleet, "statements/hpu-lazy.html")
    assert "Unknown device for graph fuser" in text(page, "#known")
    assert page.locator("#results .cases > *").count() == 160
    assert "✗ decode 3.0×" in text(page, "#results")
    visit(page, fleet, "statements/llama.html")
    assert "prefix-cache (pass); speculation (fail)" in text(page, "#answer")
    assert "The server reported cached tokens" in text(page, "#features")


def test_text_stays_text_and_secrets_and_paths_stay_out(page, tmp_path):
    wild, secret = f'{HOSTILE}"}}</style>' + "w" * 200, "http://user:hunter22@host/v1"
    same = {"model": wild, "target": wild, "dtype": wild, "message": f"{wild} {secret}"}
    fault = VisibleFault(kind=FaultKind.MODULE_GAIN, size=0.005)
    cases = [
        case(**same, check=wild, gaps=[wild], visible_faults=[fault], proof=wild, scheme=wild),
        case("known", **same, check="k", known=[KnownEntry(entry=wild, reason=wild)], cause=wild),
        case("fail", **same, check="f", unsupported=[Unsupported(what=wild, reason=wild)]),
        case("skip", **same, check="s"),
    ]
    facts = {"device_name": wild, "driver": wild, "versions": {wild: wild}, "feature": wild}
    facts |= {"modified": {wild: wild}, "served": {wild: {"file": "/srv/lab/m.gguf", wild: wild}}}
    folder = write_run(tmp_path, 1, *cases, lab=wild, env={"API_KEY": "hunter22"}, **facts)
    call = Invocation(command=f"conformance.check(model, {wild})", in_python=True, files=[wild])
    with_header(folder, invocation=call, models={wild: ModelRecord(source="/srv/lab/mine")})
    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, report(folder), "statements/*")
    assert page.locator("script, img").count() == 0 and page.evaluate(WIDER_THAN_ITS_BOX) == []
    sections = "answer failures setup models results features known weak not-run repeat"
    for section in sections.split():
        assert wild in text(page, f"#{section}")
    assert not re.search("hunter22|/srv/lab", page.content())
    assert "already loaded" in text(page, "#answer") and "In Python" in text(page, "#repeat")


@pytest.mark.parametrize("release", format_1.RELEASES)
def test_an_earlier_releases_run_says_what_it_did_not_record(release, page, tmp_path):
    site = report(format_1.unpack(tmp_path, release) / "run")
    files = [file for file in site.glob("statements/*") if "✓ pass" in file.read_text("utf-8")]
    page.goto(min(files).as_uri())
    assert "An earlier release recorded these results" in text(page, "#answer")
    assert "did not record it" in text(page, "#faults")
    assert "conformance run ./matrix.toml Run it in a folder" in text(page, "#repeat")
    assert "Its release lacked the check" in text(page, "#not-run")
