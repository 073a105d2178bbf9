"""Where a cell's wrong answer begins: `explanations/*.json` in a run folder."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from conformance.results.case import Case, CellId, Stage, Verdict
from conformance.results.earlier_runs import StoredSecrets
from conformance.results.files import write_atomically
from conformance.results.folder import RunFolderError, secrets_of
from conformance.results.inner_errors import ModuleError, OperatorError
from conformance.results.wording.text import file_stem
from conformance.worker.protocol.verdicts import Cause

FOLDER = "explanations"
WRONG_NUMBERS = (Cause.MISMATCH, Cause.NON_FINITE, Cause.APPROXIMATION)  # a module may be at fault


class Explanation(BaseModel):
    """What `conformance explain` found for one cell."""

    model_config = ConfigDict(frozen=True)

    model: str
    target: str
    dtype: str
    check: str | None = None  # the failure that was explained; earlier releases did not say
    summary: str
    modules: list[ModuleError] = []  # in order of execution
    script: str | None = None  # the name of a file in the same folder
    operators: list[OperatorError] = []  # worst first
    operator_script: str | None = None  # its inputs lie beside it, with the suffix `.pt`

    @field_validator("script", "operator_script")
    @classmethod
    def _stays_in_its_folder(cls, name: str | None) -> str | None:
        """The dashboard publishes that file, and run folders come from other labs."""
        if name is not None and not re.fullmatch(r"[^/\\:\x00]+", name):
            raise ValueError("must be a file's name, not a path")
        return name

    @property
    def cell(self) -> CellId:
        return CellId(self.model, self.target, self.dtype)


def case_to_explain(cases: Iterable[Case]) -> Case | None:
    """Of a cell's failures, the first that a module can have caused; or else the first of all."""

    def has_no_module(case: Case) -> bool:
        is_of_no_device = case.cause in (Cause.SOFTWARE_DIFFERS, Cause.QUALITY_LOSS)
        return is_of_no_device or case.stage not in (Stage.GENERATE, Stage.COMPARE)

    failed = (case for case in cases if case.verdict in (Verdict.FAIL, Verdict.KNOWN))
    return min(failed, key=has_no_module, default=None)


def explanation_path(run_dir: Path, cell: CellId) -> Path:
    """Where `write_explanation` puts this cell's. With another suffix, a name for its script."""
    return run_dir / FOLDER / f"{file_stem(*cell)}.json"


def write_explanation(run_dir: Path, explanation: Explanation) -> Path:
    """Replaces the cell's earlier one."""
    path = explanation_path(run_dir, explanation.cell)
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, explanation.model_dump_json().encode() + b"\n")
    return path


def read_explanations(run_dir: Path) -> tuple[dict[CellId, Explanation], list[str]]:
    """The explanations by cell, and a sentence for each file that could not be read."""
    found, problems = {}, []
    paths = sorted((run_dir / FOLDER).glob("*.json"))
    stored = _secrets(run_dir) if paths else StoredSecrets()
    for path in paths:
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace")
            explanation = Explanation.model_validate_json(stored.out_of_record(text))
            found[explanation.cell] = explanation
        except (OSError, ValidationError):
            problems.append(f"{path}: not a whole explanation, so it was left out.")
    return found, problems


def read_script(run_dir: Path, name: str) -> bytes:
    """The script as it may be published. Raises OSError."""
    source = (run_dir / FOLDER / name).read_bytes().decode(errors="surrogateescape")
    return _secrets(run_dir).out_of_script(source).encode(errors="surrogateescape")


def _secrets(run_dir: Path) -> StoredSecrets:
    with contextlib.suppress(RunFolderError):  # whoever reads the run reports this error
        return secrets_of(run_dir)
    return StoredSecrets()
