"""The end of `conformance check`: the cause of each red cell, and one verdict."""

from rich.console import Console
from rich.text import Text

from conformance.diagnosis.culprits import culprit
from conformance.diagnosis.rules import advice_for
from conformance.history.nights import target_runs
from conformance.results.case import Case, Verdict
from conformance.results.check_rows import CheckRows, Row
from conformance.results.folder import ModelRecord, Run
from conformance.results.grid import CellSummary, grids_by_target, reached_a_device
from conformance.results.opinions import has_one_opinion, one_opinion_remark, software_differs
from conformance.results.wording.loss import loss_figures
from conformance.results.wording.phrases import counted, some_of
from conformance.results.wording.text import one_line
from conformance.worker.protocol.verdicts import Cause

# The usual advice for these causes is to run `conformance explain`, which `check` does itself.
_ADVISED_TO_EXPLAIN = (Cause.MISMATCH, Cause.NON_FINITE, Cause.UNKNOWN)


def cells_of(run: Run) -> list[CellSummary]:
    return [cell for grid in grids_by_target(run.cases).values() for cell in grid.cells]


def subject(run: Run) -> str:
    """Such as `gpt2 on cuda (H100)`."""
    case = run.cases[0]
    device = run.header.targets[case.target].device_name
    return one_line(f"{case.model} on {case.target}" + (f" ({device})" if device else ""))


def rows_of(cell: CellSummary) -> list[Row]:
    rows, weak_passes = CheckRows(), cell.weak_passes
    return [rows.row(case, weak_passes.get(case.check)) for case in cell.cases]


def faults_of(cell: CellSummary) -> list[Case]:
    """The first red case of the software and that of the device, since neither causes the other."""
    software = [case for case in cell.cases if software_differs(case)]
    rest = CellSummary([case for case in cell.cases if not software_differs(case)])
    is_red = rest.cases and rest.verdict in (Verdict.FAIL, Verdict.ERROR)
    return [*software, rest.worst] if is_red else software


def diagnosis(run: Run, case: Case) -> dict[str, str]:
    facts = {
        "cause": case.cause,
        "blame": _blame(run, case),
        "at": case.location,
        "note": case.note,
        "advice": None if _advises_explain(case) else case.advice,
    }
    return {name: one_line(str(value)) for name, value in facts.items() if value}


def _blame(run: Run, case: Case) -> str | None:
    (origin,) = (each.origin for each in target_runs(run) if each.name == case.target)
    if blamed := culprit(case, origin, origin.models.get(case.model, ModelRecord())):
        return f"{blamed.name}. {blamed.more}".rstrip()
    return case.blame and "nothing shows whose fault it is"


def show_checks(console: Console, run: Run) -> None:
    """What the verdicts' own lines, which were printed as they came, have left out."""
    for cell in cells_of(run):
        speeds = [case.speed for case in cell.cases if case.speed]
        if speeds or any(case.verdict in (Verdict.FAIL, Verdict.ERROR) for case in cell.cases):
            console.out(f"\n{subject(run)} in {cell.cases[0].dtype}", style="bold")
        for speed in speeds:
            console.out(f"Speed: {speed}")
        for case in faults_of(cell):
            console.out(f"\n{case.check}: {case.message}", style="red")
            for name, value in diagnosis(run, case).items():
                console.out(f"  {name:<8}{value}")
            if software_differs(case) and run.header.matrix_file:
                console.out(f"  MATRIX  {run.header.matrix_file}")  # `check` wrote it
        for case in cell.red:
            if case.reproduction:
                console.out(f"\nTo see the failure of {case.check}:")
                console.out(case.reproduction.indented(2))
    if remark := one_opinion_remark(run.cases):
        console.out(f"\n{remark}")


def verdict_of(run: Run) -> Text:
    """One line, which ends with what each quantised cell loses against its float parent."""
    cells = cells_of(run)
    verdict = _verdict(run, cells)
    for cell in cells:
        if figures := ", ".join(loss_figures(cell.loss)):
            verdict.append(f" Against the float model, {cell.worst.dtype} has {figures}.")
    return verdict


def _verdict(run: Run, cells: list[CellSummary]) -> Text:
    if failed := [c for cell in cells for c in faults_of(cell) if c.verdict is Verdict.FAIL]:
        return Text(f"FAIL: {_how_it_fails(run, failed)}", "bold red")
    undecided = [cell.worst for cell in cells if cell.verdict.is_red]
    if undecided or not reached_a_device(run.cases):
        return Text(f"NO VERDICT: {(undecided or run.cases)[0].message}", "bold yellow")
    passed = sum(cell.passed for cell in cells)
    dtypes = ", ".join(cell.cases[0].dtype for cell in cells if cell.passed)
    alone = sum(map(has_one_opinion, run.cases))
    skipped = len(run.cases) - passed - alone
    said = f"PASS: {subject(run)} passes {counted(passed, 'check')} in {dtypes}"
    sentences = [said + (f"; {skipped} did not apply." if skipped else ".")]
    weak = [cell for cell in cells if cell.weakness]
    for cell in weak:
        which = some_of(cell.weak_passes)
        how = f"the evidence of {which} is weak" if which else "it is weak: no answer was compared"
        sentences.append(f"In {cell.worst.dtype} {how}.")
    if alone:
        sentences.append("`software` had no second environment to compare with.")
    return Text(" ".join(sentences), "bold yellow" if weak else "bold green")


def _how_it_fails(run: Run, failed: list[Case]) -> str:
    hows = [f"{c.check} in {c.dtype} ({c.cause})" for c in failed if not software_differs(c)]
    sentences = [f"{subject(run)} fails {', '.join(hows)}."] if hows else []
    if differs := next(filter(software_differs, failed), None):
        start = "It also" if hows else subject(run)
        sentences.append(
            f"{start} fails {differs.check} ({differs.cause}): even on a CPU, its Python's answer "
            "differs from the trusted one."
        )
    return " ".join(sentences)


def _advises_explain(case: Case) -> bool:
    usual = [*map(advice_for, _ADVISED_TO_EXPLAIN), advice_for(Cause.MISMATCH, is_engine=True)]
    return case.advice in usual
