"""Confirm both ends, search between them, and say what was found."""

from collections.abc import Callable

from packaging.version import Version

from conformance.bisection.search import State, first_bad
from conformance.bisection.trials import Trials
from conformance.results.phrases import counted
from conformance.results.text import one_line


def bisect(
    trials: Trials, releases: list[Version], earlier_checks: list[str], show: Callable[[str], None]
) -> bool:
    """Whether a release was named. `releases` run from the good one to the bad one."""
    package, case, good, bad = trials.package, trials.case, releases[0], releases[-1]
    states: dict[Version, State] = {}

    def state_of(version: Version) -> State:
        states[version], why = trials.of(version)
        line = f"  {package} {version}: {states[version].value}" + (f": {why}" if why else "")
        show(one_line(trials.matrix.scrubber.text(line)))
        return states[version]

    tries = 2 + (len(releases) - 2).bit_length()
    show(
        f"{case.cell} {case.check} ({case.cause}): {counted(len(releases), 'release')} of "
        f"{package} from {good} to {bad}, in about {tries} tries."
    )
    if state_of(bad) is State.GOOD and earlier_checks:
        show("  It passes alone, so the cell's earlier checks now run before it.")
        trials.checks[:0] = earlier_checks
        state_of(bad)
    if states[bad] is State.GOOD:
        show(f"No answer: the case passes with {package} {bad}, so name another --bad.")
        return False
    if state_of(good) is State.BAD:
        show(f"No answer: the case fails with {package} {good} too, so name an earlier --good.")
        return False
    found = first_bad(releases, state_of)
    if skipped := sorted(each for each, state in states.items() if state is State.SKIPPED):
        show(f"Skipped: {', '.join(map(str, skipped))}.")
    for end, state in ((found.bad, State.BAD), (found.good, State.GOOD)):
        if states[end] is not state:
            show(f"No answer: no release that could be tried was {state.value}.")
            return False
    show(f"Last good release: {package} {found.good}")
    if untried := ", ".join(map(str, found.untried)):
        show(f"The fault may have come with a skipped one: {untried}.")
    show(f"First bad release{' that could be tried' * bool(found.untried)}: {package} {found.bad}")
    return True
