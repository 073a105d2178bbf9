"""The explanations of the cases that the dashboard shows."""

import base64
import contextlib
from dataclasses import dataclass
from pathlib import Path

from conformance.dashboard.findings import Entry
from conformance.results.case import Case, CellId
from conformance.results.explanations import (
    FOLDER,
    Explanation,
    case_to_explain,
    read_explanations,
    read_script,
)
from conformance.results.wording.text import file_stem


@dataclass(frozen=True)
class Explained:
    """An explanation with its script, ready for a case's page."""

    explanation: Explanation
    case: Case  # the failure that it explains
    script: str | None  # the address of its copy
    source: bytes = b""

    @property
    def file(self) -> str:
        """The name by which the script's opening comment calls it."""
        return f"{file_stem(*self.explanation.cell)}.py"

    @property
    def download(self) -> str:
        """Browsers ignore `download` on a link to a local file, so the link holds the script."""
        return "data:text/x-python;base64," + base64.b64encode(self.source).decode()


class Explanations:
    """Finds each case's explanation, only in its own run: an older one may show another fault."""

    def __init__(self, entries: list[Entry]) -> None:
        self.problems: list[str] = []
        self.scripts: dict[str, bytes] = {}  # by address
        self._found: dict[tuple[Path | None, CellId], Explained] = {}
        shown: dict[tuple[Path | None, CellId], list[Entry]] = {}
        for each in entries:
            shown.setdefault((each.origin.folder, each.case.cell), []).append(each)
        for folder in sorted({folder for folder, _ in shown if folder}):
            explanations, problems = read_explanations(folder)
            self.problems += problems
            for cell, explanation in explanations.items():
                if entry := _explained_by(explanation, shown.get((folder, cell), [])):
                    # Always `.py`, or a web server might serve an uploaded script as HTML.
                    address = (
                        f"scripts/{file_stem(entry.target.lab, *cell, entry.origin.run_id)}.py"
                    )
                    self._found[folder, cell] = Explained(
                        explanation,
                        entry.case,
                        address if self._take_script(folder, explanation, address) else None,
                        self.scripts.get(address, b""),
                    )

    def of(self, entry: Entry) -> Explained | None:
        """The explanation of this case, or of another of its cell that looks like one fault."""
        found = self._found.get((entry.origin.folder, entry.case.cell))
        return found if found and any(found.case is c for c in entry.alike_in_cell) else None

    def _take_script(self, folder: Path, explanation: Explanation, address: str) -> bool:
        if explanation.script is None:
            return False
        file = folder / FOLDER / explanation.script
        # A link in another lab's folder could point at any file of the host that publishes.
        if not (file.is_symlink() or file.parent.is_symlink()):
            with contextlib.suppress(OSError):
                self.scripts[address] = read_script(folder, explanation.script)
                return True
        self.problems.append(f"{file}: missing, unreadable or a link, so it was left out.")
        return False


def _explained_by(explanation: Explanation, entries: list[Entry]) -> Entry | None:
    usual = case_to_explain(entry.case for entry in entries)
    check = explanation.check or (usual and usual.check)
    return next((entry for entry in entries if entry.case.check == check), None)
