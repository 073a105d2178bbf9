"""One row of results."""

import math
from datetime import date
from enum import Enum
from typing import Annotated, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer

from conformance.results.inner_errors import ModuleError, OperatorError, rounded
from conformance.results.quality import Nats, Quality, Share
from conformance.results.reproduction import RequestToRepeat, Unsupported
from conformance.results.visible_faults import VisibleFault
from conformance.worker.protocol.placement import Compilations, Timing
from conformance.worker.protocol.verdicts import Blame, Cause, Evidence

EVIDENCE = tuple(Evidence)  # from strongest to weakest
_Word = TypeVar("_Word")
# A later release may have stored a word that this one does not know. It stays plain text.
_OrLater = Annotated[_Word | str | None, Field(union_mode="left_to_right")]
_Figures = list[Annotated[float | None, PlainSerializer(rounded)]]


class Verdict(str, Enum):
    """A case's verdict, listed from best to worst."""

    SKIP = "skip"
    PASS = "pass"
    KNOWN = "known"
    NOT_RUN = "not-run"
    ERROR = "error"
    FAIL = "fail"

    @property
    def is_red(self) -> bool:
        return self in (Verdict.NOT_RUN, Verdict.ERROR, Verdict.FAIL)


class Stage(str, Enum):
    """The step at which a case ended."""

    PROBE = "probe"
    REFERENCE = "reference"
    LOAD = "load"
    TOKENIZE = "tokenize"
    GENERATE = "generate"
    COMPARE = "compare"


class CellId(NamedTuple):
    """The model, target and dtype that name a cell."""

    model: str
    target: str
    dtype: str

    def __str__(self) -> str:
        return "-".join(self)


class CaseId(BaseModel):
    """The cell and the check that name a case."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model: str
    target: str
    dtype: str
    check: str

    @property
    def cell(self) -> CellId:
        return CellId(self.model, self.target, self.dtype)

    @property
    def identity(self) -> tuple[CellId, str]:
        return self.cell, self.check


class Detail(BaseModel):
    """A failed prompt's errors, step by step. Of what is stored, only the texts reveal it."""

    name: str
    errors: _Figures = []
    control: _Figures = []
    limits: _Figures = []
    median_limit: float | None = None
    forced: bool = False  # the device was fed the reference's tokens
    of_choices: bool = False  # each error is how far the chosen token trails the reference's
    reference_text: str | None = None
    device_text: str | None = None
    # These are not stored.
    true_tokens: list[int] = Field([], exclude=True)
    tokens: list[int] = Field([], exclude=True)
    step: int | None = Field(None, exclude=True)  # the first wrong choice, if there are no logits

    @property
    def has_logit_errors(self) -> bool:
        return bool(self.errors) and not self.of_choices

    def with_gaps(self, gaps: list[tuple[float, float]] | None) -> "Detail":
        """For a stack without logits: how far each chosen token trails, and how far it may."""
        if not gaps:
            return self
        errors, limits = ([float(each) for each in column] for column in zip(*gaps, strict=True))
        return self.model_copy(update={"errors": errors, "limits": limits, "of_choices": True})


def _is_a_possible_speed(speed: Timing) -> Timing:
    figures = (speed.tokens_per_second, speed.first_token_seconds)
    if not all(each is None or 0 < each < math.inf for each in figures):
        raise ValueError("a speed must be positive and finite")
    return speed


class KnownEntry(BaseModel):
    """An entry of `[[known]]` that covers a case, whether or not it excuses it."""

    model_config = ConfigDict(frozen=True)

    entry: str  # its globs and its cause, to find it by
    reason: str = ""
    expires: date | None = None


class Attempt(BaseModel):
    """One try of a case that had several."""

    verdict: Verdict
    cause: _OrLater[Cause] = None
    message: str = ""
    tolerance_used: float | None = None
    card: str | None = None
    after: list[str] = []  # the cells that its worker ran before

    def __str__(self) -> str:
        cause = f" ({self.cause})" if self.cause else ""
        card = f" on {self.card}" if self.card else ""
        worker = f"after {', '.join(self.after)}" if self.after else "in a new worker"
        return f"{self.verdict.value}{cause}{card} {worker}: {self.message}"


class Case(CaseId):
    """The result of one check on one cell: a line of `cases.jsonl`."""

    verdict: Verdict
    stage: Stage | None = None
    cause: _OrLater[Cause] = None
    blame: _OrLater[Blame] = None
    message: str = ""
    tolerance_used: float | None = None
    evidence: _OrLater[Evidence] = None
    steps_judged: int | None = None
    gaps: list[str] = []  # a sentence for each thing that a pass should cover and does not
    visible_faults: tuple[VisibleFault, ...] = ()  # of a pass: the least that would have failed it
    excluded: bool = False  # of a skip: the check applies, and the matrix leaves it out
    model_digest: str | None = None
    reference_digest: str | None = None
    seconds: float = 0.0
    log: str | None = None
    note: str | None = None
    advice: str | None = None
    location: str | None = None  # the line at fault, as "file:line in function: code"
    card: str | None = None
    scheme: str | None = None  # of a quantised cell, as read from the loaded model
    compilations: Compilations | None = None  # of the generation that took the most
    feature: str | None = None  # the serving feature that was on
    proof: str | None = None  # of a feature's pass: what the engine reported of it
    speed: Annotated[Timing, AfterValidator(_is_a_possible_speed)] | None = None  # of `generate`
    detail: Detail | None = None
    reproduction: RequestToRepeat | None = None  # of a breach of the chat contract
    unsupported: list[Unsupported] = []  # what the server refused cleanly, whatever the verdict
    kl: Nats | None = None  # of `quality`: the mean divergence from the float parent
    top1_agreement: Share | None = None
    quality: Quality | None = None
    operators: list[OperatorError] = []  # of `operators`, worst first
    layers: list[ModuleError] = []  # of a red `layers`, in order of execution
    attempts: list[Attempt] = []  # empty if there was only one
    known: tuple[KnownEntry, ...] = ()  # the one that excuses a `known` case comes first
