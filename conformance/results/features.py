"""Blame a feature for a failure that the plain target does not have.

That is decided as results are read, since either cell may run first, or in another run.
"""

from conformance.results.case import Case, CellId, Stage, Verdict
from conformance.worker.protocol.verdicts import Blame

FAILING = (Verdict.FAIL, Verdict.KNOWN)


def plain_target(target: str, feature: str) -> str:
    return target.removesuffix(f"+{feature}")


def plain_identity(case: Case) -> tuple[CellId, str]:
    """Of the same check on the target without the case's feature."""
    return case.cell._replace(target=plain_target(case.target, case.feature or "")), case.check


def blamed(case: Case, plain: Case | None) -> Case:
    if not (case.feature and plain and case.verdict in FAILING) or case.blame == Blame.FEATURE:
        return case
    if plain.verdict is Verdict.PASS:
        why = f"the check passes on {plain.target}"
    elif case.stage is Stage.LOAD and plain.stage in (Stage.GENERATE, Stage.COMPARE):
        why = f"{plain.target} loads the model"
    else:
        return case
    message = f"This fails only with {case.feature}: {why}. {case.message}"
    return case.model_copy(update={"blame": Blame.FEATURE, "message": message})
