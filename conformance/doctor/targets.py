"""Examine each target in a throwaway worker."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from conformance.diagnosis.diagnose import diagnose
from conformance.diagnosis.rules import advice_for
from conformance.matrix.schema import Target
from conformance.results.case import Stage, Verdict
from conformance.supervisor import environments
from conformance.supervisor.client import Worker
from conformance.supervisor.errors import WorkerError, WorkerRefused
from conformance.worker.protocol.cards import CountCards
from conformance.worker.protocol.software import Probe, ProbeReport, Requirements

_AT_ONCE = 8
_LONGEST_WAIT = 120.0


@dataclass
class Health:
    """What the doctor found out about one target."""

    report: ProbeReport = field(default_factory=ProbeReport)
    cards: list[str] = field(default_factory=list)
    are_cards_counted: bool = True
    conflicts: list[str] = field(default_factory=list)
    error: str | None = None
    next_step: str | None = None

    @property
    def is_present(self) -> bool:
        return not (self.error or self.report.absent)


def examine(targets: dict[str, Target]) -> dict[str, Health]:
    """Targets that share a kind of card are examined in turn: a Gaudi serves one process."""
    queues: dict[str, list[str]] = {}
    for name, target in targets.items():
        queues.setdefault(f"cpu {name}" if target.kind == "cpu" else target.kind, []).append(name)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        done = pool.map(lambda names: {n: _health(targets[n]) for n in names}, queues.values())
        found = {name: health for part in done for name, health in part.items()}
    return {name: found[name] for name in targets}


def _health(target: Target) -> Health:
    health, timeout = Health(), min(target.timeout or _LONGEST_WAIT, _LONGEST_WAIT)
    stack, environment = target.stack_spec, environments.for_target(target)
    try:
        with Worker(replace(environment, ranks=1)) as worker:
            health.conflicts = conflicts(**vars(worker.ask(Requirements(stack), timeout)))
            if target.kind != "cpu" and target.declaration.runs_the_model:
                cards = worker.ask(CountCards(stack, target.cards), timeout)
                health.cards = cards.ids if cards else []
                health.are_cards_counted = not cards or cards.is_counted
            health.report = worker.ask(Probe(stack), timeout)
        if 0 < len(health.cards) < target.cards:
            lack = f"it needs {target.cards} cards and has {len(health.cards)}"
            health.report = replace(health.report, absent=lack)
        if target.ranks > 1 and health.is_present:
            with Worker(replace(environment, ranks=2)) as worker:
                worker.ask(Requirements(stack), timeout)  # ranks refuse to start without them
    except WorkerError as error:
        outcome = diagnose(error, Stage.PROBE, Verdict.ERROR, target.kind)
        health.error = outcome.message
        if not isinstance(error, WorkerRefused):  # a refusal's message already gives the next step
            health.next_step = outcome.advice or advice_for(outcome.cause)
        return health
    health.next_step = _next_step(target, health)
    return health


def conflicts(asked: dict[str, list[str]], installed: dict[str, str], python: str) -> list[str]:
    versions = {canonicalize_name(name): version for name, version in installed.items()}
    short = ".".join(python.split(".")[:2])
    context = {"extra": "", "python_version": short, "python_full_version": python}
    found = []
    for package, lines in asked.items():
        for line in lines:
            with contextlib.suppress(InvalidRequirement):
                needed = Requirement(line)
                version = versions.get(canonicalize_name(needed.name))
                applies = version and (not needed.marker or needed.marker.evaluate(context))
                if applies and not needed.specifier.contains(str(version), prereleases=True):
                    found.append(f"{package} needs {needed.name}{needed.specifier}, not {version}")
    return list(dict.fromkeys(found))


def _next_step(target: Target, health: Health) -> str | None:
    missing = health.report.missing
    if not health.report.absent:
        return "Install the releases that are needed above." if health.conflicts else None
    if missing and missing == target.declaration.package:
        return (
            f"Install llm-conformance[{target.stack}] in its own environment; name it in `python`."
        )
    if missing in [name.partition(".")[0] for name in target.imports]:
        return "Install it, or name the environment that has it in the target's `python`."
    if health.report.is_kind_unknown:
        return "Correct `device`, or name the module that brings it in the target's `imports`."
    if target.declaration.when_absent:
        return target.declaration.when_absent
    if missing == "habana_frameworks":
        return "Run in Gaudi's own environment, or name it in the target's `python` or `launcher`."
    return f"Install the driver and a build of torch for {target.kind}, or name one in `python`."
