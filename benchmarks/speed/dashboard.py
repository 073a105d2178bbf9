"""Draw 30 nights of 10,000 cases against a tenth as many, and open the overview in Chromium."""

import argparse
import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.made_up_runs import write_nights
from benchmarks.speed.measuring import Cost, cost_of, holds, medians

NIGHTS, FEW, MANY = 30, 1_000, 10_000
PARSE = """
import json, pathlib, sys
for file in pathlib.Path(sys.argv[1]).glob("*/*.json*"):
    for line in file.open(encoding="utf-8"):
        json.loads(line)
"""


def draw(folder: str, runs: str) -> Cost:
    shutil.rmtree(Path(folder, f"site-{runs}"), ignore_errors=True)
    command = [sys.executable, "-m", "conformance", "report", runs, "--out", f"site-{runs}"]
    return cost_of(command, folder)


def seconds_to_open(pages: list[Path], chromium: str, rounds: int) -> list[float]:
    """Until the first paint with content or the end of loading, whichever is later."""
    from playwright.sync_api import sync_playwright

    painted = "performance.getEntriesByName('first-contentful-paint')[0]?.startTime"
    loaded = "performance.getEntriesByType('navigation')[0].loadEventEnd"
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)

        def once(file: Path) -> float:
            with browser.new_page() as page:
                page.goto(file.as_uri())
                while page.evaluate(painted) is None:
                    page.wait_for_timeout(20)
                return page.evaluate(f"Math.max({painted}, {loaded})") / 1000

        taken = [[once(file) for file in pages] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*taken, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        parser.error("needs chromium on PATH")
    with tempfile.TemporaryDirectory() as folder:
        for name, nights, cases in (
            ("least", 1, 100),
            ("few", NIGHTS, FEW),
            ("many", NIGHTS, MANY),
        ):
            write_nights(Path(folder, name), nights, cases)
        rivals = {
            "draw 1 night of 100": partial(draw, folder, "least"),
            f"draw {NIGHTS} nights of {FEW:,}": partial(draw, folder, "few"),
            f"draw {NIGHTS} nights of {MANY:,}": partial(draw, folder, "many"),
            "only parse those with json": partial(
                cost_of, [sys.executable, "-c", PARSE, "many"], folder
            ),
        }
        least, few, many, parsed = medians(rivals, rounds).values()
        site = Path(folder, "site-many")
        largest = max(site.rglob("*.html"), key=lambda file: file.stat().st_size)
        pages = [Path(folder, "site-least", "index.html"), site / "index.html", largest]
        opened = seconds_to_open(pages, chromium, 5)
        for file, seconds in zip(pages, opened, strict=True):
            name = str(file.relative_to(folder))
            print(f"open {name:<47}{seconds:7.2f} s  {file.stat().st_size / 1e3:6.0f} kB")
    net = (many.cpu_seconds - least.cpu_seconds) / (few.cpu_seconds - least.cpu_seconds)
    print(
        f"{'drawing ÷ only parsing, in CPU time':<52}{many.cpu_seconds / parsed.cpu_seconds:7.2f}"
    )
    met = [
        holds("drawing, seconds", many.seconds, most=30),
        holds("drawing, MB", many.megabytes, most=1000),
        holds("ten times the cases: CPU time", many.cpu_seconds / few.cpu_seconds, most=12),
        holds("  less the cost of starting", net, most=12),
        holds("ten times the cases: memory", many.megabytes / few.megabytes, most=12),
        holds("opening the overview ÷ that of 100 cases", opened[1] / opened[0], most=2),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
