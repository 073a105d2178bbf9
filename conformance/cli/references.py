"""`conformance references`: fill the store with no device, list it, or prune it."""

import argparse
import math
import signal
import sys
from datetime import datetime, timezone

from conformance.cli import UsageError, read_named

HELP = "fill the reference store with no device, list it, or prune it"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Computes the matrix's miniatures, references and controls into CONFORMANCE_CACHE. A copy "
        "of that folder serves `conformance run MATRIX --conformance-references=require`."
    )
    one = parser.add_mutually_exclusive_group(required=True)
    one.add_argument("matrix", metavar="MATRIX", nargs="?", help="a file or a shipped name")
    one.add_argument("--list", action="store_true", help="show each entry's size and last use")
    one.add_argument("--prune", metavar="DAYS", type=_days, help="delete entries unused for DAYS")
    parser.add_argument(
        "--accept",
        action="store_true",
        help="take today's software as the trusted answer of `software`, and say what changed",
    )
    parser.add_argument(
        "-n",
        dest="processes",
        metavar="N",
        type=_count,
        help="work on N models at once (default: as many as the cores and the memory allow)",
    )


def execute(options: argparse.Namespace) -> int:
    if options.accept and not options.matrix:
        raise UsageError("--accept needs the MATRIX whose answers are to be trusted.")
    if options.list:
        return _list()
    if options.prune is not None:
        return _prune(options.prune)
    return _fill(options.matrix, options.accept, options.processes)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of models; give one like 4.")
    return int(text)


def _days(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of days; give 0 or more, like 30.")


def _list() -> int:
    from conformance.references.store import cache_folder
    from conformance.references.upkeep import contents
    from conformance.results.wording.text import one_line

    found = contents(cache_folder())
    if found:
        print(f"{'last use (UTC)':<16}  {'size':>9}  {'key':<12}  what")
    for kept in found:
        when = datetime.fromtimestamp(kept.last_use, timezone.utc)
        size, key = _size(kept.size), kept.path.name[:12]
        print(f"{when:%Y-%m-%d %H:%M}  {size:>9}  {key:<12}  {one_line(kept.label)}")
    print(f"Total: {_total([kept.size for kept in found])}, in {cache_folder()}")
    return 0


def _prune(days: float) -> int:
    from conformance.references.store import cache_folder
    from conformance.references.upkeep import contents, unused_for

    cache, dropped, failures = cache_folder(), [], []
    for kept in unused_for(cache, days):
        try:
            kept.drop()
            dropped.append(kept.size)
        except OSError as error:
            failures.append(f"{kept.path} ({error.strerror})")
    left = _total([kept.size for kept in contents(cache)])
    print(f"Dropped {_total(dropped)}. Kept {left}, in {cache}")
    if failures:
        problem = f"{len(failures):,} could not be dropped, such as {failures[0]}"
        print(f"ERROR: {problem}: make the cache writable.", file=sys.stderr)
    return 1 if failures else 0


def _total(sizes: list[int]) -> str:
    from conformance.results.wording.phrases import counted

    return f"{counted(len(sizes), 'entry', 'entries')}, {_size(sum(sizes))}"


def _size(size: int) -> str:
    unit, factor = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / factor:,.1f} {unit}"


def _fill(name: str, accept: bool, processes: int | None) -> int:
    from conformance.references.filling import fill

    matrix = read_named(name)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return 0 if fill(matrix, lambda line: print(line, flush=True), accept, processes) else 1
    except KeyboardInterrupt:
        print("Interrupted; what was computed is in the store.")
        return 2
