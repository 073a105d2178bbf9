"""The site, as Chromium shows it from a folder."""

import re
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import pytest

from conformance.cli import main
from conformance.results.case import Detail, KnownEntry
from tests.support.pages import models_shown, report, text, visit
from tests.support.run_folders import HOSTILE, case, write_run


def test_search_and_filters_hide_cells_and_survive_a_reload(page, site):
    visit(page, site, "targets/*hpu-lazy*")
    assert len(models_shown(page)) == 8
    page.select_option("[name=show]", "red")
    assert models_shown(page) == ["mistral-1b", "gemma2-1-mini"]
    page.select_option("[name=kind]", "real")
    page.reload()
    assert models_shown(page) == ["mistral-1b"]

    visit(page, site, "devices/*hpu*")
    page.fill("[name=q]", "Fuser fp16")
    assert (models_shown(page), text(page, "output")) == (["glm-1-mini"], "1 of 32 cells")


def test_every_cell_says_in_words_what_it_is(page, tmp_path):
    listed = (KnownEntry(entry="model=stale cause=crash"),)
    write_run(tmp_path, 1, case(model="moved", reference_digest="a"), case(model="dropped"))
    write_run(
        tmp_path,
        2,
        case(model="moved", reference_digest="b", tolerance_used=0.42),
        case("skip", model="dropped"),
        case(model="weak", evidence="coarse", scheme="int4, groups of 32"),
        case(model="loads", evidence=None, check="load"),
        case(model="stale", known=listed),
        case(model="cut", check="load"),
        case("not-run", model="cut"),
        case(model="a-mini"),
        case("skip", model="a-mini", check="chat"),
        case("known", model="b-mini"),
    )
    site = report(tmp_path)
    visit(page, site, "targets/*")
    assert [" ".join(cell.split()) for cell in page.locator(".grid td").all_inner_texts()] == [
        "✓ pass 1/1 42% of the limit reference changed",
        "– skip lost coverage",
        "✓ pass 1/1 weak, with wider limits",
        "✓ pass 1/1 weak, no answer compared",
        "✓ pass 1/1 stale entry",
        "○ not-run 1/2 lost coverage decode: not run",
        "✓ pass 1/2, 1 skipped",
        "! known 1/1 3.0× the limit decode: wrong answer",
    ]
    visit(page, site, "index.html")
    assert text(page, "[data-label='Real models']") == "5 of 7 pass, 1 skipped"
    assert text(page, "[data-label='Miniatures']") == "1 of 3 pass, 1 known, 1 skipped"


def test_a_run_of_skips_is_never_green(page, tmp_path):
    write_run(tmp_path, 1, case("skip", message="Absent: no card."), absent="no card")
    visit(page, report(tmp_path), "index.html")
    assert text(page, "h1") == "– Nothing was tested"
    assert "not tested Absent: no card." in text(page, ".scoreboard")
    assert page.locator(".pass").count() == 0


def test_text_stays_text_and_names_stay_inside_the_site(page, tmp_path):
    words = dict.fromkeys(("message", "log", "advice", "location", "note", "cause"), HOSTILE)
    names = {"model": HOSTILE, "target": "../../" + HOSTILE, "dtype": "\0\u202e", "check": HOSTILE}
    detail = Detail(name=HOSTILE, reference_text=HOSTILE, device_text=HOSTILE + "<img src=y>")
    setup = {"lab": HOSTILE, "matrix": HOSTILE, "device": HOSTILE, "device_name": HOSTILE}
    write_run(tmp_path, 1, case(**names), **setup)
    write_run(tmp_path, 2, case("fail", **names, **words, detail=detail), driver=HOSTILE, **setup)
    site = report(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    pages = list(site.rglob("*.html"))
    assert len(pages) == 9
    for file in pages:
        page.goto(file.as_uri())
        assert page.locator("img, script:not(main > script)").count() == 0
        assert HOSTILE in page.text_content("main") or file.name == "glossary.html"
    for badge in site.glob("badges/*"):
        tags = {each.tag.partition("}")[2] for each in ElementTree.parse(badge).iter()}
        assert tags == {"svg", "title", "rect", "g", "text"}


@pytest.mark.parametrize("width", [360, 720])
def test_no_page_is_wider_than_its_window(page, fleet, width):
    page.set_viewport_size({"width": width, "height": 740})
    tops = ("index.html", "failures.html", "devices/*hpu*", "cases/*gemma*", "cases/*npu*")
    for pattern in (*tops, "targets/*npu*", "targets/*tpu*", "nights/*npu*0308*"):
        visit(page, fleet, pattern)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, pattern


def test_the_front_page_is_a_support_matrix_that_filters_and_leads_to_a_cause(page, fleet):
    visit(page, fleet, "index.html")
    assert text(page, "#absent") == "Not tested: tpu (second), llama+preemption (serving)"
    assert "tpu" not in text(page, "table")
    page.select_option("[name=show]", "differ")
    page.select_option("[name=kind]", "real")
    assert models_shown(page) == ["a-long-name-7b-instruct-v0.3", "llama-1b", "mistral-1b"]
    page.click("tr:has-text('mistral-1b') .fail")
    assert "mistral-1b in bf16 on hpu-lazy" in text(page, "h1")
    page.click("#checks a:has-text('chat')")
    assert text(page, "h1").endswith("chat")
    page.go_back()
    page.go_back()
    assert (page.input_value("[name=show]"), len(models_shown(page))) == ("differ", 3)


def test_an_earlier_night_opens_and_a_changed_setting_is_named(page, fleet):
    visit(page, fleet, "cases/*npu-llama*generate*")
    assert "changed since env.CACHE_DTYPE f16 → u8" in text(page, "#history")
    page.click("dt:text('last passed') + dd a")
    assert text(page, "h1") == "npu on 2026-03-06 05:00 UTC ✗ 2 red"
    assert "long: fixed shapes needed. Generating raised" in text(page, "#cells")
    page.click("#neighbours a:has-text('03-07')")
    assert "env.CACHE_DTYPE u8 was f16" in text(page, "#setup")


def test_speed_is_plotted_by_night(page, fleet):
    visit(page, fleet, "targets/*hpu-eager*")
    points = page.locator("#speed polyline").first.get_attribute("points").split()
    heights = [float(point.split(",")[1]) for point in points]
    assert len(heights) == 8
    assert heights[-1] - max(heights[:-1]) > 50


def test_skips_and_search_go_by_what_is_shown(page, tmp_path):
    cases = [
        case(model="a", tolerance_used=0.2),
        case("skip", model="a", check="chat"),
        case(model="b", tolerance_used=0.9),
        case(model="c", check="load"),
        case("fail", model="c", message="a wrong kernel"),
        case("fail", model="c", check="chat", tolerance_used=50.0),
    ]
    write_run(tmp_path, 1, *cases)
    visit(page, report(tmp_path), "targets/*")
    assert "3.0× the limit decode" in text(page, "td.fail")
    page.fill("[name=q]", "pass")
    assert models_shown(page) == ["a", "b"]
    assert page.locator("td.fail").evaluate("cell => cell.inert")
    page.fill("[name=q]", "kernel")
    assert "a wrong kernel" in text(page, ".grid td:visible")
    page.fill("[name=q]", "")
    page.select_option("[name=show]", "skipped")
    assert models_shown(page) == ["a"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_verdict_can_be_read_against_the_page(page, site, scheme):
    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
        linear = [p / 12.92 if p <= 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    page.emulate_media(color_scheme=scheme)
    visit(page, site, "targets/*hpu-lazy*")
    paper = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (paper < 0.5) == (scheme == "dark")
    inks = page.locator("body, .verdict, .quiet, .mark:not(.new)").evaluate_all(
        "all => all.map(each => getComputedStyle(each).color)"
    )
    for ink in map(luminance, set(inks)):
        assert max(ink, paper) / min(ink, paper) >= 4.5


@pytest.mark.parametrize("labs", [1, 8])
def test_the_overview_of_a_bad_night_prints_on_one_page(page, tmp_path, labs):
    changes = [("pass", "fail"), ("fail", "pass"), ("pass", "skip"), ("known",) * 2, ("fail",) * 2]
    for lab in range(labs):
        for day in (1, 2):
            cases = [
                case(pair[day - 1], f"m{at}", target, cause=f"c{at}", message=f"{at} x" * 99)
                for target in (f"gaudi3-lazy-graphs-tp{cards}" for cards in (2, 4, 8))
                for at, pair in enumerate(changes * 5)
            ]
            write_run(tmp_path, day, *cases, lab=f"lab{lab}", driver=f"{lab}.{day}")
    visit(page, report(tmp_path), "index.html")
    for paper in ("A4", "Letter"):
        assert len(re.findall(rb"/Type /Page\b", page.pdf(format=paper))) == 1


def test_every_link_leads_to_a_file_of_the_site(site):
    for file in site.rglob("*.html"):
        for link in re.findall(r'<a [^>]*href="([^"]*)"', file.read_text(encoding="utf-8")):
            address = urlsplit(link)
            if address.scheme == "data":
                continue
            linked = (file.parent / unquote(address.path or file.name)).read_text(encoding="utf-8")
            assert not address.fragment or f'id="{address.fragment}"' in linked


def test_badges(tmp_path):
    cases = [case(target="good"), case("skip", target="good", check="chat")]
    write_run(tmp_path, 1, case(target="late"))
    write_run(tmp_path, 2, *cases, case("skip", target="none"), case("not-run", target="bad"))
    titles = {ElementTree.parse(f).findtext("{*}title") for f in report(tmp_path).glob("badges/*")}
    assert titles == {
        "good, haifa, 2026-01-02: 1 of 2 pass, 1 skipped",
        "late, haifa, 2026-01-01: 1 of 1 pass, out of date",
        "none, haifa, 2026-01-02: not tested",
        "bad, haifa, 2026-01-02: 1 red, 0 of 1 pass",
        "hpu, haifa, 2026-01-01: 1 red, 2 of 5 pass, 2 skipped, out of date",
    }


def test_a_rebuild_removes_the_page_of_a_fixed_case_and_nothing_else(tmp_path):
    write_run(tmp_path, 1, case("fail"), case("fail", model="M"))
    site = report(tmp_path)
    assert len(list(site.glob("cases/*"))) == 2
    (site / "cases" / "notes.html").write_text("mine")
    write_run(tmp_path, 2, case(), case(model="M"))
    assert [file.name for file in report(tmp_path).glob("cases/*")] == ["notes.html"]


def test_a_half_written_line_is_reported_and_a_newer_format_leaves_the_site_alone(tmp_path, capsys):
    run = write_run(tmp_path, 1, case(check="load"), case("not-run"))
    with open(run / "cases.jsonl", "a") as file:
        file.write('{"model": "m", "targ')
    index = report(tmp_path) / "index.html"
    before = index.read_text(encoding="utf-8")
    assert "line 2" in capsys.readouterr().err
    assert "line 2" in before
    assert "<b>1</b> of 2 pass" in before

    (write_run(tmp_path, 2, case()) / "run.json").write_text('{"format": 2}')
    assert main(["report", str(tmp_path), "--out", str(index.parent)]) == 4
    assert "upgrade llm-conformance" in capsys.readouterr().err
    assert index.read_text(encoding="utf-8") == before
