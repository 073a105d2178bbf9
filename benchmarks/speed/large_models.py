"""References of models with billions of parameters, on checkpoints with seeded weights.

`1b` compares streamed and whole references. `7b` runs `decode` and `chat` of a bf16 cell on the CPU
with CONFORMANCE_MEMORY=2GB, and needs 30 GB of disk. Linux only.
"""

import argparse
import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.speed.measuring import holds

SIZES = {  # of Llama 3.2 1B, and of Mistral 7B
    "1b": "hidden_size = 2048, intermediate_size = 8192, num_hidden_layers = 16, head_dim = 64, "
    "vocab_size = 128256, tie_word_embeddings = true",
    "7b": "hidden_size = 4096, intermediate_size = 14336, num_hidden_layers = 32, head_dim = 128",
}
MATRIX = """
dtypes = ["bf16"]
checks = [{checks}]
targets.cpu.device = "cpu"

[models.llama]
architecture = "llama"
miniature = "wide"
config = {{ num_key_value_heads = 8, {sizes} }}
"""


def private_bytes(process: psutil.Process) -> int:
    """Its memory that no file backs, and which the system therefore cannot take back."""
    with contextlib.suppress(OSError):
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(found[1]) << 10
    return 0


def measured(*arguments: str, **variables: str) -> tuple[float, float]:
    """The command's seconds, and the peak of all its processes' private memory in GB."""
    started, peak = time.monotonic(), 0
    command = [sys.executable, "-m", "conformance", *arguments]
    with psutil.Popen(command, env={**os.environ, **variables}) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(map(private_bytes, family)))
            time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    seconds = time.monotonic() - started
    print(f"== {arguments[0]} {variables or ''}: {seconds:.0f} s, {peak / 1e9:.2f} GB", flush=True)
    return seconds, peak / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    size, numbers = parser.parse_args().size, itertools.count()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CONFORMANCE_CACHE"] = str(cache := Path(scratch, "cache"))

        def matrix(checks: str) -> str:
            file = Path(scratch, f"{next(numbers)}.toml")
            file.write_text(MATRIX.format(checks=checks, sizes=SIZES[size]))
            return str(file)

        measured("references", matrix('"load"'))  # writes the checkpoint
        both = matrix('"decode", "chat"')
        measured("doctor", both, CONFORMANCE_MEMORY="2GB")
        seconds, gigabytes = measured("references", both, CONFORMANCE_MEMORY="2GB")
        met = [holds("peak private GB of the reference and its control", gigabytes, most=2)]
        if size == "1b":
            (cache / "references").rename(cache / "streamed")
            whole, _ = measured("references", both)
            met.append(holds("streamed ÷ whole", seconds / whole, most=1.2))
        else:
            measured("run", both, "--out", f"{scratch}/run")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
