"""The pages of cases and the lists of failures, as Chromium shows them from a folder."""

import re

import pytest

from conformance.dashboard import glossary
from conformance.diagnosis.rules import advice_for
from conformance.results.case import Detail
from conformance.results.explanations import write_explanation
from conformance.results.inner_errors import ModuleError, OperatorError
from conformance.results.reproduction import RequestToRepeat
from tests.support.pages import report, text, visit
from tests.support.run_folders import HOSTILE, case, explanation, write_run


def lines(page, selector):
    return [" ".join(line.split()) for line in page.locator(selector).all_inner_texts()]


def middle(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["y"] + box["height"] / 2


def test_the_overview_leads_from_what_broke_to_its_cause(page, site):
    visit(page, site, "index.html")
    assert text(page, "h1") == "✗ 30 red cases on 2 of 5 targets; 28 newly red"
    news = lines(page, "#news li")
    assert news[0].startswith("✗ wrong answer 28 cases in 4 cells on hpu-lazy new")
    assert "on arc flaky qwen2" in news[1]
    assert news[2] == "versions on hpu-lazy, hpu-eager: driver 1.21.2 → 1.22.0"
    assert news[3].startswith("fixed 2 cases in 2 cells on h100")
    assert 'The failure was "On prompt' in news[3]

    page.click("#news .message a")
    assert text(page, "h1") == "✗ Wrong answer gemma2-1-mini in bf16 on hpu-lazy · decode"
    assert "The model is a miniature, with random weights." in text(page, "#wrong")
    assert text(page, "#fault").startswith("The device Gaudi 2 (hpu) with driver 1.22.0.")
    assert "What changed in between: driver 1.21.2 → 1.22.0." in text(page, "#since")
    assert lines(page, ".command") == [
        "conformance run nightly.toml -k '[gemma2-1-mini-hpu-lazy-bf16]'"
    ]
    assert "last passed 2026-03-07 02:00 UTC" in text(page, "#history")
    assert page.locator("mark").all_inner_texts() == ["hills", "north"]
    page.click("#wrong a:text('logit error')")
    assert text(page, ":target") == "logit error"


def test_the_answer_comes_first_and_then_what_is_faulty(page, tmp_path):
    right = [OperatorError(name=f"aten.op{n}", judged=1, used=0.3) for n in range(9)]
    steps = Detail(name="p", errors=[1.0] * 32, limits=[0.1] * 32)
    run = write_run(tmp_path, 1, case("fail", detail=steps, advice=advice_for("mismatch"), log="!"))
    write_explanation(run, explanation(errors=[0.1, 9.0], operators=right))
    page.set_viewport_size({"width": 1280, "height": 800})
    visit(page, report(tmp_path), "cases/*")
    order = page.eval_on_selector_all("section", "all => all.map(each => each.id)")
    assert order[:5] == ["answer", "layers", "steps", "log", "operators"]
    assert lines(page, "#answer h2") == ["What is wrong", "Whose fault", "What to do next"]
    assert middle(page, ".plot") < 600
    assert "explain" not in text(page, "main") and "aten.op0" not in text(page, "main")


@pytest.mark.parametrize("width", [390, 820, 1280])
def test_no_figure_of_a_case_is_off_the_screen(page, tmp_path, fleet, width):
    name = "model.language_model.layers.27.self_attn.q_proj"
    wrong = OperatorError(
        name="aten._scaled_dot_product_flash_attention_for_cpu", dtype="bf16", calls=12345,
        judged=12345, noise=1234.5, gain=0.01, used=411.0, problem="It is high.",
        shapes="[1, 32, 1024, 128] × [1, 32, 1024, 128] × [1, 32, 1024, 128]",
    )  # fmt: skip
    layers = [ModuleError(name=name, phase="decode", error=0.5, limit=2e-5)]
    write_run(tmp_path, 1, case("fail", check="layers", operators=[wrong], layers=layers))
    page.set_viewport_size({"width": width, "height": 800})
    for site, pattern, figures in (
        (report(tmp_path), "cases/*", ["✗ 411×", "✗ 25,000×"]),
        (fleet, "cases/*llama-1b-int4-quality*", ["0.24", "0.050", "0.0080"]),
        (fleet, "cases/*-stops-*", ["' 3 4 5 6'"]),
    ):
        visit(page, site, pattern)
        shown = page.locator("td:visible, dd:visible, .command")
        assert set(figures) <= set(shown.all_inner_texts())
        edges = shown.evaluate_all("all => all.map(each => each.getBoundingClientRect().right)")
        assert max(*edges, page.evaluate("document.documentElement.scrollWidth")) <= width


def test_a_feature_is_named_with_its_server_and_its_plain_target(page, fleet):
    visit(page, fleet, "cases/*speculation*")
    assert text(page, "#fault").startswith(
        "The feature speculation of the server llama-server b7455. "
        "Without the feature speculation, on llama, this check passes."
    )


def test_a_flaky_case_says_how_often_it_fails_and_advice_marks_its_names(page, fleet):
    visit(page, fleet, "cases/*arc*repeat*")
    assert text(page, "#since") == "flaky This case failed on 5 of the last 8 nights."
    visit(page, fleet, "cases/*npu-llama*long*")
    assert "options.properties" in lines(page, "#next code")


def test_a_wrong_first_token_has_a_limit_line_and_titled_axes(page, tmp_path):
    gaps = Detail(name="p").with_gaps([(0.16, 0.0004)])
    write_run(tmp_path, 1, case("fail", detail=gaps))
    visit(page, report(tmp_path), "cases/*")
    limit, plot = (page.locator(part).bounding_box() for part in (".plot .limit", ".plot > svg"))
    assert limit["width"] == pytest.approx(plot["width"], abs=10)
    assert middle(page, ".plot .over") < middle(page, ".plot .limit")
    assert lines(page, ".axis-title") == [
        "The reference's lead, in logits (logarithmic scale)",
        "Step",
    ]


def test_zero_is_drawn_on_a_line_of_its_own(page, tmp_path):
    gaps = Detail(name="p").with_gaps([(0.0, 0.004), (0.001, 0.004), (0.2, 0.004)])
    write_run(tmp_path, 1, case("fail", detail=gaps))
    visit(page, report(tmp_path), "cases/*")
    labels = page.locator(".decade").all()
    heights = {label.text_content(): label.get_attribute("y") for label in labels}
    dots = [dot.get_attribute("cy") for dot in page.locator(".plot .within").all()]
    assert dots == [heights["0"], heights["0.001"]] and dots[0] != dots[1]


def test_the_list_of_failures_leaves_nothing_out(page, fleet):
    visit(page, fleet, "failures.html")
    untested = text(page, "#untested")
    assert "mac (second) has left no run since 2026-03-04" in untested
    assert "tpu (second) tested nothing, because torch_xla is not installed." in untested
    linked = page.eval_on_selector_all(".cells a", "all => all.map(each => each.href)")
    assert sorted(linked) == sorted(file.as_uri() for file in fleet.glob("cases/*"))
    assert "since 2026-03-01 or earlier (7 days)" in lines(page, ".age")
    assert "Passed before; skipped now. Excluded by the matrix" in text(page, "#news")


def test_a_long_line_of_settings_keeps_its_target_and_its_empty_value(page, tmp_path):
    names = [f"A_SETTING_WITH_A_LONG_NAME_{n}" for n in range(12)]
    for day, value in ((1, "1"), (2, "")):
        write_run(tmp_path, day, case(target="mine"), env=dict.fromkeys(names, value))
    page.set_viewport_size({"width": 820, "height": 800})
    visit(page, report(tmp_path), "index.html")
    assert text(page, "#news li").startswith(f"settings on mine: env.{names[0]} 1 → (empty),")
    line, name = (page.locator(part).bounding_box() for part in ("#news .message", "#news b"))
    assert name["x"] + name["width"] < 820 and name["y"] < line["y"] + line["height"] / 2


def test_text_stays_text_in_every_part_of_a_case(page, tmp_path):
    said = dict.fromkeys(("message", "note", "advice", "location", "proof", "feature"), HOSTILE)
    said["message"] += " logit"
    request = RequestToRepeat(curl=HOSTILE, expected=HOSTILE, came=HOSTILE)
    red = case("fail", blame="stack", cause=HOSTILE, reproduction=request, **said)
    facts = {"stack": HOSTILE, "device_name": HOSTILE, "versions": {HOSTILE: HOSTILE}}
    write_run(tmp_path, 1, red, case("fail", model="n", message=HOSTILE), **facts)
    write_run(tmp_path, 2, red, case(model="n"), matrix=HOSTILE, **facts)
    site = report(tmp_path)
    for pattern, parts in (
        ("cases/*", ("#wrong", "#fault", "#next", "#reproduction", "#details")),
        ("failures.html", ("#failures", "#news")),
    ):
        visit(page, site, pattern)
        assert [part for part in parts if HOSTILE not in text(page, part)] == []
        assert page.locator("main img, main script").count() == 0


def test_the_plot_puts_each_step_on_its_side_of_the_limit(page, tmp_path):
    steps = {"errors": [0.0, 0.01, None, 10.0], "control": [0.01] * 4, "limits": [0.1] * 4}
    texts = {"reference_text": "one two", "device_text": "one"}
    write_run(tmp_path, 1, case("fail", detail=Detail(name="p", **steps, **texts), log="the log"))
    visit(page, report(tmp_path), "cases/*")
    over, limit, control = (
        page.locator(f".plot {part}").bounding_box() for part in (".over", ".limit", ".control")
    )
    over_y, limit_y, control_y = (box["y"] + box["height"] / 2 for box in (over, limit, control))
    assert limit_y - over_y == pytest.approx(2 * (control_y - limit_y), rel=0.05)
    assert over_y < limit_y
    assert page.locator(".plot .nan").bounding_box()["x"] < over["x"]
    assert page.locator("mark").all_text_contents() == [" two", "[ends]"]
    page.click("#log summary")
    assert "the log" in text(page, "#log pre")


@pytest.mark.parametrize("count", [4, 6000])
def test_an_explanation_names_and_marks_the_first_module_over_its_limit(page, tmp_path, count):
    errors = [0.1] * count
    errors[count // 2 : count // 2 + 2] = [10.0, None]
    run = write_run(tmp_path, 1, case("fail"))
    stored = write_explanation(run, explanation(errors=errors, summary=HOSTILE, script="a.html"))
    stored.with_name("a.html").write_text("print('é')", encoding="utf-8")
    site = report(tmp_path)
    visit(page, site, "cases/*")
    assert text(page, ".prose") == HOSTILE
    assert text(page, ".finding") == f"The first wrong module is <b>.{count // 2}"
    assert lines(page, "#layers td.over") == ["✗ 10.0×", "✗ not finite"]
    dot, limit, line = (
        page.locator(f".plot {part}").bounding_box() for part in ("circle", ".limit", ".depth")
    )
    dot_y, limit_y = (box["y"] + box["height"] / 2 for box in (dot, limit))
    assert limit_y - dot_y == pytest.approx(line["y"] + line["height"] - limit_y, rel=0.1)
    assert (dot["x"] - limit["x"]) / limit["width"] == pytest.approx(0.5 + 0.5 / count, abs=0.02)
    assert page.locator(".plot .nan").count() == 1
    assert min(site.glob("cases/*")).stat().st_size < 30_000
    (copy,) = site.glob("scripts/*.py")
    assert page.locator("#script a").first.evaluate("link => link.href") == copy.as_uri()
    with page.expect_download() as download:
        page.click("#script [download]")
    assert download.value.path().read_bytes() == copy.read_bytes()
    assert copy.read_text(encoding="utf-8") == "print('é')"


@pytest.mark.parametrize(
    ("errors", "limit", "finding"),
    [
        ([], 1, ""),
        ([0.0, 0.0], 0, "No module is over its limit"),
        ([0.0, 1e-9], 0, "The first wrong module is <b>.1"),
        ([None], 1, "The first wrong module is <b>.0"),
    ],
)
def test_an_explanation_with_little_to_draw(page, tmp_path, errors, limit, finding):
    write_explanation(write_run(tmp_path, 1, case("fail")), explanation(errors=errors, limit=limit))
    visit(page, report(tmp_path), "cases/*")
    assert (text(page, ".prose"), text(page, ".finding")) == ("It begins here.", finding)


def test_operators_are_listed_worst_first_and_summed_up_for_the_device(page, tmp_path):
    right = OperatorError(
        name="aten.add", dtype="bf16", calls=9, judged=4, noise=1, gain=0, used=0.3
    )
    wrong = {"name": HOSTILE, "noise": 1.6, "gain": 0.002, "used": 2.0, "problem": "It is high."}
    unjudged = OperatorError(name="hpu.rope", calls=5, why_not="it has no CPU version")
    operators = [right.model_copy(update=wrong), right, unjudged]
    red = case("fail", check="operators", operators=operators)
    write_run(tmp_path, 1, red, case(model="n", check="operators", operators=[right]))
    visit(page, site := report(tmp_path), "devices/*")
    assert [
        " ".join(row.split()) for row in page.locator("#operators tbody tr").all_inner_texts()
    ] == [
        f"{HOSTILE} bf16 4 of 9 1.60 +0.2% ✗ wrong in 1 cell",
        "hpu.rope 0 of 5 not judged: it has no CPU version",
        "aten.add bf16 8 of 18 1.00 0 right",
    ]
    page.click("#operators td a")
    assert page.url == min(site.glob("cases/*")).as_uri()
    assert lines(page, "#operators tbody th:visible") == [f"{HOSTILE} bf16"]
    page.click("#operators summary")
    gauge = page.locator(".gauge").first.bounding_box()["width"]
    over, under, _ = (bar.bounding_box()["width"] for bar in page.locator(".gauge > span").all())
    assert under < gauge / 2 < over


def test_an_explanation_stays_with_its_own_cell_lab_and_run(tmp_path):
    def explained():
        pages = report(tmp_path).glob("cases/*")
        return [f.name[:17] for f in pages if "It begins here." in f.read_text(encoding="utf-8")]

    run = write_run(tmp_path, 1, case("fail"), case("fail", dtype="fp16"))
    write_run(tmp_path, 1, case("fail"), lab="oslo")
    write_explanation(run, explanation(script="a.py")).with_name("a.py").write_text("")
    assert explained() == ["haifa-t-m-bf16-de"]
    write_run(tmp_path, 2, case("fail"))
    assert explained() == []
    assert list(tmp_path.glob("a site/scripts/*")) == []


@pytest.mark.parametrize("is_link", [False, True])
def test_a_script_that_is_missing_or_a_link_is_reported(tmp_path, capsys, is_link):
    run = write_run(tmp_path, 1, case("fail"))
    script = write_explanation(run, explanation(script="a.py")).with_name("a.py")
    if is_link:
        script.symlink_to(run / "run.json")
    site = report(tmp_path)
    assert "a.py: missing" in capsys.readouterr().err
    assert "a.py: missing" in (site / "index.html").read_text(encoding="utf-8")
    assert list(site.glob("scripts/*")) == []


def test_every_link_to_the_glossary_leads_to_its_anchor(fleet):
    anchors = set(re.findall(r' id="([^"]+)"', (fleet / "glossary.html").read_text("utf-8")))
    used = set()
    for page in fleet.rglob("*.html"):
        for file, anchor in re.findall(
            r'href="([^"]*glossary.html)#([^"]*)"', page.read_text("utf-8")
        ):
            assert (page.parent / file).resolve() == fleet / "glossary.html", page
            used.add(anchor)
    wanted = ("stage", "evidence", "signature", "miniature", "control", "KL")
    assert {glossary.defined(name).anchor for name in wanted} <= used <= anchors
