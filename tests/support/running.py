"""Run the product as a user does, in a process of its own."""

import json
import os
import subprocess
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

SUPPORT = Path(__file__).parent
CHECKOUT = SUPPORT.parent.parent
COMMAND = [sys.executable, "-m", "conformance"]

MINI = """
[models.mini]
architecture = "llama"
config = { num_key_value_heads = 2 }
"""
CPU = """
[targets.cpu]
device = "cpu"
"""


def planted_target(fault, device="cpu", dtype="fp32", env="", keys="", module=""):
    env += f', PLANTED_MODULE = "{module}"' if module else ""
    return f"""
[targets.{fault}]
device = "{device}"
dtypes = ["{dtype}"]
env = {{ PYTHONPATH = '{SUPPORT / "planted"}', PLANTED = "{fault}"{env} }}
{keys}
"""


@dataclass
class Finished:
    status: int
    output: str
    folder: Path

    @property
    def header(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def cases(self):
        lines = (self.folder / "cases.jsonl").read_text(encoding="utf-8").split("\n")
        return [json.loads(line) for line in lines if line]

    def select(self, **fields):
        return [case for case in self.cases if fields.items() <= case.items()]

    def case(self, **fields):
        (case,) = self.select(**fields)
        return case

    def not_passed(self, **fields):
        """But for two usual skips: the tests have one Python, and miniatures have no tools."""
        cases = self.select(**fields)
        assert cases, self.output
        return [
            (case["model"], case["dtype"], case["check"], case["message"])
            for case in cases
            if case["verdict"] != "pass" and case["cause"] != "one-opinion"
            if (case["check"], case["verdict"], case["cause"]) != ("tools", "skip", None)
        ]


def execute(command, folder, env=None, timeout=900):
    return subprocess.run(
        [str(word) for word in command],
        cwd=folder,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=timeout,
    )


def run_matrix(folder, matrix, *arguments, env=None, timeout=900):
    (folder / "matrix.toml").write_text(matrix, encoding="utf-8")
    out = folder / f"run-{uuid.uuid4().hex[:8]}"
    done = execute([*COMMAND, "run", "matrix.toml", "--out", out, *arguments], folder, env, timeout)
    return Finished(done.returncode, done.stdout, out)
