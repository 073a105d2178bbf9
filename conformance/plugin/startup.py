"""Read the matrix and the options, and register the parts of the plugin."""

import os
from functools import partial
from pathlib import Path

import pytest

from conformance import shipped
from conformance.catalogue import CHECKS_FOLDER, MARKER
from conformance.execution.record.run_recorder import RunRecorder
from conformance.execution.record.shared_state import SharedRunState
from conformance.execution.record.unfinished import Wanted, left_to_run, red_cases
from conformance.matrix import names
from conformance.matrix.cells import Matrix
from conformance.matrix.layers import MatrixError
from conformance.matrix.read import read_matrix
from conformance.matrix.schema import Variant
from conformance.plugin.cases import CollectionHooks
from conformance.plugin.exports import Exports
from conformance.plugin.invocation import invocation_of
from conformance.plugin.markers import MarkerSpelling
from conformance.plugin.own_checks import own_checks
from conformance.plugin.progress import Progress
from conformance.plugin.recording import RecordingHooks
from conformance.plugin.running import RunningHooks
from conformance.plugin.side_by_side import SideBySide
from conformance.plugin.xdist import (
    XdistController,
    XdistWorker,
    is_xdist_controller,
    is_xdist_worker,
)
from conformance.results.folder import RunFolderError
from conformance.supervisor.cores import cores_setting


def start(config: pytest.Config) -> None:
    here, named = config.invocation_params.dir, config.getoption("conformance_matrix")
    config.addinivalue_line("markers", f"{MARKER}(name): a question asked of every cell")
    own = own_checks(config)
    own_names = list(own.by_name)
    try:
        file = str(shipped.MATRICES / "default.toml") if named is None else named
        matrix = read_matrix(file, here, os.environ, own_names if own.are_all_known else None)
        cores_setting(os.environ)
    except MatrixError as error:
        raise pytest.UsageError(str(error)) from None
    if named is not None:
        _collect_the_checks(config, sorted(own.files))
    required = _required_targets(matrix, config.getoption("conformance_require"))
    register = config.pluginmanager.register
    running = partial(RunningHooks, config, matrix, required)

    if is_xdist_worker(config):
        xdist_worker = XdistWorker(config)
        recorder, wanted = None, xdist_worker.wanted
        register(xdist_worker, "conformance-xdist-worker")
        register(running(xdist_worker.shared, xdist_worker.events), "conformance-running")
    else:
        progress = Progress(config, matrix.scrubber)
        try:
            recorder, wanted = _recorder(config, matrix, progress, own.by_name)
        except RunFolderError as error:
            raise pytest.UsageError(str(error)) from None
        recording = RecordingHooks(config, matrix, recorder, progress)
        register(recording, "conformance-recording")
        register(MarkerSpelling(config, matrix, own_names), "conformance-marker-spelling")
        if is_xdist_controller(config):
            register(XdistController(config, recording, wanted), "conformance-xdist-controller")
        else:
            shared = SharedRunState()
            register(hooks := running(shared, recording), "conformance-running")
            register(SideBySide(matrix, shared, hooks, recording), "conformance-side-by-side")
    register(CollectionHooks(config, matrix, wanted), "conformance-cases")
    register(Exports(config, matrix, recorder), "conformance-exports")


def _recorder(
    config: pytest.Config, matrix: Matrix, progress: Progress, own_checks: dict[str, Path]
) -> tuple[RunRecorder, Wanted]:
    """The run's folder, and the cases to which an earlier run narrows the selection."""

    def folder(option: str) -> Path | None:
        given = config.getoption(option)
        return None if given is None else config.invocation_params.dir / Path(given).expanduser()

    out, earlier = folder("conformance_out"), folder("conformance_rerun_failed")
    resume = config.getoption("conformance_resume")
    if resume and out is None:
        raise pytest.UsageError("--resume needs the run's folder: add --out DIR.")
    here, invocation = config.invocation_params.dir, invocation_of(config, matrix)
    recorder = RunRecorder(matrix, out, here, resume, own_checks, invocation)
    config.add_cleanup(recorder.close)
    if recorder.warning:
        progress.warn_later(recorder.warning)
    if recorder.earlier:
        return recorder, left_to_run(recorder.earlier)
    return recorder, red_cases(earlier, matrix, progress.warn_later) if earlier else None


def _collect_the_checks(config: pytest.Config, own: list[Path]) -> None:
    # Name each file: given the folder, a project's `python_files` setting could skip them.
    checks = [str(file) for file in sorted(CHECKS_FOLDER.glob("test_*.py"))]
    if config.args_source is not pytest.Config.ArgsSource.ARGS:
        config.args[:] = [*checks, *map(str, own)]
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
        optional = matrix.shipped_vendor_targets  # these are required only by their own names
        chosen = {name for name in matching if name.lower() == word or name not in optional}
        required |= chosen or matching
    variants = {name: each for name, each in targets.items() if isinstance(each, Variant)}
    return required | {name for name, each in variants.items() if each.plain in required}
