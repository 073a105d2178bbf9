"""What a case's page tells its reader to do, in commands that hold on any machine."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from conformance.catalogue import CHECKS, Feature, reproduction_of
from conformance.dashboard.findings import Entry
from conformance.matrix.stacks import LIVE, STACKS
from conformance.results.case import Case, Stage, Verdict
from conformance.results.explanations import WRONG_NUMBERS, case_to_explain

RUN_DIR = "RUN_DIR"
_USUAL_PROMPTS = "decode"  # the check that forces them, as `explain` does if it has no other way
# The stored advice of every release ends with what it says of `explain`, if it says anything.
_ADVICE_TO_EXPLAIN = re.compile(r"[;.]? ?(Run )?`conformance explain`.*")


@dataclass(frozen=True)
class Commands:
    """The commands for a case, and where to run them."""

    rerun: str
    explain: str | None  # None if it has been run, or would find nothing
    matrix: str | None  # the file in whose folder they are run; None for a shipped matrix
    run_folder: str | None  # its path from there, if it lies within

    @property
    def is_in_run_folder(self) -> bool:
        return self.run_folder == "."

    @property
    def lacks_run_folder(self) -> bool:
        """Whether `explain` has RUN_DIR in its place."""
        return self.explain is not None and self.run_folder is None


def advice_of(case: Case) -> str:
    """The page decides for itself whether to offer `explain`."""
    advice, cuts = _ADVICE_TO_EXPLAIN.subn("", case.advice or "")
    return f"{advice}." if advice and cuts else advice


def commands_of(entry: Entry, is_explained: bool) -> Commands | None:
    """None for a model that was handed in live, since no command can load it again."""
    origin, cell = entry.origin, entry.case.cell
    if origin.target.stack == LIVE:
        return None
    # A run folder may come from another system, and this class splits at either kind of slash.
    name = PureWindowsPath(origin.matrix).name or "MATRIX"
    file = name if name != origin.matrix or name.endswith(".toml") else None
    # The whole cell is run again, since a fault may depend on earlier checks.
    rerun = shlex.join(["conformance", "run", name, "-k", f"[{cell}]"])
    case, folder = entry.alike_in_cell[0], _from_the_matrix(origin.folder, origin.matrix)
    if is_explained or not _explain_can_help(case, entry):
        return Commands(rerun, None, file, folder)
    words = ["conformance", "explain", folder or RUN_DIR, *cell]
    words += ["--check", case.check] * (case is not case_to_explain(entry.cell.cases))
    words += ["--matrix", name] * bool(file)
    return Commands(rerun, shlex.join(words), file, folder)


def _from_the_matrix(folder: Path | None, matrix: str) -> str | None:
    """The run folder's path from the matrix's folder, if it lies within that."""
    home = Path(matrix).parent
    if folder and home.is_absolute() and folder.resolve().is_relative_to(home):
        path = folder.resolve().relative_to(home).as_posix()
        return f"./{path}" if path.startswith("-") else path
    return None


def _explain_can_help(case: Case, entry: Entry) -> bool:
    """Whether it would find more than the page has. docs/explain.md lists what it finds."""
    if case.verdict not in (Verdict.FAIL, Verdict.KNOWN) or case.reproduction:
        return False
    if case.stage in (Stage.LOAD, Stage.GENERATE):
        return bool(case.log)  # of an exception, a crash or a hang, for which it writes a script
    if case.stage is not Stage.COMPARE or case.cause not in WRONG_NUMBERS:
        return False
    how, stack = reproduction_of(case.check), STACKS.get(entry.origin.target.stack)
    has_script = how.script and not (stack and stack.is_engine)
    is_of_weights = case.check in CHECKS and CHECKS[case.check].needs is Feature.WEIGHTS
    if how.own_paths or how.as_batch or how.looks_inside or has_script or is_of_weights:
        return True
    passed = [each.check for each in entry.cell.cases if each.verdict is Verdict.PASS]
    return _USUAL_PROMPTS not in passed
