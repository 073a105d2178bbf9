"""A quantised cell's KL in the verdict, the support matrix and the history."""

import re

import pytest

from conformance.quickstart.verdict import verdict_of
from conformance.results.folder import read_run
from conformance.results.quality import Quality
from tests.support.run_folders import case, write_run
from tests.unit.test_support_matrix import report

SPLIT = Quality(
    positions=1024,
    kl_interval=(0.17, 0.21),
    kl_p99=1.3,
    file_kl=0.18,
    added_kl=0.0021,
    added_kl_limit=0.0084,
)


def measured(verdict="pass", kl=0.19, quality=SPLIT, **more):
    figures = {"kl": kl, "top1_agreement": 0.742, "quality": quality}
    return case(verdict, dtype="int4", check="quality", **figures, **more)


def text_of(site, pattern):
    pages = " ".join(page.read_text("utf-8") for page in sorted(site.glob(pattern)))
    return " ".join(re.sub(r"<style.*?</style>|<[^>]*>", " ", pages, flags=re.S).split())


@pytest.mark.parametrize("verdict", ["pass", "fail"])
def test_the_verdict_has_the_kl_in_its_one_line(tmp_path, verdict):
    line = verdict_of(read_run(write_run(tmp_path, 1, measured(verdict)))).plain
    assert line.startswith(verdict.upper())
    assert line.endswith(". Against the float model, int4 has KL 0.19, same top token 74.2%.")
    assert "\n" not in line


def test_the_support_matrix_has_the_figures_and_names_a_lower_bound(tmp_path):
    bound = Quality(positions=1024, is_lower_bound=True)
    others = measured(target="u", quality=bound), measured(target="v", kl=None, quality=None)
    write_run(tmp_path, 1, case(), measured(), *others)
    rows, markdown = report(tmp_path)
    assert rows[1][3:6] == [
        "bf16, int4 (KL 0.19; same top token 74.2%)",
        "int4 (KL at least 0.19; same top token 74.2%)",
        "int4 (same top token 74.2%)",
    ]
    assert "✓&nbsp;`int4` (KL 0.19, same top token 74.2%)" in markdown
    assert "✓ int4 KL at least 0.19" in text_of(tmp_path / "site", "index.html")


def test_the_history_has_each_nights_kl(tmp_path):
    write_run(tmp_path, 1, case())  # before the check existed
    write_run(tmp_path, 2, case(), measured(kl=0.11))
    write_run(tmp_path, 3, case(), measured("fail"))
    report(tmp_path)
    row = "m int4 0.19 0.11 to 0.19 0.17 to 0.21 1.3 74.2% 0.18 0.0021 0.0084"
    for pages in ("targets/*", "cases/*"):
        assert row in text_of(tmp_path / "site", pages)
    assert "KL 0.11, same top token" in text_of(tmp_path / "site", "nights/*")


def test_a_cell_that_no_longer_loads_keeps_its_last_kl(tmp_path):
    write_run(tmp_path, 1, measured(kl=0.11))
    write_run(tmp_path, 2, case("error", dtype="int4", check="quality"))
    report(tmp_path)
    assert "On 2026-01-01 02:00 UTC it had KL 0.11" in text_of(tmp_path / "site", "targets/*")


def test_a_run_with_no_quantised_cell_says_nothing_of_it(tmp_path):
    write_run(tmp_path, 1, case())
    assert "KL" not in report(tmp_path)[1] + text_of(tmp_path / "site", "**/[!g]*.html")
