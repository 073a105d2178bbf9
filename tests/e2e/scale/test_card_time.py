"""A card is given back while a reference is computed, and its time is recorded."""

import sys

import pytest

from tests.support.devices import python_target
from tests.support.running import MINI, run_matrix

pytest.importorskip("fcntl")
QUANTISER = """
import os, torch

class Int8(torch.nn.Module):
    def __init__(self, weight, slip):
        super().__init__()
        self.in_features = weight.shape[1]
        self.register_buffer("scales", weight.abs().amax(1, keepdim=True) / 127 * slip)
        self.register_buffer("qweight", (weight / self.scales).round().to(torch.int8))

    def forward(self, inputs):
        return inputs @ (self.qweight.to(inputs.dtype) * self.scales).T

class Quantiser:
    def __init__(self, device, options):
        self.device, self.slip = device, 1 + options["draws"] * (1 + os.getpid() % 50) / 500

    def place(self, model, dtype):
        for name, module in list(model.model.named_modules()):
            if isinstance(module, torch.nn.Linear):
                model.model.set_submodule(name, Int8(module.weight.data, self.slip))
        return model.to(self.device)
"""
# In the reference's Python: note whether the card is leased whenever a layer computes.
WATCHER = """
import os, torch

def linear(*args, original=torch.nn.functional.linear):
    locks = open("/proc/locks").read()
    folder = "/tmp/llm-conformance-locks"
    leases = [each for each in os.scandir(folder) if os.environ["KIND"] in each.name]
    with open(os.environ["SEEN"], "a") as seen:
        seen.write("held " if any(f":{each.inode()} " in locks for each in leases) else "free ")
    return original(*args)

torch.nn.functional.linear = linear
"""


def quantised_on_a_card(folder, kind, draws):
    (folder / "sitecustomize.py").write_text(WATCHER)
    (folder / "quantiser.py").write_text(QUANTISER)
    watching = f"PYTHONPATH = '{folder}', SEEN = '{folder}/seen', KIND = '{kind}'"
    keys = f"""
        stack = "./quantiser.py:Quantiser"
        dtypes = ["int8"]
        options.draws = {draws}
        reference = {{ launcher = ["env"], python = '{sys.executable}', env = {{ {watching} }} }}
    """
    matrix = 'checks = ["decode", "layers"]\n' + MINI + python_target("card", kind=kind, keys=keys)
    done = run_matrix(folder, matrix, env={"CONFORMANCE_MEMORY": "200MB"})
    return done, set((folder / "seen").read_text().split())


def test_a_quantised_cells_card_is_free_while_another_host_streams_its_reference(tmp_path):
    done, seen = quantised_on_a_card(tmp_path, "thrifty", draws=0)
    assert done.not_passed() == []
    assert seen == {"free"}
    assert {(case["card"], case["evidence"]) for case in done.select(check="decode")} == {
        ("thrifty:0", "logits")
    }
    seconds = done.header["card_seconds"]["card"]
    assert 0 < seconds["working"] < seconds["working"] + seconds["loading"] <= seconds["held"]
    assert seconds["held"] < sum(case["seconds"] for case in done.cases)
    assert "Card time:  card held " in done.output


@pytest.mark.slow
def test_a_quantiser_that_draws_at_random_keeps_its_card_and_gets_its_own_reference(tmp_path):
    done, seen = quantised_on_a_card(tmp_path, "fickle", draws=1)
    assert done.not_passed() == []
    assert seen == {"free", "held"}
