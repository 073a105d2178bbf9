"""A second opinion: the answers of the target's own Python, each beside a trusted answer."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from conformance.catalogue import CHECKS
from conformance.matrix.cells import CellPlan
from conformance.oracle.software import judge_answer
from conformance.oracle.tolerance import MOST_FP32_WIDENING
from conformance.oracle.trace import Expected, Finding, worst
from conformance.references.baselines import CHECKPOINT, Baseline, with_other_kernels
from conformance.references.code import MODELLING_PACKAGES, code_digest, differing_packages
from conformance.references.lookup import ReferenceLookup
from conformance.references.questions import CHAT, IMAGE, PROMPTS, SOFTWARE, Question, questions
from conformance.references.trusted import TrustedAnswer, TrustedAnswers
from conformance.supervisor.errors import WorkerError, WorkerRaised, WorkerRefused
from conformance.worker.protocol.intake import Intake
from conformance.worker.protocol.records import from_plain
from conformance.worker.protocol.software import Software
from conformance.worker.protocol.verdicts import Cause

_FIRST_KIND = PROMPTS  # a Python that cannot answer these has no opinion
_TARGETS = "the target's Python"
_PLAIN = Baseline(CHECKPOINT, None)
_Reply = tuple[object, list[Expected]]  # with its paths and their controls
Replies = dict[str, list[_Reply] | WorkerError]  # by kind, one for each of its questions


@dataclass(frozen=True)
class Answer:
    """One code's reply to one question."""

    question: Question
    reply: object
    paths: list[Expected]


@dataclass(eq=False)
class Opinion:
    """What one code says of a model."""

    holder: str  # in words, such as "the suite's own Python"
    software: Software
    answers: dict[str, Answer] = field(default_factory=dict)  # by the store's key
    unanswered: list[str] = field(default_factory=list)  # a sentence for each kind that failed
    failure: str | None = None  # why it has no answer at all
    _findings: dict["Opinion", list[Finding]] = field(default_factory=dict, repr=False)

    def take_answers(self, other: "Opinion") -> None:
        self.answers.update(other.answers)
        self._findings.clear()

    def judged_by(self, trusted: "Opinion") -> list[Finding]:
        if trusted not in self._findings:
            self._findings[trusted] = self._compared_with(trusted)
        return self._findings[trusted]

    def _compared_with(self, trusted: "Opinion") -> list[Finding]:
        if self.failure:
            return [
                Finding(f"Only the other one can run the model. The error was: {self.failure}.")
            ]
        return [
            finding
            for key, own in self.answers.items()
            if key in trusted.answers
            for finding in judge_answer(own.reply, own.paths, trusted.answers[key].reply)
        ]


@dataclass
class Opinions:
    """The opinion of a target's own Python, and the trusted ones of other code."""

    own: Opinion
    trusted: list[Opinion]
    why_alone: str = ""  # if there is no trusted one


class OwnAnswerUnavailable(Exception):
    """The target's Python gives no answer, and the other checks do not depend on one."""


class SecondOpinions:
    """Collects the opinions on a cell's model, and keeps the trusted answers."""

    def __init__(
        self,
        lookup: ReferenceLookup,
        trusted: TrustedAnswers,
        compute: Callable[[CellPlan, list[str], Baseline], Replies],
        only_stored: bool,
    ) -> None:
        self._lookup, self._trusted, self._compute = lookup, trusted, compute
        self._only_stored = only_stored
        self._accepted: dict[str, Opinion] = {}  # by key, since this object was made

    def meet(self, cell: CellPlan) -> None:
        """Call before any lookup: an entry of an earlier release may be either code's."""
        for plan in () if self._only_stored else (_own_plan(cell), _second_plan(cell)):
            with contextlib.suppress(WorkerError):  # `of` reports it
                self._lookup.meet(plan)

    def of(self, cell: CellPlan) -> Opinions:
        """Raises WorkerError and OwnAnswerUnavailable."""
        try:
            own = self._own(cell)
        except WorkerError as error:
            if not _comes_from_the_code(error):
                raise
            software = self._lookup.meet(_own_plan(cell))
            opinions = self._beside(cell, Opinion(_TARGETS, software, failure=_said(error)))
            if not opinions.trusted:  # no other code does better, so the model may be at fault
                raise
            return opinions
        opinions = self._beside(cell, own)
        used = worst([Finding(), *(f for each in opinions.trusted for f in own.judged_by(each))])
        if 1 < (used.tolerance_used or 0) <= MOST_FP32_WIDENING:  # it may be fp32's own rounding
            with contextlib.suppress(WorkerError):  # then the narrower limits hold
                again = self._opinion(own.holder, _own_plan(cell), with_other_kernels(_PLAIN))
                own.take_answers(again)
        return opinions

    def trusted_plan(self, cell: CellPlan) -> CellPlan | None:
        """The cell with its reference in trusted code, unless that is the target's own code.

        Raises WorkerError.
        """
        plan, own = _second_plan(cell), self._lookup.meet(_own_plan(cell))
        if names_its_reference(cell):
            return plan
        if cell.model.trust_remote_code and cell.target.launcher:
            return None
        return None if _is_same_code(self._lookup.meet(plan), own, cell) else plan

    def _beside(self, cell: CellPlan, own: Opinion) -> Opinions:
        if names_its_reference(cell):
            return self._beside_named(cell, own)
        if accepted := self._stored(own, cell.id.target):
            why = "`conformance references --accept` took the target's own answer as trusted"
            return Opinions(own, _of_other_code(accepted, own, cell), why)
        suites, why = self._suites(cell, own)
        if not self._only_stored:
            self._keep_first_answers(cell, suites or own)
        trusted = [suites] if suites else []
        differing = differing_packages(suites.software, own.software, cell) if suites else []
        if set(differing).isdisjoint(MODELLING_PACKAGES):  # both may have changed overnight
            stored = _of_other_code(self._stored(own), own, cell)
            trusted += _of_other_code(stored, suites or own, cell)
        return Opinions(own, trusted, f"{why}, and the store has no answer from other code")

    def accept(self, cell: CellPlan) -> bool:
        """Trust today's answers from now on. Whether that could be written. Raises as `of` does."""
        own, model, target = self.of(cell).own, cell.id.model, cell.id.target
        stock, written = self._suites(cell, own)[0] or own, []
        for key, answer in stock.answers.items():
            if self._accepted.setdefault(key, stock) is stock:
                first = TrustedAnswer.of_today(model, answer.reply, stock.software, True)
                written.append(self._trusted.put(key, first))
        firsts = {id(each): each for key, each in self._accepted.items() if key in own.answers}
        departs = any(f.problem for each in firsts.values() for f in own.judged_by(each))
        for key, answer in own.answers.items():
            if departs:  # only this target is then held to its own answer
                its_own = TrustedAnswer.of_today(model, answer.reply, own.software, True)
                written.append(self._trusted.put(key, its_own, target))
            elif all(written):
                self._trusted.drop(key, target)
        return all(written)

    def _own(self, cell: CellPlan) -> Opinion:
        plan = _own_plan(cell)
        try:
            return self._opinion(_TARGETS, plan)
        except WorkerError as error:
            if self._only_stored:
                raise OwnAnswerUnavailable(
                    "the target's own Python would have to run the model on the CPU, which "
                    "`--conformance-references=require` forbids"
                ) from None
            if plan.reference == cell.reference:
                raise
            raise OwnAnswerUnavailable(
                "the target's own Python cannot run the model on a CPU, and the other checks take "
                f"their reference from elsewhere. It reported: {_said(error)}"
            ) from None

    def _beside_named(self, cell: CellPlan, own: Opinion) -> Opinions:
        plan = _second_plan(cell)
        try:
            # Another Python with the same code does vouch for the target's, as the user trusts it.
            is_own_host = plan.reference.launcher == cell.target.launcher
            if is_own_host and self._lookup.meet(plan) == own.software:
                return Opinions(own, [], "`reference.python` is the target's own Python")
            return Opinions(own, [self._opinion("`reference.python`", plan)])
        except WorkerError as error:
            if self._only_stored:
                return Opinions(own, [], "the store has no answer from `reference.python`")
            hint = "For `software`, `reference.python` gets a PYTHONPATH only from `reference.env`."
            raise replace(error, message=f"{error.message} ({hint})") from None

    def _suites(self, cell: CellPlan, own: Opinion) -> tuple[Opinion | None, str]:
        """The opinion of the suite's own Python, or else why it has none."""
        holder, plan = "the suite's own Python", _second_plan(cell)
        if cell.model.trust_remote_code and cell.target.launcher:
            return None, "the model's own code is trusted only behind the target's launcher"
        try:
            if _is_same_code(self._lookup.meet(plan), own.software, cell):
                return None, f"{holder} has the same code as the target's"
            return self._opinion(holder, plan), ""
        except WorkerError as error:
            return None, f"{holder} gave no answer ({_said(error)})"

    def _opinion(self, holder: str, plan: CellPlan, baseline: Baseline = _PLAIN) -> Opinion:
        """Raises WorkerError."""
        opinion = Opinion(holder, self._lookup.meet(plan))
        self._add_answers(opinion, plan, _kinds(plan), baseline)
        replies = (answer.reply for answer in opinion.answers.values())
        if any(isinstance(each, Intake) and each.other_media.get(IMAGE) == "" for each in replies):
            self._add_answers(opinion, plan, [IMAGE], baseline)
        return opinion

    def _add_answers(
        self, opinion: Opinion, plan: CellPlan, kinds: list[str], baseline: Baseline
    ) -> None:
        for kind, replies in self._compute(plan, kinds, baseline).items():
            try:
                if isinstance(replies, WorkerError):
                    raise replies
                opinion.answers.update(self._own_answers(plan, kind, replies))
            except WorkerError as error:
                if kind == _FIRST_KIND:
                    raise
                what = "The tokenizer" if kind == SOFTWARE else f"The {kind} prompt"
                gap = f"{what} got no answer from {opinion.holder}: {_said(error)}."
                opinion.unanswered.append(gap)

    def _own_answers(self, plan: CellPlan, kind: str, replies: list[_Reply]) -> dict[str, Answer]:
        answers = {}
        for question, reply in zip(questions(kind, plan), replies, strict=True):
            key = self._lookup.truth_key(plan, CHECKPOINT, question.request)
            entry = self._lookup.find_own(plan, key)
            if entry is None and self._only_stored:  # the reply is another host's
                raise self._lookup.missing(plan, key, f"{kind} reference from this code")
            # In version 1, a chat template saw the day on which its reference was computed.
            if not (entry and entry.is_of_version_1 and kind == CHAT):
                answers[key.digest] = Answer(question, *reply)
        return answers

    def _keep_first_answers(self, cell: CellPlan, opinion: Opinion) -> None:
        """A fork's answer is trusted only until stock code gives one, unless it was accepted."""
        for key, answer in opinion.answers.items():
            first = self._trusted.get(key)
            is_stopgap = first and _is_fork(first.software) and not first.is_accepted
            if first is None or (is_stopgap and not _is_fork(opinion.software)):
                first = TrustedAnswer.of_today(cell.id.model, answer.reply, opinion.software, False)
                self._trusted.put(key, first)

    def _stored(self, own: Opinion, target: str | None = None) -> list[Opinion]:
        """An opinion for each code of which the store trusts some answers."""
        opinions: dict[str, Opinion] = {}
        for key, answer in own.answers.items():
            if found := self._trusted.get(key, target):
                empty = Opinion(_holder(found), found.software)
                opinion = opinions.setdefault(repr(found.software.packages), empty)
                reply = from_plain(answer.question.request.reply_type, found.value)
                opinion.answers[key] = Answer(answer.question, reply, [])
        return list(opinions.values())


def names_its_reference(cell: CellPlan) -> bool:
    return bool(cell.model.reference.python or cell.target.reference.python)


def _kinds(cell: CellPlan) -> list[str]:
    """A costly kind is compared only where the matrix runs its check, and so pays for it anyway."""
    costly = [
        check.reference
        for name, check in CHECKS.items()
        if check.second_opinion and name in cell.checks and not cell.why_excluded(name)
    ]
    return [_FIRST_KIND, SOFTWARE, CHAT, *filter(None, costly)]


def _own_plan(cell: CellPlan) -> CellPlan:
    """The cell, with its reference in the target's Python and with the target's PYTHONPATH."""
    given = {} if names_its_reference(cell) else cell.reference.env
    env = {name: value for name, value in given.items() if name != "PYTHONPATH"}
    where = {"python": cell.target.python, "launcher": cell.target.launcher, "env": env}
    return replace(cell, reference=cell.reference.model_copy(update=where))


def _second_plan(cell: CellPlan) -> CellPlan:
    """The cell, with its reference in `reference.python` or else in the suite's own Python."""
    here: dict[str, object] = {"python": None, "launcher": [], "env": {}}
    reference = cell.reference.model_copy(update={} if names_its_reference(cell) else here)
    return replace(cell, reference=reference, reference_stands_apart=True)


def _comes_from_the_code(error: WorkerError) -> bool:
    """As opposed to a lack of memory, disk or time, which says nothing of the code."""
    if isinstance(error, WorkerRefused):
        return error.cause in (Cause.TOKENIZER_CONTRACT, Cause.NON_FINITE, Cause.MISSING_WEIGHTS)
    return isinstance(error, WorkerRaised) and error.raised not in ("MemoryError", "OSError")


def _is_same_code(one: Software, other: Software, cell: CellPlan) -> bool:
    return code_digest(one, cell) == code_digest(other, cell)


def _of_other_code(opinions: list[Opinion], than: Opinion, cell: CellPlan) -> list[Opinion]:
    return [each for each in opinions if not _is_same_code(each.software, than.software, cell)]


def _is_fork(software: Software) -> bool:
    return not set(software.modified).isdisjoint(MODELLING_PACKAGES)


def _holder(answer: TrustedAnswer) -> str:
    if answer.is_accepted:
        return f"the software that was accepted on {answer.since}"
    return f"the software that gave the store's first answer on {answer.since}"


def _said(error: WorkerError) -> str:
    return "an error on a private prompt" if error.is_private else error.message.removesuffix(".")
