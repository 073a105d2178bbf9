"""What is asked of every stack: healthy cells green, three faults red at int4, and a script."""

import sys

import pytest

from conformance.worker.protocol.dtypes import FLOAT_DTYPES
from tests.support.running import COMMAND, MINI, execute, planted_target, run_matrix

INSIDE = ("operators", "layers")
_OUTSIDE = ("load", "placement", "weights", "decode", "generate", "chat", "quality")
CHECKS = f"checks = {[*_OUTSIDE, *INSIDE]}\n"
# fault: (the check that must see it, words of its message)
INT4_FAULTS = {
    "layer_skipped": ("decode", "times the"),
    "scales_doubled": ("weights", "times as far as rounding"),
    "position_off_by_one": ("decode", "times the"),
}


def target(name, stack, dtypes, device="cpu", keys=""):
    table = f'device = "{device}"\nstack = "{stack}"\ndtypes = {dtypes}\n{keys}'
    return f"\n[targets.{name}]\n{table}\n"


def assert_healthy(run, dtype, target="healthy", model="mini", hides=()):
    """`hides` are the checks of `INSIDE` that this stack skips."""
    cell = {"model": model, "target": target, "dtype": dtype}
    assert [each for each in run.not_passed(**cell) if each[2] not in hides] == []
    for check in INSIDE:
        case = run.case(**cell, check=check)
        assert case["verdict"] == ("skip" if check in hides else "pass")
        print(f"{target} {dtype} {check}: {case['tolerance_used']}; {case['message']}")
    decode = run.case(model=model, target=target, dtype=dtype, check="decode")
    assert decode["evidence"] == "logits"
    print(f"{target} {dtype}: {decode['scheme']}; decode uses {decode['tolerance_used']:.2f}")
    if dtype not in FLOAT_DTYPES:
        quality = run.case(**cell, check="quality")
        assert 0 < quality["quality"]["file_kl"] < 2 * quality["kl"], quality
        print(f"{target} {dtype} quality: {quality['tolerance_used']:.2f}; {quality['message']}")
    return decode


def assert_green(run, *passing, **cell):
    """No case is red, and those checks are not skipped."""
    cases = run.select(**cell)
    assert [(c["check"], c["message"]) for c in cases if c["verdict"] not in ("pass", "skip")] == []
    assert [c for c in passing if run.case(**cell, check=c)["verdict"] != "pass"] == []
    decode = run.case(**cell, check="decode")
    used = {c["check"]: round(c["tolerance_used"], 2) for c in cases if c["tolerance_used"]}
    print(f"{decode['dtype']}: {decode['scheme']}, {decode['evidence']}; {used}")


def assert_caught_at_int4(folder, stack, fault, model=MINI):
    check, words = INT4_FAULTS[fault]
    matrix = f'checks = ["{check}"]\n' + model
    run = run_matrix(
        folder, matrix + planted_target(fault, dtype="int4", keys=f'stack = "{stack}"')
    )
    case = run.case(check=check)
    assert (case["verdict"], case["cause"], case["blame"]) == ("fail", "mismatch", "stack"), case
    assert words in case["message"]
    print(f"{fault}: {case['message']}")


def assert_explained(run, *words):
    case = run.case()
    cell = [case[key] for key in ("model", "target", "dtype")]
    said = execute([*COMMAND, "explain", run.folder, *cell], run.folder).stdout
    assert [each for each in (*words, "It shows the fault") if each not in said] == [], said
    (script,) = run.folder.glob("explanations/*.py")
    assert len(script.read_text().splitlines()) < 80
    healthy = {"PYTHONPATH": run.header["targets"][case["target"]]["env"]["PYTHONPATH"]}
    healthy.update(PT_HPU_LAZY_MODE="1", ONEDNN_MAX_CPU_ISA="AVX2")
    done = execute([sys.executable, script], run.folder, healthy)
    assert done.returncode == 0, done.stdout


class QuantisingStack:
    model, hides = MINI, ()

    def test_healthy_cells_are_green(self, run):
        cells = run(CHECKS + self.model + target("healthy", self.stack, self.dtypes))
        for dtype in self.dtypes:
            assert_healthy(cells, dtype, hides=self.hides)

    @pytest.mark.parametrize("fault", INT4_FAULTS)
    def test_a_fault_is_red_at_int4(self, tmp_path, fault):
        assert_caught_at_int4(tmp_path, self.stack, fault, self.model)
