"""The run folder: `run.json` and `cases.jsonl`."""

import contextlib
import json
import os
import secrets
import time
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path

from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError

from conformance import __version__
from conformance.results.case import Case, CaseId, Verdict
from conformance.results.earlier_runs import StoredSecrets
from conformance.results.features import blamed, plain_identity
from conformance.results.files import write_atomically
from conformance.results.invocation import Invocation
from conformance.results.scope import Scope
from conformance.results.secrets.harmless import Place
from conformance.results.secrets.scrubber import Scrubber, without_query
from conformance.worker.protocol.frames import in_words
from conformance.worker.protocol.records import Settings

FORMAT = 1
_HEADER = "run.json"
_CASES = "cases.jsonl"


class RunFolderError(Exception):
    """A run folder cannot be read or written. The message gives the next step."""


class TargetRecord(BaseModel):
    """What `run.json` records of a target."""

    device: str
    stack: str
    options: Settings = {}
    env: Settings = {}
    approximations: list[str] = []
    accepted_fallbacks: list[str] = []
    imports: list[str] = []
    feature: str | None = None  # which is on, in a target such as `llama+speculation`
    absent: str | None = None
    device_name: str | None = None
    driver: str | None = None
    versions: dict[str, str] = {}
    modified: dict[str, str] = {}  # how each package differs from its wheel, if it does
    served: dict[str, dict[str, str]] = {}  # by model: the file and the settings that a server told

    def without_secrets(self, scrubber: Scrubber) -> "TargetRecord":
        found = {"absent": self.absent, "device_name": self.device_name, "driver": self.driver}
        return self.model_copy(
            update={
                "env": scrubber.table(self.env, Place.ENV),
                "options": scrubber.table(self.options, Place.of_options(self.stack)),
                **{key: text and scrubber.text(text) for key, text in found.items()},
            }
        )


class ModelRecord(BaseModel):
    """What `run.json` records of a model."""

    source: str | None = None
    miniature: bool = False
    wide: bool = False
    layers: int | None = None  # only so many were kept


class CardTime(BaseModel):
    """The seconds for which a target's cards were held. The other two are parts of that."""

    held: float = 0.0
    loading: float = 0.0
    working: float = 0.0

    def __str__(self) -> str:
        held, loading, working = map(in_words, (self.held, self.loading, self.working))
        share = self.working / (self.held or 1)
        return f"held {held}, worked {working} ({share:.0%}), loading {loading}"


class Header(BaseModel):
    """The contents of `run.json`."""

    model_config = ConfigDict(protected_namespaces=())

    format: int = FORMAT
    suite_version: str = "0.1.0"  # the release that began the run; 0.1.0 recorded none
    resumed_by: list[str] = []  # the other releases that resumed it
    run_id: str
    lab: str
    started: AwareDatetime
    finished: AwareDatetime | None = None
    matrix: str = ""
    matrix_file: str | None = None  # its path, unless it is a shipped one
    invocation: Invocation | None = None  # older runs have none
    models: dict[str, ModelRecord] = {}
    targets: dict[str, TargetRecord] = {}
    settings_digest: str | None = None  # of the settings that a resumed run must keep
    inputs: dict[str, str] | None = None  # the digest of each variable and file that it must keep
    card_seconds: dict[str, CardTime] = {}  # by target
    sick_cards: dict[str, str] = {}
    reference_computers: dict[str, list[str]] = {}  # the digests that each environment computed
    scopes: dict[str, Scope] = {}  # of every target of the matrix; older runs have none
    planned: list[CaseId]

    def hide_secrets(self, scrubber: Scrubber) -> None:
        self.lab = scrubber.text(self.lab)
        self.matrix_file = self.matrix_file and scrubber.text(self.matrix_file)
        self.invocation = self.invocation and self.invocation.without_secrets(scrubber)
        for model in self.models.values():
            model.source = model.source and without_query(scrubber.text(model.source))
        self.targets = {name: each.without_secrets(scrubber) for name, each in self.targets.items()}
        self.sick_cards = {card: scrubber.text(why) for card, why in self.sick_cards.items()}


@dataclass(frozen=True)
class Run:
    """A run as read from its folder, with a sentence for each line that was unreadable."""

    header: Header
    cases: list[Case]
    problems: list[str]


def now() -> datetime:
    return datetime.now(timezone.utc)


def new_run_id() -> str:
    return f"{now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def holds_a_run(folder: Path) -> bool:
    return (folder / _HEADER).exists() or (folder / _CASES).exists()


def refuse_if_taken(folder: Path) -> None:
    if holds_a_run(folder):
        raise RunFolderError(
            f"{folder} holds a run already: choose another folder, or finish it with --resume."
        )


def cannot_write(folder: Path, error: OSError) -> str:
    return f"{folder} cannot be written ({error.strerror}): make room, then go on with --resume."


class RunWriter:
    """Writes a run folder so that an interruption can damage at most the last line."""

    def __init__(self, folder: Path, header: Header, resuming: bool = False) -> None:
        self.folder = folder
        self.header = header
        self._synced = 0.0
        if resuming and __version__ not in (header.suite_version, *header.resumed_by):
            header.resumed_by.append(__version__)
        if not resuming:
            refuse_if_taken(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.save_header()
            self._end_the_last_line()
        except OSError as error:
            raise RunFolderError(
                f"The run folder {folder} cannot be made ({error.strerror}): choose another."
            ) from None

    def save_header(self) -> None:
        content = self.header.model_dump_json().encode() + b"\n"
        write_atomically(self.folder / _HEADER, content, durable=True)

    def append(self, case: Case) -> None:
        line = case.model_dump_json().encode() + b"\n"
        with open(self.folder / _CASES, "ab", buffering=0) as file:
            size = file.tell()
            try:
                while line:
                    line = line[file.write(line) :]
                # Sync against a power loss, but at most once a second: skips come in thousands.
                if time.monotonic() - self._synced > 1:
                    os.fsync(file.fileno())
                    self._synced = time.monotonic()
            except OSError:
                with contextlib.suppress(OSError):
                    file.truncate(size)
                raise

    def _end_the_last_line(self) -> None:
        """End or drop the line that a killed run left, so that the next is not joined to it."""
        with open(self.folder / _CASES, "a+b") as file:
            file.seek(0)
            content = file.read()
            if last := content.rpartition(b"\n")[2]:
                try:
                    Case.model_validate_json(last)
                    file.write(b"\n")
                except ValidationError:
                    file.truncate(len(content) - len(last))


def read_run(folder: Path) -> Run:
    """Every planned case, in order; one with no readable line is `not-run`."""
    header, stored_secrets = _read_header(folder / _HEADER)
    cases = {
        case.identity: Case(
            **case.model_dump(), verdict=Verdict.NOT_RUN, message="The run ended before this case."
        )
        for case in header.planned
    }
    problems = []
    path = folder / _CASES
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                case = Case.model_validate_json(stored_secrets.out_of_record(line))
                cases[case.identity] = case
            except ValidationError:
                problems.append(f"{path}, line {number}: not a whole case, so it was left out.")
    for case in [case for case in cases.values() if case.feature]:
        cases[case.identity] = blamed(case, cases.get(plain_identity(case)))
    return Run(header, list(cases.values()), problems)


def secrets_of(folder: Path) -> StoredSecrets:
    """The secrets that an earlier release left in the run's files."""
    return _read_header(folder / _HEADER)[1]


def _read_header(path: Path) -> tuple[Header, StoredSecrets]:
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        written = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(written, int) and written > FORMAT:
            raise RunFolderError(
                f"{path} is in format {written}, and this release reads up to {FORMAT}: "
                "upgrade llm-conformance."
            )
        header = Header.model_validate(fields)
    except OSError as error:
        raise RunFolderError(
            f"{path.parent} is not a run folder ({_HEADER}: {error.strerror}): name one that "
            "`conformance run` wrote."
        ) from None
    except ValueError:
        raise RunFolderError(f"{path} is damaged: restore it, or leave this run out.") from None
    stored = StoredSecrets(header)
    header.hide_secrets(stored.scrubber)
    return header, stored
