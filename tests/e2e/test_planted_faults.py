"""Every check turns red on a fault planted below transformers, and says what it saw."""

import pytest

from conformance.matrix.names import CHECKS
from tests.support.running import CPU, MINI, planted_target, run_matrix
from tests.support.stack_questions import INT4_FAULTS

# fault: (the target's settings, the red checks with their causes and words, the green checks)
FAULTS = {
    "lost_weight": ({}, {"load": ("missing-weights", "up_proj")}, []),
    "card_that_is_not_used": (
        {"device": "cuda"},
        {"placement": ("fallback", "on cpu, not on cuda"), "decode": ("fallback", "not on cuda")},
        ["load"],
    ),
    "weights_widened": ({"dtype": "bf16"}, {"placement": ("fallback", "weights are in fp32")}, []),
    "computes_in_bf16": ({}, {"placement": ("fallback", "outputs are in bf16")}, []),
    "tokenizer_drops_emoji": ({}, {"tokenizer": ("tokenizer-contract", "emoji")}, ["decode"]),
    "decode_kernel_skewed": (
        {"dtype": "bf16"},
        {"decode": ("mismatch", "logit error"), "chat": ("mismatch", "chat turn 1")},
        ["placement"],
    ),
    "overflow_at_one_step": ({"dtype": "fp16"}, {"decode": ("non-finite", "NaN")}, []),
    "coarse_argmax": ({}, {"generate": ("mismatch", "prefers its choice")}, ["decode"]),
    "eos_unseen": ({}, {"generate": ("mismatch", "after EOS")}, []),
    "wrong_past_512": ({"dtype": "bf16"}, {"long": ("mismatch", "across 512")}, ["decode"]),
    "wrong_in_long_prefill": ({}, {"long": ("mismatch", "a prompt of 552")}, []),
    "padding_attended": ({"dtype": "bf16"}, {"batch": ("mismatch", "pads")}, ["decode"]),
    "wrong_from_fifth_call": ({}, {"repeat": ("mismatch", "call 5 of 9")}, []),
    "wrong_on_a_filled_cache": ({"dtype": "bf16"}, {"cache": ("mismatch", "times the")}, []),
    "no_kernel_for_a_filled_cache": (
        {"dtype": "bf16"},
        {"cache": ("unsupported-dtype", "raised NotImplementedError")},
        [],
    ),
    "wrong_at_two_edges": (
        {"dtype": "bf16"},
        {"shapes": ("mismatch", "Wrong at prompt length 129 and at batch size 17.")},
        [],
    ),
    "sampler_slips": ({}, {"sample": ("mismatch", "outside the allowed set")}, []),
    "sampler_strays_once_in_30_million_entries": (
        {},
        {"sample": ("mismatch", "a vocabulary of 151,936")},
        [],
    ),
    "sampler_too_keen": ({}, {"sample": ("mismatch", "their distribution")}, []),
    "seed_ignored": ({}, {"sample": ("mismatch", "same seed")}, []),
    "cache_not_reordered": ({"dtype": "bf16"}, {"beam": ("mismatch", "beam")}, ["decode"]),
    "log_softmax_shifted": ({}, {"beam": ("mismatch", "the reference gives")}, []),
    "single_rows_a_little_high": (
        {"dtype": "bf16"},
        {"operators": ("mismatch", "% high")},
        ["decode"],
    ),
    "module_a_little_high": (
        {"dtype": "bf16", "env": ', PLANTED_MODULE = "model.layers.1.mlp"'},
        {"layers": ("mismatch", "model.layers.1.mlp is ")},
        ["decode", "operators"],
    ),
    "leaks": ({}, {"soak": ("leak", "Host memory")}, []),
    "wrong_from_hundredth_call": ({}, {"soak": ("mismatch", "generation 98")}, []),
}
# Their faults are planted in servers.
ON_ENGINES = {"concurrent", "rollout", "traffic", "stops", "stream", "schema"}
ON_TORCH = set(CHECKS) - ON_ENGINES
OWN_FILES = {"software", "quality", "tools"}  # whose faults are in files named after them
TOP = f"checks = {list(CHECKS)}\nlengths = [512]\n"


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    targets = "".join(planted_target(fault, **how) for fault, (how, _, _) in FAULTS.items())
    wanted = " or ".join(
        f"(test_{check} and -{fault}-)"
        for fault, (_, red, green) in FAULTS.items()
        for check in (*red, *green)
    )
    return run_matrix(tmp_path_factory.mktemp("planted"), TOP + MINI + targets, "-k", wanted)


def test_every_check_has_a_fault():
    quantised = {check for check, _ in INT4_FAULTS.values()}
    planted = {check for _, red, _ in FAULTS.values() for check in red} | quantised
    assert planted == ON_TORCH - OWN_FILES


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_turns_its_check_red(planted, fault):
    _, red, green = FAULTS[fault]
    for check, (cause, words) in red.items():
        case = planted.case(target=fault, check=check)
        assert (case["verdict"], case["cause"]) == ("fail", cause), case
        assert words in case["message"]
    for check in green:
        assert planted.not_passed(target=fault, check=check) == []


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wrong_on_a_filled_cache", "wrong_at_two_edges"])
def test_no_other_check_sees_a_fault_of_caches_or_shapes(run, fault):
    finished = run("lengths = [512]\n" + MINI + planted_target(fault, dtype="bf16"))
    assert [check for _, _, check, _ in finished.not_passed()] == list(FAULTS[fault][1])


def test_a_wrong_choice_has_each_steps_gap_for_its_plot(planted):
    detail = planted.case(target="coarse_argmax", check="generate")["detail"]
    *right, (gap, limit) = zip(detail["errors"], detail["limits"], strict=True)
    assert detail["of_choices"]
    assert gap is None or gap > limit
    assert all(gap <= limit for gap, limit in right)


def test_the_terminal_has_one_line_for_each_red_cell(planted):
    lines = [line for line in planted.output.splitlines() if line.startswith("FAIL ")]
    assert planted.status == 1
    assert len(lines) == len(FAULTS)
    (line,) = [line for line in lines if "decode_kernel_skewed" in line]
    assert "times the" in line
    assert line.endswith("matrix.toml -k '[mini-decode_kernel_skewed-bf16]'")
    assert planted.case(target="decode_kernel_skewed", check="decode")["tolerance_used"] > 1


def test_with_no_fault_every_check_is_green(run):
    others = '[models.experts]\narchitecture = "mixtral"\ndtypes = ["bf16"]\n'
    healthy = run(TOP + MINI + others + CPU, "-m", "not soak or fp32")
    assert healthy.not_passed() == []
    assert healthy.status == 0
    assert [case["gaps"] for case in healthy.cases if case["gaps"]] == []
    assert {case["check"] for case in healthy.cases} == ON_TORCH - {"weights", "quality"}
    for case in healthy.select(check="decode"):
        assert 0 < case["tolerance_used"] <= 1
        assert (case["evidence"], case["stage"]) == ("logits", "compare")
        assert case["model_digest"] and case["reference_digest"]
