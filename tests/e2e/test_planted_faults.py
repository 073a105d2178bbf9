"""Every check turns red on a fault planted below transformers, and says what it saw."""

import pytest

from conformance.matrix.names import CHECKS
from tests.support.fault_table import FAULTS
from tests.support.running import CPU, MINI, planted_target, run_matrix
from tests.support.stack_questions import INT4_FAULTS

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
