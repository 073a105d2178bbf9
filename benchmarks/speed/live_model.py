"""`conformance.check(model)` against `conformance check`, for the same checks on a warm store."""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.measuring import Cost, cost_of, holds, medians

# It notes the CPU time that it has used by the call, which a user has spent anyway.
SCRIPT = """
import os, sys, transformers
source, checks, out, note = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(source).float()
open(note, "w").write(str(sum(os.times()[:4])))
import conformance
conformance.check(model, checks=checks, out=out).raise_for_failure()
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id or a folder; it is judged on the CPU, in fp32")
    parser.add_argument("--checks", default="load,placement,decode,generate,batch")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    runs, calls_alone = itertools.count(), []
    with tempfile.TemporaryDirectory() as scratch:

        def command() -> Cost:
            words = [sys.executable, "-m", "conformance", "check", options.model]
            words += ["--device", "cpu", "--dtype", "fp32", "--out", f"{scratch}/{next(runs)}"]
            return cost_of([*words, "-m", options.checks.replace(",", " or ")], os.getcwd())

        def script() -> Cost:
            note, out = Path(scratch, "note"), f"{scratch}/{next(runs)}"
            words = [sys.executable, "-c", SCRIPT, options.model, options.checks, out, note]
            cost = cost_of(words, os.getcwd())
            calls_alone.append(cost.cpu_seconds - float(note.read_text()))
            return cost

        command()  # fills the store
        rivals = {"conformance check": command, "import, load and call": script}
        usual, whole = medians(rivals, options.rounds).values()
    call, script_too = statistics.median(calls_alone), whole.cpu_seconds
    print(f"the whole script ÷ the command, in CPU time: {script_too / usual.cpu_seconds:.2f}")
    is_met = holds("the call ÷ the command, in CPU time", call / usual.cpu_seconds, most=1)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
