"""Read the matrix and the options, and register the parts of the plugin."""

import os
from pathlib import Path

import pytest

from conformance import shipped
from conformance.matrix import names
from conformance.matrix.cells import Matrix
from conformance.matrix.layers import MatrixError
from conformance.matrix.read import read_matrix
from conformance.plugin.cases import Cases
from conformance.plugin.exports import Exports
from conformance.plugin.running import Running
from conformance.results.folder import RunFolderError, refuse_if_taken

CHECKS_FOLDER = shipped.PACKAGE / "checks"


def start(config: pytest.Config) -> None:
    if config.getoption("numprocesses", None) or config.getoption("tx", None):
        raise pytest.UsageError("A matrix runs in one pytest process: leave out -n.")
    here = config.invocation_params.dir
    named, out = config.getoption("conformance_matrix"), config.getoption("conformance_out")
    folder = None if out is None else here / Path(out).expanduser()
    try:
        matrix = read_matrix(
            str(shipped.MATRICES / "default.toml") if named is None else named, here, os.environ
        )
        if folder:
            refuse_if_taken(folder)
    except (MatrixError, RunFolderError) as error:
        raise pytest.UsageError(str(error)) from None
    if named is not None:
        _collect_the_checks(config)
    required = _required_targets(matrix, config.getoption("conformance_require"))
    config.pluginmanager.register(Cases(config, matrix), "conformance-cases")
    config.pluginmanager.register(Running(config, matrix, folder, required), "conformance-running")
    config.pluginmanager.register(Exports(config), "conformance-exports")


def _collect_the_checks(config: pytest.Config) -> None:
    # File by file: a project's `python_files` setting would pass over a folder's.
    checks = [str(file) for file in sorted(CHECKS_FOLDER.glob("test_*.py"))]
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args[:] = checks
        return
    here = config.invocation_params.dir
    named = ((here / argument.partition("::")[0]).resolve() for argument in config.args)
    if not any(path.is_relative_to(CHECKS_FOLDER) for path in named):
        config.args += checks


def _required_targets(matrix: Matrix, wanted: list[str]) -> set[str]:
    targets = matrix.document.targets
    required = {name for name, target in targets.items() if target.required}
    for word in map(names.folded, wanted):
        matching = {name for name, target in targets.items() if word in (name.lower(), target.kind)}
        if not matching:
            raise pytest.UsageError(
                f"--conformance-require: {matrix.file} has no target or device {word!r}; "
                + names.suggestion(word, targets)
            )
        required |= matching
    return required
