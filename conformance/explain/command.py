"""Load one cell of a finished run, explain it, and store what was found."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from conformance.catalogue import reproduction_of
from conformance.execution.case_runner import CaseRunner
from conformance.execution.cell.contract.curl import request_to_repeat
from conformance.execution.record.events import EventForwarder, RunEvents
from conformance.execution.record.shared_state import SharedRunState
from conformance.explain.investigation import Investigation, investigate
from conformance.explain.operator_script import operator_script
from conformance.explain.script_header import ScriptHeader
from conformance.explain.scripts import Scripts
from conformance.matrix.cells import CellPlan, Matrix
from conformance.oracle.modules import ranked
from conformance.references.service import ReferenceService
from conformance.references.store import cache_folder
from conformance.results.case import Case
from conformance.results.explanations import (
    Explanation,
    explanation_path,
    write_explanation,
)
from conformance.results.files import write_atomically
from conformance.results.wording.pace import is_due_a_step
from conformance.results.wording.text import one_line, printable
from conformance.worker.protocol.records import from_plain
from conformance.worker.protocol.software import ProbeReport

_ROWS = 6


def explain(
    folder: Path,
    matrix: Matrix,
    plan: CellPlan,
    case: Case,
    show: Callable[[str], None],
) -> bool:
    """Whether the failure came again."""

    def clean(text: str) -> str:
        return one_line(matrix.scrubber.text(text), 2000)

    last_shown = time.monotonic()

    def step(text: str) -> None:
        nonlocal last_shown
        last_shown = time.monotonic()
        show(f"  {clean(text)}")

    probes: list[ProbeReport] = []

    def on_event(call: tuple[str, list[Any]]) -> None:
        name, arguments = call
        if name == "probed":
            probes.append(from_plain(ProbeReport, arguments[1]))
        elif name == "warn" or (name == "step" and is_due_a_step(last_shown)):
            step(arguments[0])

    show(clean(f"{case.cell} {case.check} ({case.cause}): {case.message}"))
    service = ReferenceService(cache_folder(), lambda text: None, step)
    runner = CaseRunner(
        service,
        matrix.scrubber,
        {plan.id.target},
        SharedRunState(),
        cast(RunEvents, EventForwarder(on_event)),
    )
    with contextlib.closing(runner):
        if obstacle := runner.obstacle(plan, case.check):
            show(clean(f"The cell cannot run here. {obstacle.message}"))
            return False
        cell = runner.cell(plan, [])
        found = investigate(cell, case, step)
        summary = clean(" ".join(found.sentences))
        show("")
        for line in (*map(clean, found.sentences), *_table(found)):
            show(line)
        if not (found.failure and found.is_reproduced):
            return False
        if found.failure.location:
            show(clean(f"At {found.failure.location}"))
        explanation = Explanation(
            **plan.id._asdict(),
            check=case.check,
            summary=summary,
            modules=found.suspects,
            operators=list(found.operators),
        )
        script = explanation_path(folder, plan.id).with_suffix(".py")
        call_script = script.with_stem(f"{script.stem}-operator")
        for earlier in (script, call_script, call_script.with_suffix(".pt")):
            earlier.unlink(missing_ok=True)
        write_explanation(folder, explanation)
        show("")
        if request := request_to_repeat(cell, cell.state.findings, matrix.scrubber):
            show(printable(matrix.scrubber.text(str(request))))
            return True
        if server := cell.loaded.server:
            probes[0] = replace(probes[0], versions=server.versions)
        header = ScriptHeader(plan, matrix, probes[0], found.sentences, script.name)
        scripts = {}
        if found.operators and found.operators[0].problem:
            step("trying a script of that one call")
            proven = operator_script(cell, found, header, call_script.with_suffix(".pt"))
            scripts["operator_script"] = call_script, *proven
        if found.wrong or not reproduction_of(case.check).looks_inside:
            scripts["script"] = (
                script,
                *Scripts(cell, service, header, step).proven(found, case.check),
            )
    for key, (file, source, remark) in scripts.items():
        what = key.replace("_", " ")
        if source:
            write_atomically(file, source.encode())
            explanation = explanation.model_copy(update={key: file.name})
            write_explanation(folder, explanation)
            show(f"{what.capitalize()}: {file}\n  {clean(remark)}")
        else:
            show(f"No {what}: {clean(remark)}")
    return True


def _table(found: Investigation) -> Iterator[str]:
    rows = [row for row in ranked(found.suspects)[:_ROWS] if row.size]
    if rows:
        width = max(len(row.name) for row in rows) + 2
        yield f"\n  {'module':<{width}}{'phase':<9}{'error':>9}{'limit':>9}{'× limit':>11}"
    for row in rows:
        numbers = f"{row.size:>9.2g}{row.limit:>9.2g}{row.ratio:>11,.2f}"
        yield f"  {one_line(row.name):<{width}}{row.phase:<9}{numbers}{'  wrong' * (row.ratio > 1)}"
