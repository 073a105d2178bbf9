"""The environment variables that each kind of worker starts with."""

import os
from collections.abc import Mapping
from pathlib import Path

from conformance.matrix.cells import CellPlan
from conformance.matrix.read import PATH_VARIABLES, absolute_entries
from conformance.matrix.schema import Target
from conformance.supervisor.cores import THREADS, cores_setting, threads_setting
from conformance.supervisor.launching import FALLBACK_SWITCHES, Environment

_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
# Read as torch is imported. Without it, the warning of a fallback names no operator.
_OF_KINDS = {"xpu": {"PYTORCH_DEBUG_XPU_FALLBACK": "1"}}
_PLAIN_CPU = {
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "PT_HPU_AUTOLOAD": "0",
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "ONEAPI_DEVICE_SELECTOR": "*:cpu",
}


def _inherited(launcher: list[str] | None) -> dict[str, str]:
    """Behind a launcher the shell's variables would be wrong, and would override Slurm's."""
    if launcher:
        return dict(_QUIET)
    variables = {**_QUIET, **os.environ}
    if (cores := cores_setting(variables)) and not threads_setting(variables):
        variables[THREADS] = str(cores)
    for name in PATH_VARIABLES:
        if name in variables:
            variables[name] = absolute_entries(variables[name], Path.cwd())
    for name in (*FALLBACK_SWITCHES, "PYTEST_CURRENT_TEST"):  # the last changes with every case
        variables.pop(name, None)
    return variables


def for_target(target: Target) -> Environment:
    own = {**_OF_KINDS.get(target.kind, {}), **target.stack_variables, **target.env}
    variables = {**_inherited(target.launcher), **own}
    return Environment.of(target.python, variables, target.launcher, target.ranks)


def for_files(target: Target) -> Environment:
    """Where models are downloaded and miniatures built: the target's Python with no device."""
    return _plain(target.python, target.launcher, target, {})


def for_reference(cell: CellPlan) -> Environment:
    reference = cell.reference
    python, launcher = reference.python, reference.launcher
    return _plain(python, launcher, cell.target, reference.env, cell.reference_stands_apart)


def _plain(
    python: str | None,
    launcher: list[str] | None,
    target: Target,
    own: Mapping[str, str],
    stands_apart: bool = False,
) -> Environment:
    inherited, paths = _inherited(launcher), ["PYTHONPATH", "LD_LIBRARY_PATH"]
    if stands_apart:
        inherited.pop("PYTHONPATH", None)
        paths = []
    shared = {k: v for k, v in target.env.items() if k in paths or k.startswith("HF_")}
    return Environment.of(python, {**inherited, **shared, **_PLAIN_CPU, **own}, launcher)
