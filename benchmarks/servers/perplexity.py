"""Hold the KL of `quality` against `llama-perplexity --kl-divergence`, on the same positions.

    python -m benchmarks.servers.perplexity CHECKPOINT F16.gguf QUANTISED.gguf...

LLAMA_SERVER names llama.cpp's server; llama-perplexity lies beside it.
"""

import functools
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.servers.gguf_files import llama_program
from conformance import shipped
from conformance.checks.test_quality import PASSAGE, POSITIONS
from tests.support.llama import llama_server
from tests.support.running import run_matrix

_CHUNKS = math.ceil(POSITIONS / (PASSAGE - 1 - PASSAGE // 2))
_HEADER_BYTES = 20  # of a file of logits: its name, and the sizes of a chunk, a row and the text


class Divergence(NamedTuple):
    """A mean KL with its 95% interval, and the share of positions with the same best token."""

    kl: float
    interval: tuple[float, float]
    top1_agreement: float

    def agrees_with(self, other: "Divergence") -> bool:
        return self.interval[0] <= other.interval[1] and other.interval[0] <= self.interval[1]

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.kl:.4f} ({low:.4f} to {high:.4f}), {self.top1_agreement:.1%}"


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="perplexity-")


def _perplexity(file, *flags):
    command = [llama_program("llama-perplexity"), "-m", file, "--threads", 1, "--no-warmup"]
    # It can exit before it has written its last lines, so the chunk that we read is not the last.
    command += ["-c", PASSAGE, "-b", PASSAGE, "--chunks", _CHUNKS + 1]
    command += ["--flash-attn", "off", *flags]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"llama-perplexity failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


@functools.cache
def base_logits(parent):
    """The file of the float parent's logits, which is written once."""
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    (folder / "text").write_text(shipped.fixture("quality")["text"], encoding="utf-8")
    _perplexity(parent, "-f", folder / "text", "--kl-divergence-base", folder / "logits")
    return folder / "logits"


def scored_ids(parent):
    """The tokens of the chunks that llama-perplexity scores."""
    ids = np.fromfile(base_logits(parent), "<i4", _CHUNKS * PASSAGE, offset=_HEADER_BYTES)
    return ids.tolist()


def llama_perplexity(parent, file, *flags):
    """What llama-perplexity measures of `file`, run with `flags`, against the GGUF `parent`.

    Its own interval takes the tokens for independent, so it is narrower than ours.
    """
    said = _perplexity(file, "--kl-divergence-base", base_logits(parent), "--kl-divergence", *flags)
    # A chunk's row has the means so far: perplexity, its ratio, KL, Δp and the same top token.
    row = re.search(rf"^ *{_CHUNKS} (.*%)$", said, re.M)
    if not row:
        raise RuntimeError(f"llama-perplexity gave no KL:\n{said[-2000:]}")
    pairs = re.findall(r"(\S+) ± *(\S+)", row[1])
    kl, error, same = map(float, (*pairs[2], pairs[4][0]))
    return Divergence(kl, (kl - 1.96 * error, kl + 1.96 * error), same / 100)


def quality_case(checkpoint, file, *flags):
    """The case of `quality` on a llama-server that serves `file`."""
    dtype = "int8" if "Q8" in Path(file).name.upper() else "int4"
    with llama_server(file, *flags) as url:
        matrix = f"""checks = ["quality"]
            [models.model]
            source = '{checkpoint}'
            artifact = '{Path(file).absolute()}'
            [targets.llama]
            device = "cpu"
            stack = "openai"
            dtypes = ["{dtype}"]
            options = {{ url = "{url}" }}"""
        return run_matrix(Path(tempfile.mkdtemp(dir=_scratch().name)), matrix).case()


def divergence_of(case):
    return Divergence(case["kl"], tuple(case["quality"]["kl_interval"]), case["top1_agreement"])


def main(checkpoint, parent, *files):
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(checkpoint)(shipped.fixture("quality")["text"]).input_ids
    if ids[: _CHUNKS * PASSAGE] != scored_ids(parent):
        sys.exit("The two tokenizers cut the text differently, so the KLs cannot be compared.")
    checkpoint = Path(checkpoint).absolute() if Path(checkpoint).is_dir() else checkpoint
    agree = []
    for file in files:
        case = quality_case(checkpoint, file)
        print(f"{Path(file).name}: {case['verdict']} in {case['seconds']:.0f} s. {case['message']}")
        ours, theirs = divergence_of(case), llama_perplexity(parent, file)
        agree.append(ours.agrees_with(theirs))
        print(f"  quality           {ours}\n  llama-perplexity  {theirs}", flush=True)
    return int(not all(agree))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[3:] else __doc__)
