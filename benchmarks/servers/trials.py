"""Run the suite against llama-server once for each trial, and keep a line about each."""

import contextlib
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.servers.proxy import Fault, proxy
from tests.support.llama import llama_server
from tests.support.running import run_matrix

DTYPES = {"F16": "fp16", "Q8_0": "int8", "Q4_K_M": "int4", "Q4_0": "int4"}


@dataclass(frozen=True)
class Trial:
    """A server, with what is planted in its flags, its file or a proxy."""

    name: str
    kind: str  # of the file
    checks: tuple[str, ...]
    flags: tuple[str, ...] = ()
    edit: dict = field(default_factory=dict)  # the arguments of `gguf_files.edit`
    fault: Callable[[], Fault] = Fault


@dataclass
class Result:
    """What the suite said of a trial."""

    name: str
    kind: str
    failed: dict[str, str]  # each failed check's message
    unjudged: dict[str, str]  # the same of errors
    tolerance_used: float  # the most of any check
    requests: int
    seconds: float
    peer: str = ""  # what another tool shows of the same fault


def run_trial(trial: Trial, checkpoint: Path, file: Path, out: Path, *arguments: str) -> Result:
    started = time.monotonic()
    with llama_server(file, *trial.flags) as url, proxy(url, trial.fault()) as served:
        matrix = f"""checks = {json.dumps(trial.checks)}
            lengths = [512]
            [models.model]
            source = '{checkpoint}'
            artifact = '{file}'
            [targets.llama]
            device = "cpu"
            stack = "openai"
            dtypes = ["{DTYPES[trial.kind]}"]
            options = {{ url = "{served.url}" }}"""
        run = run_matrix(Path(tempfile.mkdtemp(dir=out)), matrix, *arguments, timeout=None)
    failed, unjudged = (
        {case["check"]: case["message"] for case in run.select(verdict=verdict)}
        for verdict in ("fail", "error")
    )
    used = max(case["tolerance_used"] or 0 for case in run.cases)
    seconds = time.monotonic() - started
    return Result(trial.name, trial.kind, failed, unjudged, used, len(served.calls), seconds)


def results_of(trials: list[Trial], log: Path, run: Callable[[Trial], Result]) -> list[Result]:
    """A trial that has a line in `log` is not run again, so a long benchmark can be continued."""
    found = {}
    with contextlib.suppress(FileNotFoundError):
        for line in log.read_text(encoding="utf-8").splitlines():
            result = Result(**json.loads(line))
            found[result.name, result.kind] = result
    for trial in trials:
        if (trial.name, trial.kind) not in found:
            found[trial.name, trial.kind] = result = run(trial)
            with log.open("a", encoding="utf-8") as lines:
                print(json.dumps(asdict(result)), file=lines)
            print(f"{trial.kind}, {trial.name}: {', '.join(result.failed) or 'green'}", flush=True)
    return [found[trial.name, trial.kind] for trial in trials]
