"""The pages of cases and the lists of failures, as Chromium shows them from a folder."""

import shlex

import pytest

from conformance.results.case import Detail
from conformance.results.explanations import write_explanation
from conformance.results.inner_errors import OperatorError
from tests.support.pages import report, text, visit
from tests.support.run_folders import HOSTILE, case, explanation, write_run

GEMMA = ("gemma2-1-mini", "hpu-lazy", "bf16")


def test_the_overview_leads_from_what_broke_to_its_cause(page, site):
    visit(page, site, "index.html")
    assert text(page, "h1") == "✗ 30 red cases on 2 of 5 targets; 30 newly red"
    news = [" ".join(line.split()) for line in page.locator("#news li").all_inner_texts()]
    assert news[0].startswith("✗ mismatch 28 cases in 4 cells on hpu-lazy new")
    assert "on arc new flaky" in news[1]
    assert news[2] == "versions driver 1.21.2 → 1.22.0 on hpu-lazy, hpu-eager"
    assert news[3].startswith("fixed 2 cases in 2 cells on h100")

    page.click("#news li a")
    assert "cause mismatch blame device: the device, its driver" in text(page, "#diagnosis")
    assert [shlex.split(line) for line in page.locator(".command").all_inner_texts()] == [
        ["conformance", "run", "nightly.toml", "-k", "[gemma2-1-mini-hpu-lazy-bf16]"],
        ["conformance", "explain", str(max(site.parent.glob("2026*"))), *GEMMA],
    ]
    assert "last passed 2026-03-07 02:00 UTC" in text(page, "#history")
    assert "changed since driver 1.21.2 → 1.22.0" in text(page, "#history")
    assert page.locator("mark").all_inner_texts() == ["hills", "north"]


def test_the_plot_puts_each_step_on_its_side_of_the_limit(page, tmp_path):
    steps = {"errors": [0.0, 0.01, None, 10.0], "control": [0.01] * 4, "limits": [0.1] * 4}
    texts = {"reference_text": "one two", "device_text": "one"}
    write_run(tmp_path, 1, case("fail", detail=Detail(name="p", **steps, **texts), log="the log"))
    visit(page, report(tmp_path), "cases/*")
    over, limit, control = (
        page.locator(f".plot {part}").bounding_box() for part in ("circle", ".limit", ".control")
    )
    over_y, limit_y, control_y = (box["y"] + box["height"] / 2 for box in (over, limit, control))
    assert limit_y - over_y == pytest.approx(2 * (control_y - limit_y), rel=0.05)
    assert over_y < limit_y
    assert page.locator(".plot .nan").bounding_box()["x"] < over["x"]
    assert page.locator("mark").all_text_contents() == [" two", "[ends]"]
    assert "the log" in text(page, "#log")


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
    assert text(page, ".finding") == f"● First over its limit: <b>.{count // 2} in decode, 10.0×"
    dot, limit, line = (
        page.locator(f".plot {part}").bounding_box() for part in ("circle", ".limit", ".depth")
    )
    dot_y, limit_y = (box["y"] + box["height"] / 2 for box in (dot, limit))
    assert limit_y - dot_y == pytest.approx(line["y"] + line["height"] - limit_y, rel=0.1)
    assert (dot["x"] - limit["x"]) / limit["width"] == pytest.approx(0.5 + 0.5 / count, abs=0.02)
    assert page.locator(".plot .nan").count() == 1
    assert min(site.glob("cases/*")).stat().st_size < 30_000
    (copy,) = site.glob("scripts/*.py")
    assert page.locator("#explanation a").first.evaluate("link => link.href") == copy.as_uri()
    with page.expect_download() as download:
        page.click("#explanation [download]")
    assert download.value.path().read_bytes() == copy.read_bytes()
    assert copy.read_text(encoding="utf-8") == "print('é')"


@pytest.mark.parametrize(
    ("errors", "limit", "finding"),
    [
        ([], 1, ""),
        ([0.0, 0.0], 0, "No module is over its limit."),
        ([0.0, 1e-9], 0, "● First over its limit: <b>.1 in decode, ∞"),
        ([None], 1, "● First over its limit: <b>.0 in decode, not finite"),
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
    page.click("#operators a")
    assert page.url == min(site.glob("cases/*")).as_uri()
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
