"""The run folder: `run.json` and `cases.jsonl`."""

import json
import os
import secrets
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError

from conformance.results.case import Case, CaseId, Verdict

FORMAT = 1
_HEADER = "run.json"
_CASES = "cases.jsonl"


class RunFolderError(Exception):
    pass


class TargetRecord(BaseModel):
    device: str
    stack: str
    options: dict[str, Any] = {}
    env: dict[str, Any] = {}
    absent: str | None = None
    device_name: str | None = None
    driver: str | None = None
    versions: dict[str, str] = {}


class ModelRecord(BaseModel):
    source: str | None = None
    miniature: bool = False


class Header(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    format: int = FORMAT
    run_id: str
    lab: str
    started: AwareDatetime
    finished: AwareDatetime | None = None
    matrix: str = ""
    models: dict[str, ModelRecord] = {}
    targets: dict[str, TargetRecord] = {}
    planned: list[CaseId]


@dataclass(frozen=True)
class Run:
    header: Header
    cases: list[Case]
    problems: list[str]


def now() -> datetime:
    return datetime.now(timezone.utc)


def new_run_id() -> str:
    return f"{now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def refuse_if_taken(folder: Path) -> None:
    if (folder / _HEADER).exists() or (folder / _CASES).exists():
        raise RunFolderError(f"{folder} holds a run already: choose another folder.")


class RunWriter:
    def __init__(self, folder: Path, header: Header) -> None:
        self.folder = folder
        self.header = header
        refuse_if_taken(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _CASES).touch(exist_ok=False)
        except OSError as error:
            raise RunFolderError(
                f"The run folder {folder} cannot be made ({error.strerror}): choose another."
            ) from None
        self.save_header()

    def save_header(self) -> None:
        draft = self.folder / (_HEADER + ".part")
        draft.write_text(self.header.model_dump_json() + "\n", encoding="utf-8")
        os.replace(draft, self.folder / _HEADER)

    def append(self, case: Case) -> None:
        with open(self.folder / _CASES, "a", encoding="utf-8") as file:
            file.write(case.model_dump_json() + "\n")


def read_run(folder: Path) -> Run:
    """Every planned case, in order; one with no readable line is `not-run`."""
    header = _read_header(folder / _HEADER)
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
                case = Case.model_validate_json(line)
                cases[case.identity] = case
            except ValidationError:
                problems.append(f"{path}, line {number}: not a whole case, so it was left out.")
    return Run(header, list(cases.values()), problems)


def _read_header(path: Path) -> Header:
    try:
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
        written = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(written, int) and written > FORMAT:
            raise RunFolderError(
                f"{path} is in format {written}, and this release reads up to {FORMAT}: "
                "upgrade llm-conformance."
            )
        return Header.model_validate(fields)
    except OSError as error:
        raise RunFolderError(
            f"{path.parent} is not a run folder ({_HEADER}: {error.strerror}): name one that "
            "`conformance run` wrote."
        ) from None
    except ValueError:
        raise RunFolderError(f"{path} is damaged: restore it, or leave this run out.") from None
