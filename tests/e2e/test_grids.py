"""The grids of the overview and of devices, targets and nights, as a reader uses them."""

import pytest

from conformance.cli import main
from conformance.worker.protocol.placement import Timing
from tests.support.pages import models_shown, report, text, visit
from tests.support.run_folders import case, write_run


def search(page, site, pattern, query):
    page.goto(f"{min(site.glob(pattern)).as_uri()}?{query}")


def columns(page):
    heads = page.locator("th[data-target]:visible")
    return [head.get_attribute("data-target") for head in heads.all()]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """`lazy` and `eager` are Gaudis. Each model's name says where it fails."""
    runs = tmp_path_factory.mktemp("mixed")
    wrong = {("x-lazy", "lazy", "fp16"), ("x-gpu", "gpu", "bf16")}
    wrong |= {("x-both", target, "bf16") for target in ("lazy", "eager")}
    names = ("good", "x-lazy", "x-gpu", "x-both")
    for targets, device, card in (
        (("lazy", "eager"), "hpu", "Gaudi 2"),
        (("gpu",), "cuda", "H100"),
    ):
        cells = [(m, t, d) for m in names for t in targets for d in ("bf16", "fp16")]
        cases = [
            case("fail", *cell, message="It is not as in fp16, on cuda.")
            if cell in wrong
            else case("pass", *cell)
            for cell in cells
        ]
        cases = [c.model_copy(update={"cause": "hang"}) if c.target == "gpu" else c for c in cases]
        write_run(runs, 1, *cases, device=device, device_name=card)
    return report(runs)


def test_a_search_narrows_the_cells_to_which_show_applies(page, mixed):
    for query, due in {
        "show=differ": ("x-both x-gpu x-lazy", "eager gpu lazy"),
        "q=hpu&show=differ": ("x-lazy", "eager lazy"),
        "q=eager+h100&show=differ": ("x-both x-gpu", "eager gpu"),
        "q=fp16&show=differ": ("x-lazy", "eager gpu lazy"),
        "q=fp16&show=red": ("x-lazy", "lazy"),
        "q=gaudi&show=red": ("x-both x-lazy", "eager lazy"),
        "q=CUDA&show=red": ("x-gpu", "gpu"),
        "q=gaudi+eager": ("good x-both x-gpu x-lazy", "eager"),
        "q=mismatch": ("x-both x-lazy", "eager lazy"),
        "q=wrong+answer+bf16": ("x-both", "eager lazy"),
        "q=not+as+in+fp16,+on+cuda": ("x-both x-gpu x-lazy", "eager gpu lazy"),
        "q=hang&show=differ": ("x-gpu", "gpu"),
        "q=good&show=red": ("", ""),
    }.items():
        search(page, mixed, "index.html", query)
        assert (" ".join(models_shown(page)), " ".join(columns(page))) == due, query
    assert text(page, "output") == "None of 24 cells matches."

    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        search(page, mixed, "index.html", "q=fp16&show=red")
        assert text(page, ".entry:visible") == "✗ fp16 wrong answer"
    search(page, mixed, "devices/*hpu*", "q=bf16&show=differ")
    assert models_shown(page) == []
    search(page, mixed, "devices/*hpu*", "q=gaudi+fp16&show=differ")
    assert (models_shown(page), text(page, "output")) == (["x-lazy"], "2 of 16 cells")


def test_the_matches_of_a_search_are_on_a_tablets_screen(page, fleet):
    page.set_viewport_size({"width": 820, "height": 900})
    search(page, fleet, "index.html", "q=speculation")
    boxes = [each.bounding_box() for each in page.locator(".entry:visible").all()]
    assert [box["x"] + box["width"] <= 820 and 0 < box["y"] < 900 for box in boxes] == [True] * 2


def test_a_sort_shows_its_figure_and_goes_by_the_exact_one(page, tmp_path):
    cases = [
        case(model="a", tolerance_used=0.5001),
        case("fail", model="a", check="chat"),
        case(model="b", tolerance_used=0.5004, check="long"),
        case(model="c", check="load"),
        *(case("fail", model="c", check=check) for check in ("decode", "chat", "long")),
    ]
    write_run(tmp_path, 1, *cases)
    site = report(tmp_path)
    for pattern in ("index.html", "targets/*"):
        search(page, site, pattern, "sort=closest")
        assert models_shown(page) == ["b", "a", "c"]
        assert page.locator(".rank").first.inner_text() == "50.0% of the limit in long, bf16 on t"
        page.select_option("[name=sort]", "red")
        assert models_shown(page) == ["c", "a", "b"]
        assert text(page, ".rank") == "3 red cases 1 red case no red case"
        page.select_option("[name=sort]", "name")
        assert (models_shown(page), text(page, ".rank")) == (["a", "b", "c"], "")


def test_a_phone_shows_each_results_date(page, fleet):
    def label(selector):
        read = "it => getComputedStyle(it, '::before').content"
        return page.locator(f"{selector}:visible").first.evaluate(read)

    page.set_viewport_size({"width": 390, "height": 800})
    visit(page, fleet, "index.html")
    assert "2026-03-08" in label(".support td[data-label^=cpu]")
    assert "out of date, 2026-03-04" in label(".support td[data-label^=mac]")
    visit(page, fleet, "devices/*mps*")
    assert "out of date, 2026-03-04" in label("#cells td")
    assert text(page, "h1").endswith("out of date")


def test_a_tick_opens_its_cell_below_the_headers(page, tmp_path):
    write_run(tmp_path, 1, *(case(model=f"m{at:02}", dtype=d) for at in range(40) for d in "xy"))
    site = report(tmp_path)
    for model in ("m00", "m20", "m39"):
        visit(page, site, "index.html")
        page.locator(f"tr:has-text('{model}') .entry").last.click()
        page.wait_for_selector("td:target [open]")
        heading, head, cell = (
            page.locator(each).bounding_box()
            for each in ("#cells h2", "#cells th >> nth=2", ":target")
        )
        assert -1 <= heading["y"] < head["y"] <= cell["y"] - head["height"] + 2
        assert cell["y"] + 20 < page.viewport_size["height"]
        assert text(page, "tr:has(:target) th").startswith(model)


def timed(rate, model="m", first=0.04, **more):
    speed = Timing(tokens_per_second=rate, first_token_seconds=first, **more)
    return case(model=model, check="generate", speed=speed)


@pytest.mark.parametrize(
    ("tonight", "said"),
    [
        (timed(70), "Its speed fell by 30%, from 100.0 to 70.0 tokens a second. That is 43% more"),
        (timed(100, first=0.06), "Its first token took 60.0 ms, up from 40.0 ms. That is 50% more"),
        (timed(92), None),
        (timed(50, host_was_shared=True), None),
    ],
)
def test_the_pages_tell_of_the_slowdowns_that_fail_the_gate(page, tmp_path, capsys, tonight, said):
    for day in (1, 2, 3):
        write_run(tmp_path, day, timed(100), timed(50, "steady"))
    run = write_run(tmp_path, 4, tonight, timed(50, "steady"))
    assert main(["gate", str(run), "--baseline", str(tmp_path), "--max-slowdown"]) == bool(said)
    assert not said or said in capsys.readouterr().out
    site = report(tmp_path)
    for pattern in ("index.html", "devices/*", "nights/*run-3*", "targets/*"):
        visit(page, site, pattern)
        due = f"slower than usual in 1 of 2 timed cells. That cell is m in bf16. {said}"
        assert due in text(page, "#slower") if said else not text(page, "#slower"), pattern
    page.select_option("[name=show]", "slower")
    assert models_shown(page) == ["m"] * bool(said)
    assert ("No cell is slower" in text(page, "#speed")) == (not said)


def test_a_failing_cell_keeps_its_speed_history(page, fleet):
    visit(page, fleet, "targets/*hpu-lazy*")
    row = page.locator("#speed tr:has-text('mistral-1b')").first
    assert "last timed 2026-03-07" in row.inner_text()
    assert len(row.locator("polyline").first.get_attribute("points").split()) == 7


def test_a_night_marks_what_broke_and_what_was_mended_and_links_its_cases(page, tmp_path):
    nights = {
        "steady": ["pass", "pass", "pass"],
        "old": ["fail", "fail", "fail"],
        "broke": ["pass", "fail", "fail"],
        "mended": ["fail", "pass", "pass"],
        "added": ["skip", "error", "error"],
    }
    for day in range(3):
        write_run(tmp_path, day + 1, *(case(each[day], model) for model, each in nights.items()))
    visit(page, site := report(tmp_path), "nights/*run-1*")
    assert text(page, "#turns") == (
        "Since the night before: 1 case newly red, 1 case red in its first run, 1 case fixed."
    )
    rows = page.locator("#cells tbody tr").all()
    assert [(text(row, "th"), text(row, ".mark")) for row in rows] == [
        ("broke", "newly red"),
        ("added", "red in its first run"),
        ("mended", "fixed"),
        ("old", ""),
        ("steady", ""),
    ]
    page.click("tr:has-text('broke') a")
    assert page.url == min(site.glob("cases/*broke*")).as_uri()
    page.go_back()
    page.click("tr:has-text('mended') a")
    assert page.inner_text("tr:has(:target) th").strip() == "mended"
    visit(page, site, "nights/*run-2*")
    assert "no case is newly red, and none was fixed" in text(page, "#turns")


def test_a_nights_marks_are_those_of_the_targets_page(page, fleet):
    def marked(pattern, name):
        visit(page, fleet, pattern)
        return page.locator(f"#cells td:has(.mark.{name})").count()

    for target, name in (("hpu-lazy", "new"), ("h100", "fixed"), ("arc", "flaky"), ("arc", "new")):
        due = marked(f"targets/*{target}*", name)
        assert marked(f"nights/*{target}*0308*", name) == due
        assert bool(due) == ((target, name) != ("arc", "new"))


def test_a_servers_page_has_its_checks_features_and_kl_on_a_phone(page, fleet):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(min(fleet.glob("targets/serving-llama-*"), key=lambda it: len(it.name)).as_uri())
    assert text(page, "p.lead") == "Of 37 cases, 1 is red, 34 pass and 2 were skipped."
    assert page.locator("#checks tbody tr").count() == 19
    assert text(page, "#checks tr:has(th:has-text('stops'))").startswith(
        "stops ✗ 1 fail ✓ 1 pass A reply ends at each end token"
    )
    assert "Not tested. The server refused" in text(page, "#checks tr:has(th:text('schema'))")
    assert "KL 0.19" in text(page, "#cells")
    page.click("#features a:has-text('fails, only with this feature')")
    assert "speculation" in page.url and "rollout" in page.url
