"""The pages about failures, and what their templates may call."""

from collections.abc import Iterator
from typing import Any

from conformance.dashboard import glossary
from conformance.dashboard.difference import parted
from conformance.dashboard.explained import Explanations
from conformance.dashboard.findings import Findings
from conformance.dashboard.inside import bar_length, inside_of
from conformance.dashboard.next_steps import RUN_DIR, advice_of, commands_of
from conformance.dashboard.plots import step_plot
from conformance.diagnosis.culprits import culprit, device_of, software_of
from conformance.results.wording.causes import cause_in_words, result_in_words

Page = tuple[str, str, dict[str, Any]]  # its address, its template, and what that is given


def failure_pages(everything: Findings, explanations: Explanations) -> Iterator[Page]:
    for group in (*everything.failures, *everything.known):
        for entry in group.entries:
            found = explanations.of(entry)
            own = found if found and found.case is entry.case else None
            values = {
                "entry": entry,
                "group": group,
                "explained": own,
                "explained_at": None if own or not found else found.case,
                "inside": inside_of(entry, own),
                "commands": commands_of(entry, is_explained=found is not None),
            }
            yield entry.page, "case.html", values
    yield "failures.html", "failures.html", {"findings": everything}
    yield "glossary.html", "glossary.html", {"terms": glossary.terms()}


def template_globals() -> dict[str, Any]:
    return {
        "RUN_DIR": RUN_DIR,
        "advice_of": advice_of,
        "bar_length": bar_length,
        "cause_in_words": cause_in_words,
        "culprit": culprit,
        "defined": glossary.defined,
        "described_checks": glossary.checks,
        "device_of": device_of,
        "parted": parted,
        "result_in_words": result_in_words,
        "software_of": software_of,
        "step_plot": step_plot,
        "terms_in": glossary.terms_in,
    }
