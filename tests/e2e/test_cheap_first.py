"""`conformance check` prints a cheap verdict before it computes a costly reference."""

import os
import subprocess

from conformance.references.store import label_of
from tests.support.running import COMMAND

# Holds the run before `long`, until the test has looked at the store.
GATE = """
import os, time

def pytest_runtest_setup(item):
    deadline = time.monotonic() + 120
    while item.name.startswith("test_long") and not os.path.exists("go"):
        assert time.monotonic() < deadline, "decode's line was not flushed"
        time.sleep(0.05)
"""


def test_decodes_line_is_in_the_pipe_before_any_later_reference_is_computed(tmp_path):
    def stored():
        entries = (tmp_path / "cache" / "references").rglob("*")
        return {label.removesuffix(" of llama-mini") for label in map(label_of, entries) if label}

    (tmp_path / "gate.py").write_text(GATE)
    command = [*COMMAND, "check", "llama", "--device=cpu", "--dtype=bf16", "-p", "gate"]
    command += ["-m", "software or long or decode"]
    env = {**os.environ, "CONFORMANCE_CACHE": str(tmp_path / "cache")}
    env.pop("PYTHONUNBUFFERED", None)
    rows = []
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as run:
        for words in map(str.split, run.stdout):
            if words and words[0] in ("decode", "long", "software"):
                rows.append(words[:2])
            if words[:1] == ["decode"]:
                by_then = stored()
                (tmp_path / "go").touch()
    assert (run.returncode, rows) == (
        0,
        [["decode", "pass"], ["long", "pass"], ["software", "skip"]],
    )
    assert by_then == {"prompts reference", "bf16 control for prompts"}
    assert {"long reference", "bf16 control for long"} <= stored()
