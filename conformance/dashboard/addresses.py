"""Stable, URL-safe addresses of the dashboard's pages."""

from conformance.history.targets import TargetHistory
from conformance.results.case import CaseId
from conformance.results.wording.text import file_stem


def case_page(lab: str, case: CaseId) -> str:
    return f"cases/{file_stem(lab, case.target, case.model, case.dtype, case.check)}.html"


def cell_address(target: TargetHistory, case: CaseId) -> str:
    """The case's cell on its target's page."""
    return f"targets/{target.stem}.html#{file_stem(case.model, case.dtype)}"
