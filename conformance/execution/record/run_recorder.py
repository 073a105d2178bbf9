"""Record a run in its folder."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from conformance import __version__
from conformance.execution.record.header import new_header
from conformance.execution.record.resuming_earlier_runs import comparable, erase_secrets
from conformance.execution.record.run_inputs import (
    differences,
    has_settings_of,
    inputs_of,
    key_file,
    settings_digest,
)
from conformance.matrix.cells import Matrix
from conformance.results.case import Case, CaseId, CellId, Verdict
from conformance.results.earlier_runs import is_earlier
from conformance.results.folder import (
    CardTime,
    Run,
    RunFolderError,
    RunWriter,
    TargetRecord,
    cannot_write,
    holds_a_run,
    now,
    read_run,
    refuse_if_taken,
)
from conformance.results.folder_lock import RunFolderLock
from conformance.results.invocation import Invocation
from conformance.results.wording.phrases import some_of
from conformance.results.wording.text import one_line
from conformance.supervisor import environments
from conformance.worker.protocol.records import to_plain
from conformance.worker.protocol.servers import UNNAMED, ServerFacts
from conformance.worker.protocol.software import ProbeReport

_RESERVE_BYTES = 256 << 10  # to finish on a full disk; as much again for each 1,000 cases


class RunRecorder:
    """Writes each case once, and stops a resumed run whose models or software have changed."""

    def __init__(
        self,
        matrix: Matrix,
        folder: Path | None,
        here: Path,
        resume: bool,
        own_checks: Mapping[str, Path] | None = None,
        invocation: Invocation | None = None,
    ) -> None:
        """`own_checks` has the file of each of the lab's checks. Raises RunFolderError."""
        self.earlier: Run | None = None  # what is resumed
        self.writer: RunWriter | None = None
        self.must_stop: str | None = None
        self.warning: str | None = None
        self._matrix, self._folder, self._here = matrix, folder, here
        self._own_checks, self._invocation = own_checks or {}, invocation
        self._folder_lock: RunFolderLock | None = None
        self._writing = threading.RLock()  # events arrive on other threads too
        self._is_mixed = False
        self._is_of_another_release = False
        self._recorded: set[tuple[CellId, str]] = set()
        self._model_digests: dict[str, dict[str, str]] = {}  # before resuming, by model and target
        self._references: set[str] = set()
        if folder and resume and holds_a_run(folder):
            self._resume(folder)
        elif folder:
            refuse_if_taken(folder)

    def open(self, planned: list[CaseId]) -> None:
        """Raises RunFolderError."""
        if self.earlier and self._folder:
            erase_secrets(self._folder)
            header = self.earlier.header
            if is_earlier(header):  # its digest covers values that are now hidden
                header.settings_digest = settings_digest(self._matrix)
                header.inputs = self._inputs(header.planned)
        else:
            header = new_header(self._matrix, planned, self._inputs(planned), self._invocation)
        header.finished = None
        folder = self._folder or self._here / "reports" / "runs" / header.run_id
        self._folder_lock = self._folder_lock or RunFolderLock(folder)
        self._folder_lock.give_up_reserve()  # a killed run may have left one
        self.writer = RunWriter(folder, header, resuming=self.earlier is not None)
        self._folder_lock.reserve(_RESERVE_BYTES * (1 + len(header.planned) // 1000))

    def add(self, case: Case) -> None:
        if case.identity in self._recorded:  # xdist repeats the last test of a process that died
            return
        if case.model_digest and case.model_digest not in self._due_digests(case):
            self._refuse_to_mix(f"The files of {case.model} have")
        if not self._is_mixed:
            self._recorded.add(case.identity)
            self._write(lambda writer: writer.append(case))

    def add_probe(self, target: str, report: ProbeReport) -> None:
        assert self.writer is not None
        targets = self.writer.header.targets
        before = targets[target].without_secrets(scrubber := self._matrix.scrubber)
        fields = {**before.model_dump(), "absent": None, **to_plain(report)}
        fields["versions"] = report.versions or before.versions
        has_run = any(target in digests for digests in self._model_digests.values())
        if has_run and self._matrix.document.targets[target].declaration.is_remote:
            fields.update(versions=before.versions, modified=before.modified)  # see `add_server`
        after = TargetRecord.model_validate(fields).without_secrets(scrubber)
        compared = comparable(after, before) if self._is_of_another_release else after
        if has_run and compared != before:
            self._refuse_to_mix(f"The device or the software of {target} has")
        else:
            targets[target] = after
            self._write(RunWriter.save_header)

    def add_server(self, target: str, model: str, facts: ServerFacts) -> None:
        """Record what a server says of itself. The run stops if its version or file is another."""
        assert self.writer is not None
        with self._writing:
            before, clean = self.writer.header.targets[target], self._matrix.scrubber.text
            versions = {name: one_line(clean(text)) for name, text in facts.versions.items()}
            settings = {name: one_line(clean(text)) for name, text in facts.settings.items()}
            # An unknown server's version is a fingerprint, which may differ between its replicas.
            was, now_is = (each.get(facts.name) for each in (before.versions, versions))
            is_another = facts.name != UNNAMED and was and now_is and was != now_is
            files = {each.get("file") for each in (before.served.get(model, {}), settings)}
            if is_another or len(files - {None}) > 1:
                self._refuse_to_mix(f"The server of {target}, or the file that it serves, has")
            elif model not in before.served:
                before.versions, before.modified = versions, {}
                before.served[model] = settings
                self._write(RunWriter.save_header)

    def add_server_log(self, cell: str, lines: str) -> None:
        self._add_log(f"{cell}.server", lines, "a")

    def add_sick_card(self, card: str, why: str) -> None:
        assert self.writer is not None
        with self._writing:
            self.writer.header.sick_cards[card] = why
            self._write(RunWriter.save_header)

    def add_card_time(self, target: str, held: float, loading: float, working: float) -> None:
        assert self.writer is not None
        with self._writing:
            times = self.writer.header.card_seconds
            before = times.get(target, CardTime())
            times[target] = CardTime(
                held=round(before.held + held, 3),
                loading=round(before.loading + loading, 3),
                working=round(before.working + working, 3),
            )

    def add_reference(self, digest: str, computer: str) -> None:
        assert self.writer is not None
        with self._writing:
            if digest not in self._references:
                self._references.add(digest)
                digests = self.writer.header.reference_computers.setdefault(computer, [])
                digests.append(digest)
                if len(digests).bit_count() == 1:  # a large header is slow to write
                    self._write(RunWriter.save_header)

    def add_rank_logs(self, case: str, logs: list[str]) -> None:
        for rank, log in enumerate(logs):
            self._add_log(f"{case}.rank{rank}", log, "w")

    def finish(self) -> Run:
        assert self.writer is not None and self._folder_lock is not None
        self._folder_lock.give_up_reserve()
        self.writer.header.finished = now()
        self._write(RunWriter.save_header)
        return read_run(self.writer.folder)

    def close(self) -> None:
        if self._folder_lock:
            self._folder_lock.end()

    def _add_log(self, name: str, text: str, mode: str) -> None:
        assert self.writer is not None
        folder = self.writer.folder / "logs"
        with contextlib.suppress(OSError):  # the case's row already has the end of each log
            folder.mkdir(exist_ok=True)
            with open(folder / f"{name}.log", mode, encoding="utf-8") as file:
                file.write(text)

    def _resume(self, folder: Path) -> None:
        self._folder_lock = RunFolderLock(folder)
        try:
            self.earlier = run = read_run(folder)
            if not has_settings_of(run.header, self._matrix):
                raise RunFolderError(
                    f"The run in {folder} began with other settings than {self._matrix.file.name} "
                    f"has: name its matrix, {run.header.matrix}, as it was, or start a new run."
                )
            if run.header.inputs is not None:
                self._compare_inputs(run.header.inputs, self._inputs(run.header.planned))
        except RunFolderError:
            self.close()
            raise
        self._is_of_another_release = (
            is_earlier(run.header) or run.header.suite_version != __version__
        )
        self._references = {d for each in run.header.reference_computers.values() for d in each}
        self._recorded = {c.identity for c in run.cases if c.verdict is not Verdict.NOT_RUN}
        for case in run.cases:
            if case.model_digest:
                self._model_digests.setdefault(case.model, {})[case.target] = case.model_digest

    def _inputs(self, planned: list[CaseId]) -> dict[str, str]:
        checks = {case.check for case in planned}
        return inputs_of(self._matrix, {k: v for k, v in self._own_checks.items() if k in checks})

    def _compare_inputs(self, before: dict[str, str], now: dict[str, str]) -> None:
        found = differences(before, now)
        if found.changed:
            raise RunFolderError(
                f"The run in {self._folder} cannot be resumed, because this has changed since it "
                f"began: {some_of(found.changed)}. Undo the change, or start a new run."
            )
        if found.unknown:
            self.warning = (
                f"The hidden values of {some_of(found.unknown)} were not compared with those that "
                f"the run began with. That needs the first machine's key, in {key_file()}."
            )

    def _due_digests(self, case: Case) -> list[str | None]:
        """The model's digests from before resuming, on the targets that have the same files."""
        earlier, document = self._model_digests.get(case.model, {}), self._matrix.document
        if case.target in earlier:
            return [earlier[case.target]]

        def origin(name: str) -> object:
            """Each host has its own copy of a model, and each Python builds its own miniature."""
            files = environments.for_files(document.targets[name])
            if document.models[case.model].is_miniature:
                return files
            return files.launcher, [pair for pair in files.variables if pair[0].startswith("HF_")]

        due: list[str | None] = [d for t, d in earlier.items() if origin(t) == origin(case.target)]
        return due or [case.model_digest]

    def _refuse_to_mix(self, what: str) -> None:
        self._is_mixed = True
        self.must_stop = f"{what} changed since this run began: undo that, or start a new run."

    def _write(self, action: Callable[[RunWriter], None]) -> None:
        assert self.writer is not None and self._folder_lock is not None
        with self._writing:
            try:
                action(self.writer)
            except OSError as error:
                self.must_stop = cannot_write(self.writer.folder, error)
                self._folder_lock.give_up_reserve()
                with contextlib.suppress(OSError):
                    action(self.writer)
