"""A report of a red run, in Markdown, to paste into a ticket."""

from collections.abc import Iterator
from pathlib import Path

from conformance.quickstart.verdict import cells_of, diagnosis, rows_of, subject
from conformance.results.case import Case, Verdict
from conformance.results.explanations import FOLDER, Explanation, read_explanations
from conformance.results.folder import Run
from conformance.results.markdown import block, code, table
from conformance.results.phrases import share


def write_ticket(run: Run, folder: Path, command: str) -> Path:
    file = folder / f"ticket-{run.header.run_id}.md"
    file.write_text("\n\n".join(_paragraphs(run, folder, command)) + "\n", encoding="utf-8")
    return file


def _paragraphs(run: Run, folder: Path, command: str) -> Iterator[str]:
    explanations, _ = read_explanations(folder)
    red = [cell for cell in cells_of(run) if cell.verdict in (Verdict.FAIL, Verdict.ERROR)]
    first = red[0].worst
    target = run.header.targets[first.target]
    yield f"# {code(subject(run))}: {code(str(first.cause))} in {code(first.check)}"
    yield "llm-conformance compared the model on this device with itself in fp32 on a CPU:"
    yield block(command, "sh")
    setup = {
        "model": run.header.models[first.model].source,
        "target": f"{target.device} through {target.stack}",
        "device": target.device_name,
        "driver": target.driver,
        **target.versions,
        "llm-conformance": run.header.suite_version,
    }
    yield table(["setup", ""], [[code(name), code(text)] for name, text in setup.items() if text])
    for cell in red:
        yield f"## In {code(cell.worst.dtype)}"
        yield from _failure(cell.worst, explanations.get(cell.worst.cell), folder)
        rows = [
            [code(case.check), case.verdict.value, share(case.tolerance_used), code(message)]
            for case, message in rows_of(cell)
        ]
        yield table(["check", "verdict", "tolerance used", ""], rows)


def _failure(case: Case, explanation: Explanation | None, folder: Path) -> Iterator[str]:
    facts = (f"{name}: {value}" for name, value in diagnosis(case).items())
    yield block("\n".join([f"{case.check}: {case.message}", *facts]))
    if explanation:
        yield "Where it begins:"
        yield block(explanation.summary.replace(". ", ".\n"))
    if explanation and explanation.script:
        yield "This script shows it without llm-conformance:"
        yield block((folder / FOLDER / explanation.script).read_text(encoding="utf-8"), "python")
    if case.log:
        yield "The end of the worker's log:"
        yield block(case.log)
