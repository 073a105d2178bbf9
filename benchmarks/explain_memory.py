"""The peak memory of `conformance explain` over that of the run, on a shallow and a deep model.

Both hold the model and its KV cache, which grow with depth. What explain adds must not.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

DEPTHS = (4, 40)
STACK = """
class Stack:
    def place(self, model, dtype):
        model.model.layers[1].mlp.down_proj.weight.data *= 1.5
        return model
"""
MATRIX = """
dtypes = ["fp32"]
checks = ["long"]
lengths = [256]
[models.deep]
architecture = "llama"
config = {{ num_hidden_layers = {depth} }}
[targets.faulty]
device = "cpu"
stack = "faulty.py:Stack"
"""


def peak_megabytes(folder: str, *arguments: str) -> tuple[float, float]:
    """Of the controller and of its largest worker, until the modules have been compared."""
    command = [sys.executable, "-m", "conformance", *arguments]
    log, controller, worker = Path(folder, "log"), 0, 0
    with log.open("w") as output:
        cache = {"CONFORMANCE_CACHE": str(Path(folder, "cache"))}
        process = psutil.Popen(command, cwd=folder, stdout=output, env={**os.environ, **cache})
    while process.poll() is None and "shortest prompt" not in log.read_text():
        try:
            controller = max(controller, process.memory_info().rss)
            worker = max([worker, *(each.memory_info().rss for each in process.children(True))])
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.02)
    if process.poll() is None:
        process.terminate()
    process.wait()
    return controller / 1e6, worker / 1e6


def main() -> None:
    for depth in DEPTHS:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "faulty.py").write_text(STACK)
            Path(folder, "m.toml").write_text(MATRIX.format(depth=depth))
            run = peak_megabytes(folder, "run", "m.toml", "--out", "run")
            explain = peak_megabytes(folder, "explain", "run", "deep", "faulty", "fp32")
        print(
            f"{depth} layers: controller {explain[0]:.0f} MB, {explain[0] / run[0]:.2f} of the "
            f"run's; largest worker {explain[1]:.0f} MB, {explain[1] / run[1]:.2f} of the run's"
        )


if __name__ == "__main__":
    main()
