"""A report of a red run, in Markdown, to paste into a ticket."""

import sys
from collections.abc import Iterator
from pathlib import Path

from conformance.history.nights import package_versions
from conformance.quickstart.verdict import cells_of, diagnosis, faults_of, rows_of, subject
from conformance.results.case import Case, Verdict
from conformance.results.explanations import FOLDER, Explanation, read_explanations
from conformance.results.files import write_atomically
from conformance.results.folder import Run
from conformance.results.opinions import software_differs
from conformance.results.wording.markdown import block, code, table
from conformance.results.wording.phrases import share


def write_ticket(run: Run, folder: Path) -> Path | None:
    """None if it cannot be written: the verdict matters more, so that is only a warning."""
    file = folder / f"ticket-{run.header.run_id}.md"
    try:
        write_atomically(file, ("\n\n".join(_paragraphs(run, folder)) + "\n").encode())
    except OSError as error:
        print(
            f"WARNING: no report for a ticket: {error.filename}: {error.strerror}.", file=sys.stderr
        )
        return None
    return file


def _paragraphs(run: Run, folder: Path) -> Iterator[str]:
    explanations, _ = read_explanations(folder)
    red = [cell for cell in cells_of(run) if cell.verdict in (Verdict.FAIL, Verdict.ERROR)]
    first = red[0].worst
    target = run.header.targets[first.target]
    yield f"# {code(subject(run))}: {code(str(first.cause))} in {code(first.check)}"
    if software_differs(first):
        yield (
            "llm-conformance ran the model in fp32 on a CPU, and this Python's answer differs from "
            "the trusted one. The device does not cause that difference."
        )
    else:
        yield "llm-conformance compared the model on this device with itself in fp32 on a CPU."
    if invocation := run.header.invocation:
        yield block(invocation.command, "python" if invocation.in_python else "sh")
        if invocation.needs:
            yield block("\n".join(invocation.needs))
    setup = {
        "model": run.header.models[first.model].source,
        "target": f"{target.device} through {target.stack}",
        "device": target.device_name,
        "driver": target.driver,
        **package_versions(target),
        **{f"server's {name}": text for name, text in target.served.get(first.model, {}).items()},
        "llm-conformance": run.header.suite_version,
    }
    yield table(["setup", ""], [[code(name), code(text)] for name, text in setup.items() if text])
    for cell in red:
        yield f"## In {code(cell.worst.dtype)}"
        for fault in faults_of(cell):
            explanation = None if software_differs(fault) else explanations.get(fault.cell)
            yield from _failure(run, fault, explanation, folder)
        for case in cell.red:
            if case.reproduction:
                yield f"This request shows the failure of {code(case.check)}:"
                yield block(str(case.reproduction))
        rows = [
            [code(case.check), verdict, share(case.tolerance_used), code(message)]
            for case, verdict, message in rows_of(cell)
        ]
        yield table(["check", "verdict", "tolerance used", ""], rows)


def _failure(run: Run, case: Case, explanation: Explanation | None, folder: Path) -> Iterator[str]:
    facts = (f"{name}: {value}" for name, value in diagnosis(run, case).items())
    yield block("\n".join([f"{case.check}: {case.message}", *facts]))
    if explanation:
        yield "Where it begins:"
        yield block(explanation.summary.replace(". ", ".\n"))
    if explanation and explanation.script:
        yield "This script reproduces the failure without llm-conformance:"
        yield block((folder / FOLDER / explanation.script).read_text(encoding="utf-8"), "python")
    if case.log:
        yield "The end of the worker's log:"
        yield block(case.log)
