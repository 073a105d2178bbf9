"""The environment variables that each kind of worker starts with."""

import os
from collections.abc import Mapping
from pathlib import Path

from conformance.matrix.cells import CellPlan
from conformance.matrix.read import PATH_VARIABLES, absolute_entries
from conformance.matrix.schema import Target
from conformance.supervisor.process import Environment

_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
# With one of these set, an operator that the device lacks runs on the CPU in silence.
_FALLBACK_SWITCHES = ("PYTORCH_ENABLE_MPS_FALLBACK", "PYTORCH_ENABLE_XPU_FALLBACK")
_PLAIN_CPU = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "PT_HPU_AUTOLOAD": "0",
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "ONEAPI_DEVICE_SELECTOR": "*:cpu",
}


def _inherited() -> dict[str, str]:
    variables = {**_QUIET, **os.environ}
    for name in PATH_VARIABLES:
        if name in variables:
            variables[name] = absolute_entries(variables[name], Path.cwd())
    for name in (*_FALLBACK_SWITCHES, "PYTEST_CURRENT_TEST"):  # the last changes with every case
        variables.pop(name, None)
    return variables


def for_target(target: Target) -> Environment:
    return Environment.of(target.python, {**_inherited(), **target.stack_variables, **target.env})


def for_files(target: Target) -> Environment:
    """Where models are downloaded and miniatures built: the target's Python with no device."""
    return _plain(target.python, target, {})


def for_reference(cell: CellPlan) -> Environment:
    return _plain(cell.reference.python, cell.target, cell.reference.env)


def _plain(python: str | None, target: Target, own: Mapping[str, str]) -> Environment:
    shared = {
        name: value
        for name, value in target.env.items()
        if name in ("PYTHONPATH", "LD_LIBRARY_PATH") or name.startswith("HF_")
    }
    return Environment.of(python, {**_inherited(), **shared, **_PLAIN_CPU, **own})
