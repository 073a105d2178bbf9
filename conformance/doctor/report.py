"""What the doctor prints."""

from collections.abc import Callable, Iterator
from typing import cast

from conformance.doctor.estimates import Estimates
from conformance.doctor.models import ModelSurvey, look_for_models
from conformance.doctor.targets import Health, examine
from conformance.history.nights import package_versions
from conformance.matrix import names
from conformance.matrix.cells import CellPlan, Matrix
from conformance.matrix.schema import Target
from conformance.matrix.unmatched import unmatched_rules
from conformance.results.wording.phrases import counted
from conformance.results.wording.text import printable


def print_report(matrix: Matrix, show: Callable[[str], None]) -> bool:
    """Whether a run would reach a device, with nothing in its way."""

    def say(lines: Iterator[str]) -> None:
        for line in lines:
            show(printable(matrix.scrubber.text(line)).replace("\n", " "))

    targets = matrix.document.targets
    healths = examine(targets)
    for name, health in healths.items():
        say(_of_target(name, targets[name], health))
    present = [cell for cell in matrix.cells.values() if healths[cell.id.target].is_present]
    survey = look_for_models(present or list(matrix.cells.values()))
    say(_of_matrix(matrix, present, survey))
    estimates = Estimates(present, matrix.document.checks, survey)
    say(estimates.lines())

    obstacles = [
        f"target {name}"
        for name, health in healths.items()
        if health.error or (targets[name].required and not health.is_present)
    ]
    obstacles += [*(f"model {name}" for name in survey.problems), *estimates.obstacles]
    if not present:
        obstacles.append("no target is present")
    show(f"\nNot ready: {', '.join(obstacles)}." if obstacles else "\nReady to run.")
    return not obstacles


def _of_target(name: str, target: Target, health: Health) -> Iterator[str]:
    report = health.report
    if health.error:
        state = f"ERROR: {health.error}"
    elif health.is_present:
        state = "present"
    else:
        state = f"{'REQUIRED, but ' if target.required else ''}absent: {report.absent}"
    yield f"{name} ({target.stack_name} on {target.device}): {state}"
    cards = f"{len(health.cards)} ({', '.join(health.cards)})" if health.cards else None
    versions = ", ".join(" ".join(pair) for pair in package_versions(report).items())
    for label, value in (
        ("device", report.device_name or (health.is_present and "not known")),
        ("cards", cards if health.are_cards_counted else "not known"),
        ("driver", report.driver),
        ("server", _program_of(target)),
        ("packages", None if report.missing else versions),
        *(("conflict", conflict) for conflict in health.conflicts),
        ("next", health.next_step),
    ):
        if value:
            yield f"  {label:<9}{value}"


def _program_of(target: Target) -> str | None:
    command = target.declaration.starts_server and cast(list[str], target.options["command"])
    return f"{command[0]}, which a run starts for each cell" if command else None


def _of_matrix(matrix: Matrix, present: list[CellPlan], survey: ModelSurvey) -> Iterator[str]:
    checks = matrix.document.checks
    total = sum(cell.has_case(check) for cell in matrix.cells.values() for check in checks)
    to_run = sum(
        cell.has_case(check) and not cell.why_excluded(check)
        for cell in present
        for check in checks
    )
    yield ""
    yield f"{matrix.file.name}: {counted(total, 'case')}, of which {to_run:,} would run here"
    if own := [check for check in checks if check not in names.CHECKS]:
        yield f"  checks   {', '.join(own)} must come from test files of your own"
    for unmatched in unmatched_rules(matrix):
        yield f"  warning  {unmatched}"
    for name, problem in survey.problems.items():
        yield f"  MISSING  {name}: {problem}"
