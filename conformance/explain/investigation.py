"""The steps of `conformance explain`: reproduce a failure, then narrow it down."""

from collections.abc import Callable
from dataclasses import dataclass, field

from conformance.catalogue import reproduction_of
from conformance.execution.cell.cell import Cell
from conformance.execution.inside import layers, watching
from conformance.explain import narrowing
from conformance.explain.reproduce import (
    WrongAnswer,
    failure_of,
    running_module,
    wrong_answer,
)
from conformance.oracle.modules import ranked, when_wrong
from conformance.oracle.operators import JudgedOperator, ranked_operators
from conformance.oracle.scheme import WEIGHT_FACTOR
from conformance.oracle.trace import Finding, worst
from conformance.results.case import Case, Stage, Verdict
from conformance.results.explanations import WRONG_NUMBERS
from conformance.results.inner_errors import ModuleError
from conformance.results.outcome import Outcome
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.decoding import ForcedPath
from conformance.worker.protocol.verdicts import Cause
from conformance.worker.protocol.watching import WatchOperators

_ENOUGH_IN_COMMON = 0.9


@dataclass
class Investigation:
    """What `conformance explain` has found out about a failure."""

    failure: Outcome | None = None  # as it was reproduced
    sentences: list[str] = field(default_factory=list)
    suspects: list[ModuleError] = field(default_factory=list)
    operators: list[JudgedOperator] = field(default_factory=list)  # worst first
    watched: list[list[ForcedPath]] = field(default_factory=list)  # the batches that showed them
    is_private: bool = False  # those batches are
    wrong: WrongAnswer | None = None  # the smallest request that shows it
    step: int | None = None

    @property
    def is_reproduced(self) -> bool:
        return self.failure is not None and self.failure.verdict is Verdict.FAIL


def investigate(cell: Cell, case: Case, step: Callable[[str], None]) -> Investigation:
    step(f"running {case.check} again")
    found = Investigation(failure := failure_of(cell, case))
    say = found.sentences.append
    if failure is None:
        say("The failure does not come again. It may be flaky, or depend on earlier checks.")
    elif failure.verdict is not Verdict.FAIL:
        say(f"Nothing can be decided now: {failure.message}")
    elif failure.cause is Cause.SOFTWARE_DIFFERS:
        say("The device is not involved: the two Pythons differ on a CPU, so compare their files.")
    elif failure.stage is Stage.GENERATE:
        module = running_module(failure)
        say(f"It fails in {module}." if module else "The failure cannot be traced to a module.")
    elif worst([Finding(), *cell.state.findings]).breach:
        say(f"It fails again, and a single request shows it. {failure.message}")
    elif failure.cause not in WRONG_NUMBERS or failure.stage is not Stage.COMPARE:
        say(f"No module is involved. The check fails again with this message. {failure.message}")
    else:
        try:
            _locate_wrong_answer(cell, case.check, found, step)
        except (Outcome, WorkerError) as error:
            is_private = cell.plan.has_private_prompts
            say("The search ended early" + ("." if is_private else f": {error}"))
    return found


def _locate_wrong_answer(
    cell: Cell,
    check: str,
    found: Investigation,
    step: Callable[[str], None],
) -> None:
    say = found.sentences.append
    if cell.plan.is_quantised and (weights := cell.weights()) and weights.problem:
        for name, ratio in (cell.references.distances() or {}).items():
            found.suspects.append(
                ModuleError(
                    name=name, phase="prefill", error=ratio, limit=WEIGHT_FACTOR, measure="noise"
                )
            )
        say(f"The stored weights of {ranked(found.suspects)[0].name} are the first to be wrong.")
        return
    found.wrong = wrong = wrong_answer(cell, check)
    if reproduction_of(check).looks_inside:
        found.watched = watching.usual_batches(cell)
    elif wrong:
        found.watched = [[path.request() for path in wrong.batch]]
        found.is_private = any(path.private for path in wrong.batch)
    else:
        say(f"Forced decoding is right, so the fault is in something that only `{check}` does.")
        return
    step("comparing the modules")
    _name_module(cell, found)
    step("comparing the operators")
    _name_operator(cell, found)
    if wrong is None:
        say("The error is too small or too rare to show in the logits of the usual prompts.")
        return
    if len(wrong.batch) > 1:
        say("It shows only in a padded batch.")
        return
    if wrong.path.medium or not cell.is_text_only:  # cannot be cut or continued
        found.step = narrowing.first_bad_step(wrong)
        return
    step("looking for the shortest prompt")
    found.wrong = short = narrowing.shortest(cell, wrong)
    found.step = narrowing.first_bad_step(short)
    at = "" if found.step is None else f", and its first bad step is step {found.step + 1}"
    say(f"The shortest prompt found to show it has {len(short.path.prompt)} tokens{at}.")
    if cell.plan.target.declaration.is_remote:
        if short.finding.detail is None or not short.finding.detail.has_logit_errors:
            return
        if narrowing.is_wrong_without_cache(cell, short.path):
            say("It is wrong also when each step is the first token of a reply.")
        else:
            say("It is wrong only inside a reply: each step is right as a first token.")
    elif narrowing.is_wrong_without_cache(cell, short.path):
        say("It is wrong with and without the cache.")
    else:
        say("It is wrong only with the cache.")


def _name_module(cell: Cell, found: Investigation) -> None:
    say = found.sentences.append
    if why := layers.why_hidden(cell):
        say(f"No module can be named: {why}.")
        return
    try:
        found.suspects, modules, *_ = layers.compare_modules(
            cell, found.watched[0], found.is_private
        )
    except Outcome as outcome:
        if outcome.verdict is not Verdict.SKIP and outcome.cause is not Cause.NO_EVIDENCE:
            raise
        say(f"No module can be named. {outcome.message}")
        return
    if found.suspects and (first := ranked(found.suspects)[0]).ratio > 1:
        when = when_wrong(first.name, found.suspects)
        say(f"The first module that goes wrong is {first.name}, {when}.")
    else:
        say("No module is wrong on its own.")
    if (share := len({each.name for each in found.suspects}) / modules) < _ENOUGH_IN_COMMON:
        say(f"The stack shows {share:.0%} of the reference's modules, so this is a rough guide.")


def _name_operator(cell: Cell, found: Investigation) -> None:
    if not cell.load().shows_operators:
        return
    seen = cell.ask(WatchOperators(found.watched, cell.plan.approximations), found.is_private)
    found.operators = ranked_operators(seen.operators)
    if found.operators and (problem := found.operators[0].problem):
        found.sentences.append(f"The operator {problem}")
    elif found.operators and not seen.effect.raised:
        found.sentences.append("Every operator that could be judged is right.")
