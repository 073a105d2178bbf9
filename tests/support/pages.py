"""Draw a site and read its pages. The browser's fixtures are in tests/e2e/conftest.py."""

from conformance.cli import main


def report(runs, site=None):
    site = site or runs / "a site"
    assert main(["report", str(runs), "--out", str(site)]) == 0
    return site


def visit(page, site, pattern):
    page.goto(min(site.glob(pattern)).as_uri())


def text(page, selector):
    return " ".join(" ".join(page.locator(selector).all_inner_texts()).split())


def models_shown(page):
    """In the grid that has the filters."""
    names = page.locator(".filters + .scroll tbody th:visible").all_inner_texts()
    return [name.split()[0] for name in names]
