"""Run a script with this worker's Python and variables, as a user would."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from ..protocol import channel
from ..protocol.handlers import handles
from ..protocol.hosts import RunScript, ScriptResult
from .spool import spool_file


@handles(RunScript)
def run_script(source: str, variables: dict[str, str]) -> ScriptResult:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and os.environ.get("RANK") != "0":
        return ScriptResult(0)  # the script starts ranks of its own
    script = Path("script.py")
    if spool_file().exists():
        spool_file().replace(script.with_suffix(".pt"))
    script.write_text(source, encoding="utf-8")
    try:
        done = subprocess.run(
            [sys.executable, str(script)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=0.9 * channel.timeout,
            env={**os.environ, **variables},
        )
    except subprocess.TimeoutExpired:
        return ScriptResult(None)
    output, errors = (
        text.decode(errors="replace")[-20_000:] for text in (done.stdout, done.stderr)
    )
    return ScriptResult(done.returncode, output, errors)
