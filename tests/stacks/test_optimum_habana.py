"""optimum-habana's own model code and generate loop, over a stand-in for the Gaudi bridge."""

import pytest

from tests.support.devices import FOLDER, python_target
from tests.support.running import MINI, SUPPORT, run_matrix
from tests.support.stack_questions import assert_explained, target

BRIDGE = f"{SUPPORT / 'gaudi'}:{SUPPORT / 'gaudi_vision'}"
MODES = {
    "lazy": ("{}", ["fp32", "bf16", "fp16"]),
    "graphs": ("{ hpu_graphs = true }", ["bf16"]),
    "eager": ('{ mode = "eager" }', ["bf16"]),
    "compile": ('{ mode = "compile" }', ["bf16"]),
    "dynamic": ("{ static_shapes = false }", ["fp32"]),
}


def gaudi(name, options, dtypes, env=""):
    keys = f"options = {options}\nenv = {{ PYTHONPATH = '{BRIDGE}:{SUPPORT / 'planted'}'{env} }}"
    return target(name, "optimum-habana", dtypes, "hpu", keys)


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    matrix = 'checks = ["load", "placement", "decode", "generate", "chat", "batch", "repeat", '
    matrix += '"operators", "layers"]\n'
    matrix += MINI + "".join(gaudi(name, *how) for name, how in MODES.items())
    matrix += gaudi("lacking", "{}", ["bf16"], ', GAUDI_LACKS = "aten::cumsum"')
    matrix += gaudi("faulty", "{}", ["bf16"], ', PLANTED = "layer_skipped"')
    return run_matrix(tmp_path_factory.mktemp("gaudi"), matrix, "-m", "hpu")


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_green(cells, mode):
    others = {
        (c["check"], c["verdict"]) for c in cells.select(target=mode) if c["verdict"] != "pass"
    }
    hidden = {("operators", "skip"), ("layers", "skip")} if mode in ("graphs", "compile") else set()
    assert others == hidden, cells.not_passed(target=mode)


@pytest.mark.parametrize("check", ["operators", "layers"])
def test_a_lazy_graph_is_said_to_be_cut(cells, check):
    assert "lazy graph" in cells.case(target="lazy", dtype="bf16", check=check)["message"]
    assert "lazy graph" not in cells.case(target="eager", check=check)["message"]


def test_an_operator_on_the_cpu_is_a_fallback(cells):
    case = cells.case(target="lacking", check="placement")
    assert (case["cause"], case["message"]) == (
        "fallback",
        "Operators ran on the CPU: aten::cumsum.",
    )


def test_tensors_that_are_not_on_the_cpu_are_green(run):
    keys = 'stack = "optimum-habana"\ndtypes = ["bf16"]'
    device = python_target("device", kind="hpu", keys=keys).replace(
        f"{FOLDER}", f"{FOLDER}:{BRIDGE}"
    )
    done = run("lengths = [128]\n" + MINI + device)
    assert [each[2] for each in done.not_passed()] == ["cache", "beam"], done.output
    assert done.case(check="cache")["verdict"] == "skip"
    # Its beam search adds a CPU tensor to the device's, which this device refuses.
    assert done.case(check="beam", cause="mixed-devices", blame="stack")


def test_wrong_numbers_are_red(cells):
    assert cells.case(target="faulty", check="decode")["cause"] == "mismatch"


def test_a_fault_has_a_script(run):
    env = ', PLANTED = "module_skewed_in_decoding", PLANTED_MODULE = "model.layers.1.mlp.down_proj"'
    faulty = gaudi("faulty", "{}", ["bf16"], env)
    assert_explained(run('checks = ["decode"]\n' + MINI + faulty), "mlp.down_proj, in decoding")
