"""Share a run among pytest-xdist's processes: the workers run cases, the controller records."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import pytest

from conformance.catalogue import CHECKS_FOLDER
from conformance.execution.record.events import EventForwarder, RunEvents, deliver
from conformance.execution.record.shared_state import SharedRunState
from conformance.execution.record.unfinished import Wanted
from conformance.plugin.cases import cell_name_of, check_of
from conformance.plugin.recording import RecordingHooks
from conformance.plugin.running import DIVISION
from conformance.references.division import Division
from conformance.references.host_shares import workers_start_with_one_thread
from conformance.worker.protocol.records import to_plain


def is_xdist_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def is_xdist_controller(config: pytest.Config) -> bool:
    is_shared = config.getoption("dist", "no") != "no" and config.getoption("tx", None)
    return bool(is_shared) and not config.option.collectonly


def run_in_processes(
    session: pytest.Session,
    recording: RecordingHooks,
    wanted: Wanted,
    groups: dict[str, str],
    division: Division,
    known: SharedRunState,
) -> None:
    """Run some cases of a session that began without `-n`, as `-n` would have."""
    from xdist.dsession import DSession  # type: ignore[import-untyped]

    config, collected = session.config, session.testscollected
    plugins = config.pluginmanager
    config.option.tx = ["popen"] * division.processes
    if config.option.maxworkerrestart is None:  # xdist sets its own limit only under `-n`
        config.option.maxworkerrestart = str(4 * division.processes)
    controller, processes = XdistController(config, recording, wanted, groups), DSession(config)
    known.copy_to(controller.shared)
    controller.shared.put(DIVISION, to_plain(division))
    plugins.unregister(name="terminaldistreporter")  # it would write over the progress bar
    processes.terminal = None
    # pytest could now take the run's folder, named after a flag, as a hint to look elsewhere.
    typed, settings = config.invocation_params, [f"--rootdir={config.rootpath}"]
    settings += [f"--config-file={config.inipath}"] * bool(config.inipath)
    config.invocation_params = replace(typed, args=(*settings, *typed.args))
    plugins.register(controller)
    plugins.register(processes)
    try:
        with workers_start_with_one_thread():
            processes.pytest_sessionstart(session)
            processes.pytest_runtestloop()
    finally:
        controller.close_channels()
        processes.pytest_sessionfinish()
        plugins.unregister(processes)
        plugins.unregister(controller)
        config.invocation_params = typed
        config.option.tx, config.option.dist, session.testscollected = [], "no", collected


class XdistController:
    """The hooks of xdist's controller: keep each cell on one worker, and receive events."""

    def __init__(
        self,
        config: pytest.Config,
        recording: RecordingHooks,
        wanted: Wanted,
        groups: dict[str, str] | None = None,
    ) -> None:
        """`groups` is given for a part of a run, and names the cells that stay with others."""
        if any(spec.rpartition("*")[2] != "popen" for spec in config.option.tx):
            raise pytest.UsageError(
                "--tx is not supported: use -n, and reach other hosts with a target's `launcher`."
            )
        config.option.dist = "loadgroup"
        config.option.loadscopereorder = False  # a target's cells in a row can share a worker
        self._recording = recording
        self._wanted = wanted
        self._channels: list[Any] = []
        self._groups = groups
        self._folder = tempfile.mkdtemp(prefix="conformance-shared-")
        self.shared = SharedRunState(Path(self._folder))
        config.add_cleanup(lambda: shutil.rmtree(self._folder, ignore_errors=True))

    def pytest_configure_node(self, node: Any) -> None:
        channel = node.gateway.newchannel()
        channel.setcallback(partial(deliver, self._recording))
        self._channels.append(channel)
        node.workerinput["conformance"] = (channel, self._folder, self._wanted, self._groups)

    def pytest_xdist_node_collection_finished(self) -> None:
        self._recording.begin()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            self.close_channels()

    def close_channels(self) -> None:
        """A worker that still runs then exits."""
        for channel in self._channels:
            with contextlib.suppress(OSError):
                channel.close()


class XdistWorker:
    """The hooks of an xdist worker: group cases by cell, and forward events to the controller."""

    def __init__(self, config: Any) -> None:
        if "conformance" not in config.workerinput:
            raise pytest.UsageError("With -n, name the matrix: add --conformance-matrix=default.")
        channel, self._folder, wanted, self._groups = config.workerinput["conformance"]
        self.wanted: Wanted = wanted
        self.shared = SharedRunState(Path(self._folder))
        self.events = cast(RunEvents, EventForwarder(channel.send))
        self._has_finished = False
        self._channel = channel
        config.option.loadgroup = True
        # Threads that spin while they wait would starve the other processes' models.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        if self._groups is not None:  # a project's other tests need not even be imported here
            config.args[:] = map(str, sorted(CHECKS_FOLDER.glob("test_*.py")))

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._groups is not None:  # the controller runs the other tests itself
            items[:] = filter(check_of, items)
        for item in filter(check_of, items):
            name = cell_name_of(item)
            item.add_marker(pytest.mark.xdist_group((self._groups or {}).get(name, name)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        self._channel.setcallback(self._exit_with_controller, endmarker=None)
        try:
            return (yield)
        finally:
            self._has_finished = True

    def _exit_with_controller(self, end: None) -> None:
        """Exit as soon as the controller is gone; xdist would keep the card for seconds more."""
        if not self._has_finished:
            shutil.rmtree(self._folder, ignore_errors=True)
            os._exit(pytest.ExitCode.INTERRUPTED)  # which closes the pipes of our guards
