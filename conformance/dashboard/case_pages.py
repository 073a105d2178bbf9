"""The pages about failures, and what their templates may call."""

import shlex
from collections.abc import Iterator
from typing import Any

from conformance.dashboard import glossary
from conformance.dashboard.difference import parted
from conformance.dashboard.explained import Explanations
from conformance.dashboard.findings import Entry, Findings
from conformance.dashboard.inside import bar_length, inside_of
from conformance.dashboard.plots import step_plot

Page = tuple[str, str, dict[str, Any]]  # its address, its template, and what that is given


def failure_pages(everything: Findings, explanations: Explanations) -> Iterator[Page]:
    for group in (*everything.failures, *everything.known):
        for entry in group.entries:
            explained = explanations.of(entry)
            values = {
                "entry": entry,
                "group": group,
                "explained": explained,
                "inside": inside_of(entry, explained),
            }
            yield entry.page, "case.html", values
    yield "failures.html", "failures.html", {"findings": everything}
    yield "glossary.html", "glossary.html", {"terms": glossary.terms()}


def template_globals() -> dict[str, Any]:
    return {
        "bar_length": bar_length,
        "defined": glossary.defined,
        "explain": explain,
        "parted": parted,
        "rerun": rerun,
        "step_plot": step_plot,
    }


def rerun(entry: Entry) -> str:
    """The command that reruns the whole cell, since a fault may depend on earlier checks."""
    matrix = entry.origin.matrix or "MATRIX"
    return shlex.join(["conformance", "run", matrix, "-k", f"[{entry.case.cell}]"])


def explain(entry: Entry) -> str:
    folder = entry.origin.folder.absolute() if entry.origin.folder else "RUN_DIR"
    return shlex.join(["conformance", "explain", str(folder), *entry.case.cell])
