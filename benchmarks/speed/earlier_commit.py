"""A run of this checkout against the same run of an earlier commit, on the same machine."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed.measuring import Cost, cost_of, holds, medians

CHECKOUT = Path(__file__).parents[2]


def unpacked(commit: str, scratch: str) -> str:
    archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
    Path(folder := f"{scratch}/earlier").mkdir()
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, usage="%(prog)s [options] MATRIX [arguments of `conformance run`]"
    )
    parser.add_argument("--commit", default="f8523df")
    parser.add_argument("--cold", action="store_true", help="with an empty store")
    parser.add_argument("--rounds", type=int, default=1)
    options, arguments = parser.parse_known_args()
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as scratch:
        earlier = unpacked(options.commit, scratch)

        def run(folder: str) -> Cost:
            out = f"{scratch}/{next(numbers)}"
            command = [sys.executable, "-m", "conformance", "run", *arguments, "--out", out]
            cache = f"{out}-cache" if options.cold else f"{scratch}/cache"
            return cost_of(command, folder, CONFORMANCE_CACHE=cache)

        rivals = {options.commit: partial(run, earlier), "now": partial(run, str(CHECKOUT))}
        for rival in () if options.cold else rivals.values():
            rival()
        then, now = medians(rivals, options.rounds).values()
    aim = 0.5 if options.cold else 0.6
    return 0 if holds(f"now ÷ {options.commit}", now.seconds / then.seconds, most=aim) else 1


if __name__ == "__main__":
    sys.exit(main())
