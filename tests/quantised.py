"""What is asked of every stack that quantises: healthy cells green, and three faults red."""

from tests.running import MINI, planted_target, run_matrix

CHECKS = 'checks = ["load", "placement", "weights", "decode", "generate", "chat"]\n'
# fault: (the check that must see it, words of its message)
INT4_FAULTS = {
    "layer_skipped": ("decode", "times the"),
    "scales_doubled": ("weights", "times as far as rounding"),
    "position_off_by_one": ("decode", "times the"),
}


def target(name, stack, dtypes, device="cpu", keys=""):
    table = f'device = "{device}"\nstack = "{stack}"\ndtypes = {dtypes}\n{keys}'
    return f"\n[targets.{name}]\n{table}\n"


def assert_healthy(run, dtype, target="healthy", model="mini"):
    assert run.not_passed(model=model, target=target, dtype=dtype) == []
    decode = run.case(model=model, target=target, dtype=dtype, check="decode")
    assert decode["evidence"] == "logits"
    print(f"{target} {dtype}: {decode['scheme']}; decode uses {decode['tolerance_used']:.2f}")
    return decode


def assert_caught_at_int4(folder, stack, fault):
    check, words = INT4_FAULTS[fault]
    matrix = f'checks = ["{check}"]\n' + MINI
    run = run_matrix(
        folder, matrix + planted_target(fault, dtype="int4", keys=f'stack = "{stack}"')
    )
    case = run.case(check=check)
    assert (case["verdict"], case["cause"], case["blame"]) == ("fail", "mismatch", "stack"), case
    assert words in case["message"]
    print(f"{fault}: {case['message']}")
