"""Planted faults caught and false alarms, on the real llama-server with SmolLM2.

    python -m benchmarks.servers.faults OUT [faults] [healthy] [miniatures]

LLAMA_SERVER names the server. A second call with the same OUT goes on where the first ended.
A fault is given only the checks that could see it, which saves time and can only lower the rate.
"""

import sys
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.common import table
from benchmarks.servers import wrong_answers as wrong
from benchmarks.servers.gguf_files import edit, quantise, write_gguf
from benchmarks.servers.perplexity import llama_perplexity
from benchmarks.servers.proxy import Fault
from benchmarks.servers.trials import DTYPES, Trial, results_of, run_trial
from conformance.worker.checkpoints.hub import fetch
from tests.support.llama import tiny_checkpoint, tiny_gguf

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCORES = ("weights", "decode", "long", "quality", "rollout")
REPLIES = ("decode", "rollout")
SAMPLER = ("sample",)
ALL = (*SCORES, *SAMPLER, "generate", "repeat", "shapes", "concurrent")


def _flags(name, kind, flags, checks=SCORES):
    return Trial(name, kind, checks, tuple(flags.split()))


def _tensor(name, kind, tensor, change):
    return Trial(name, kind, SCORES, edit={"tensors": {f"{tensor}.weight": change}})


def _with_a_zero_row(data):
    data[100] = 0
    return data


FAULTS = [
    _flags("RoPE base 3% too large", "F16", "--rope-freq-base 103000"),
    _flags("RoPE base 20% too small", "Q8_0", "--rope-freq-base 80000"),
    _flags("RoPE base of Llama 2", "Q4_K_M", "--rope-freq-base 10000"),
    _flags("RoPE scale 0.95", "Q4_0", "--rope-freq-scale 0.95"),
    _flags("8-bit keys, undeclared", "F16", "-ctk q8_0"),
    _flags("5-bit keys, undeclared", "Q8_0", "-ctk q5_0"),
    _flags(
        "norm epsilon 0.001",
        "Q4_K_M",
        "--override-kv llama.attention.layer_norm_rms_epsilon=float:0.001",
    ),
    _flags("YaRN turned on", "Q4_0", "--rope-scaling yarn --rope-scale 2 --yarn-orig-ctx 4096"),
    Trial("a bias of 1 for ' the'", "Q8_0", REPLIES, fault=wrong.Biased),
    _flags("no min_p stage", "F16", "--samplers penalties;top_k;top_p;temperature", SAMPLER),
    Trial(
        "RoPE base 5% off in the file",
        "Q4_0",
        SCORES,
        edit={"metadata": {"llama.rope.freq_base": 95000.0}},
    ),
    _tensor("heads out of order", "Q8_0", "blk.7.attn_v", lambda data: np.roll(data, 64, 0)),
    _tensor("a row of zeros", "Q4_K_M", "blk.12.ffn_down", _with_a_zero_row),
    _tensor("one norm 2% too large", "F16", "blk.20.ffn_norm", lambda data: data * 1.02),
    Trial("one wrong token in 1,000", "Q4_0", REPLIES, fault=wrong.WrongToken),
    Trial("one token in 500 is the second best", "F16", REPLIES, fault=wrong.SecondBestToken),
    Trial("a token lost after the 16th", "Q4_K_M", REPLIES, fault=wrong.LosesAPromptToken),
    Trial("a token repeated at position 256", "Q8_0", REPLIES, fault=wrong.RepeatsALateToken),
    Trial("a token handed to the next request", "Q4_0", REPLIES, fault=wrong.HandsOnAToken),
    Trial("wrong cache rows in long prompts", "Q4_K_M", SCORES, fault=wrong.WrongRowInLongPrompts),
    Trial("top_p ignored", "Q4_0", SAMPLER, fault=wrong.sampling_with("top_p", lambda _: 1.0)),
    Trial("one stray in 200 sampled tokens", "Q4_K_M", SAMPLER, fault=wrong.Stray),
    Trial(
        "temperature applied twice",
        "Q8_0",
        SAMPLER,
        fault=wrong.sampling_with("temperature", lambda value: value**2),
    ),
    Trial(
        "top_k one too large",
        "F16",
        SAMPLER,
        fault=wrong.sampling_with("top_k", lambda value: value and value + 1),
    ),
]
HEALTHY = [_flags("four slots", kind, "", ALL) for kind in DTYPES]
HEALTHY_MINIATURES = [
    _flags(f"a miniature with {flags}", kind, flags, ALL)
    for flags in ("-ub 48", "--parallel 16 -c 16384", "--no-repack", "--parallel 1")
    for kind in DTYPES
]


def main(out, *parts):
    out, checkpoint = Path(out).absolute(), Path(fetch(SOURCE, None, weights=True))
    out.mkdir(parents=True, exist_ok=True)

    @cache
    def file_of(kind):
        if (file := out / f"{kind}.gguf").exists():
            return file
        return (
            write_gguf(checkpoint, file) if kind == "F16" else quantise(file_of("F16"), file, kind)
        )

    def healthy(trial):
        return run_trial(trial, checkpoint, file_of(trial.kind), out)

    def healthy_miniature(trial):
        return run_trial(trial, tiny_checkpoint(), tiny_gguf(trial.kind), out)

    def faulty(trial):
        file = file_of(trial.kind)
        file = edit(file, out / "edited.gguf", **trial.edit) if trial.edit else file
        result = run_trial(trial, checkpoint, file, out, "-x")
        # llama-perplexity has no server and no sampler, so it cannot show the other faults.
        if trial.fault is Fault and trial.checks != SAMPLER:
            result.peer = str(llama_perplexity(file_of("F16"), file, *trial.flags))
        return result

    if not parts or "faults" in parts:
        results = results_of(FAULTS, out / "faults.jsonl", faulty)
        rows = [
            [each.name, each.kind, ", ".join(each.failed) or "**missed**", each.peer or "–"]
            for each in results
        ]
        for kind in DTYPES:
            rows.append(["none", kind, "", str(llama_perplexity(file_of("F16"), file_of(kind)))])
        print(table([["fault", "file", "caught by", "llama-perplexity's KL"], *rows]))
        print(f"Caught: {sum(bool(each.failed) for each in results)} of {len(results)}.")
    for part, trials, run in (
        ("healthy", HEALTHY, healthy),
        ("miniatures", HEALTHY_MINIATURES, healthy_miniature),
    ):
        if not parts or part in parts:
            results = results_of(trials, out / f"{part}.jsonl", run)
            alarms = sum(bool(each.failed or each.unjudged) for each in results)
            used = max(each.tolerance_used for each in results)
            print(f"{part}: {alarms} of {len(results)} red; most tolerance used: {used:.2f}")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
