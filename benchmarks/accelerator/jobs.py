"""The processes of the short calibration: their environment, their start and their end."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks.accelerator.plan import CHECKOUT
from conformance.matrix.read import absolute_entries
from conformance.worker.runtime.start import die_with_parent

_PLANTER = CHECKOUT / "tests" / "support" / "planted"  # it plants nothing unless PLANTED is set
_LOG_TAIL = 3000


class Job:
    """A Python module that runs in the checkout, with its output in the scratch folder."""

    def __init__(self, name: str, folder: Path, *words: object, **variables: str) -> None:
        self.name = name
        self._log = folder / f"{name}.log"
        self._command = [sys.executable, "-m", *map(str, words)]
        self._variables = {**_variables(folder), **variables}
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_waiting(self) -> bool:
        return self._process is None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                self._command,
                cwd=CHECKOUT,
                env=self._variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is ours to handle
                preexec_fn=die_with_parent if sys.platform == "linux" else None,
            )

    def kill(self) -> None:
        if self._process and self.is_running:
            family = []
            with contextlib.suppress(psutil.NoSuchProcess):
                top = psutil.Process(self._process.pid)
                family = [top, *top.children(recursive=True)]
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def early_end(self) -> str:
        assert self._process is not None
        said = self._log.read_text(errors="replace")[-_LOG_TAIL:]
        return f"The process '{self.name}' ended early, with code {self._process.poll()}:\n{said}"


def _variables(folder: Path) -> dict[str, str]:
    """Healthy and faulty targets get one PYTHONPATH, so that they share their references."""
    inherited = absolute_entries(os.environ.get("PYTHONPATH", ""), Path.cwd())
    (scratch := folder / "tmp").mkdir(exist_ok=True)
    variables = {
        "OMP_NUM_THREADS": "1",  # each core has a process
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the host's plugins may import anything
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_PLANTER), inherited])),
        "TMPDIR": str(scratch),  # a killed process cleans nothing up
    }
    for name in ("PYTEST_ADDOPTS", "PYTHONDONTWRITEBYTECODE"):
        variables.pop(name, None)
    if "CONFORMANCE_CACHE" in variables:
        variables["CONFORMANCE_CACHE"] = os.path.abspath(variables["CONFORMANCE_CACHE"])
    if _cannot_keep_bytecode("torch"):  # or every worker would compile torch's source again
        variables.setdefault("PYTHONPYCACHEPREFIX", str(folder / "bytecode"))
    return variables


def _cannot_keep_bytecode(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    if not (spec and spec.origin and spec.cached):
        return False
    return not (os.path.exists(spec.cached) or os.access(os.path.dirname(spec.origin), os.W_OK))
