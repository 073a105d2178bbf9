"""A browser, and the made-up sites that the tests of pages share and leave unchanged."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from benchmarks.made_up_runs import write_fleet, write_nights
from conformance.results.explanations import write_explanation
from tests.support.pages import report
from tests.support.run_folders import explanation


@pytest.fixture(scope="module")
def browser():
    """One for each module: while it is open, no other test can start an event loop."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """Fails its test on a script's error, a dialog, or a request for anything but a file."""
    page, troubles = browser.new_page(), []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda it: it.url.startswith("file:") or troubles.append(it.url))
    yield page
    page.close()
    assert troubles == []


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    runs = tmp_path_factory.mktemp("nights")
    write_nights(runs, nights=8, cases=800)
    write_explanation(
        max(runs.iterdir()),
        explanation("gemma2-1-mini", "hpu-lazy", "bf16", errors=[0.5, 2.0, None]),
    )
    return report(runs)


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    write_fleet(runs := tmp_path_factory.mktemp("fleet"), nights=8)
    return report(runs)
