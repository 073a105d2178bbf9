"""Side by side ÷ serial, for `references` and for `run`, on miniatures of eight architectures.

    python -m benchmarks.speed.side_by_side

Each `references` begins with an empty store, and each `run` uses the store that it left. On a host
with two cores, where nothing runs side by side by default, it asks for `-n 2`.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.measuring import cost_of
from conformance.supervisor.cores import FEW_CORES, usable_cores

ARCHITECTURES = ("llama", "gemma2", "mixtral", "qwen2", "gpt2", "phi3", "olmo2", "gpt_neox")
TOP = """
dtypes = ["fp32", "bf16"]
checks = ["load", "decode", "generate", "chat"]
targets.cpu.device = "cpu"
"""


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ.pop("OMP_NUM_THREADS", None)  # a serial run then has all cores too
    cores, costs = usable_cores(), {}
    ways = {"serial": ["-n", "0"], "side by side": ["-n", "2"] * (cores <= FEW_CORES)}
    models = "".join(f'models.{name}.architecture = "{name}"\n' for name in ARCHITECTURES)
    for way, flags in ways.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "m.toml").write_text(TOP + models)
            for command in ("references", "run"):
                words = [sys.executable, "-m", "conformance", command, "m.toml", *flags]
                cost = cost_of(words, folder, CONFORMANCE_CACHE=f"{folder}/store")
                costs[command, way] = cost
                print(f"{f'{command}, {way}':<28}{cost}", flush=True)
    for command in ("references", "run"):
        ratio = costs[command, "side by side"].seconds / costs[command, "serial"].seconds
        print(f"{command}: side by side ÷ serial on {cores} cores is {ratio:.2f}")


if __name__ == "__main__":
    main()
