"""The exception by which a case ends in anything but a pass."""

from dataclasses import dataclass

from conformance.results.case import Stage, Verdict
from conformance.worker.protocol.verdicts import Blame, Cause


@dataclass(eq=False)
class Outcome(Exception):
    """How a case ended; checks raise it for any verdict but a pass."""

    verdict: Verdict
    stage: Stage
    message: str
    cause: Cause | None = None
    blame: Blame | None = None
    log: str | None = None
    advice: str | None = None
    location: str | None = None
    reason: str | None = None  # why a case was skipped, as a phrase that fits into a sentence
    raised: str | None = None  # the name of the exception's type, if one was raised
    proof: str | None = None  # of a feature's pass: what the engine reported of it

    @classmethod
    def does_not_apply(cls, stage: Stage, reason: str) -> "Outcome":
        """The skip of a check that makes no sense for this model or this stack."""
        return cls(Verdict.SKIP, stage, f"Does not apply: {reason}.", reason=reason)

    def __str__(self) -> str:
        return self.message
