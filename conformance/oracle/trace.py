"""The oracle's inputs and its findings."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformance.results.case import Detail
from conformance.results.reproduction import Unsupported
from conformance.results.visible_faults import VisibleFault, largest
from conformance.worker.protocol.decoding import ForcedPath, Trace
from conformance.worker.protocol.exchanges import ApiRequest
from conformance.worker.protocol.truth import TruePath
from conformance.worker.protocol.verdicts import Blame, Cause, Evidence

STEP = "step"


class Expected(TruePath):
    """A path of the reference, with its control and what else a cell is judged by."""

    tie_margin: float = 0.0  # rounding can flip a router whose margin is below this
    dtype: str = "fp32"
    control: Trace | None = field(default=None, repr=False)  # fp32 has one only where needed
    is_fp32_control: bool = False  # the control's error is only that of fp32's own rounding
    is_coarse: bool = False  # the control's error is that of quantising the weights
    private: bool = False
    # Of a path too short to set its own limits: the longer one whose limits it may use too.
    whole: "Expected | None" = field(default=None, repr=False)

    def spelt(self, token: int) -> str:
        return "a token" if self.private or token < 0 else f"token {token}"

    def request(self, steps: int | None = None) -> ForcedPath:
        tokens, watched = self.tokens[:steps], self.watched[:steps]
        return ForcedPath(self.prompt, tokens, watched, self.routing, self.tie_margin, self.medium)

    def detail(self, true_tokens: list[int], tokens: list[int], **more: Any) -> Detail:
        """The detail of a failure on this path. It has no tokens if the path is private."""
        if self.private:
            return Detail(name=self.name, **more)
        return Detail(name=self.name, true_tokens=true_tokens, tokens=tokens, **more)


@dataclass(frozen=True)
class Judged:
    """How much of what a finding meant to judge was put to a test that it could have failed."""

    subject: str
    count: int
    due: int
    unit: str = STEP
    why_not_all: str | None = None


@dataclass(frozen=True)
class Breach:
    """The request that shows a problem. The case gets it as a `curl` line, unless it is private."""

    request: ApiRequest
    expected: str
    came: str
    beside: tuple[ApiRequest, ...] = ()  # requests that must be in flight at the same time
    further: tuple["Breach", ...] = ()  # of the other problems that the finding states


@dataclass(frozen=True)
class Finding:
    """The result of one judgement: a problem or none, and the share of the tolerance used."""

    problem: str | None = None  # one sentence; None if all is well
    tolerance_used: float | None = None
    cause: Cause = Cause.MISMATCH
    blame: Blame | None = None  # set only where the numbers show who is at fault
    detail: Detail | None = field(default=None, compare=False)
    evidence: Evidence | None = None  # where it is weaker than the check usually has
    judged: Judged | None = None  # without it, a finding can fail a case but not pass one
    breach: Breach | None = field(default=None, compare=False)
    unsupported: Unsupported | None = None  # a clean refusal, which is neither green nor red
    visible_faults: tuple[VisibleFault, ...] = field(default=(), compare=False)


def worst(findings: list[Finding]) -> Finding:
    """A problem with no number, else the finding that used most of its tolerance.

    Its visible faults are those that hold for all of the findings.
    """

    def severity(finding: Finding) -> tuple[bool, float]:
        unmeasured = np.inf if finding.problem else -1.0
        used = finding.tolerance_used
        return finding.problem is not None, unmeasured if used is None else used

    visible = largest(fault for finding in findings for fault in finding.visible_faults)
    return replace(max(findings, key=severity), visible_faults=visible)
