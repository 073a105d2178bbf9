"""Watch the requests of a feature's cell, so that a check passes only if the feature acted."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from conformance.diagnosis.diagnose import Trial
from conformance.execution.cards.leased_worker import LeasedWorker
from conformance.execution.cell.loaded_cell import LoadedCell
from conformance.matrix.cells import CellPlan
from conformance.matrix.features import CACHED, DRAFTS, Proof
from conformance.matrix.schema import Variant
from conformance.oracle import features
from conformance.oracle.features import Activity, Sign
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.decoding import Force
from conformance.worker.protocol.engine_report import ReadEngineReport
from conformance.worker.protocol.frames import Reply, Request
from conformance.worker.protocol.loading import LoadReport
from conformance.worker.protocol.replies import FreeReplies
from conformance.worker.protocol.verdicts import Blame, Cause

_ADVICE = (
    "Check that the engine takes the feature's settings. If it has other flags or reports, "
    "replace the feature in `[features.{}]`; docs/features.md lists the keys."
)
_OVERLAP = 2000  # characters by which a worker's log is found again after its start was dropped


def lacking_feature(plan: CellPlan) -> Outcome | None:
    """The skip of a feature that the engine is known not to have."""
    if isinstance(target := plan.target, Variant) and target.feature.not_supported:
        return _not_supported(target, target.feature.not_supported, Stage.PROBE)
    return None


def held_to_proof(loaded: LoadedCell, try_check: Callable[[], Outcome]) -> Outcome:
    return loaded.proving(try_check) if isinstance(loaded, WatchedCell) else try_check()


def _not_supported(variant: Variant, reason: str, stage: Stage) -> Outcome:
    message = f"Not supported: {variant.name}. {reason.removesuffix('.')}."
    return Outcome(Verdict.SKIP, stage, message, Cause.NOT_SUPPORTED)


class WatchedCell(LoadedCell):
    """Reads the engine's report around each request, as the engine may be restarted between two."""

    def __init__(self, plan: CellPlan, leased: LeasedWorker, trial: Trial) -> None:
        super().__init__(plan, leased, trial)
        assert isinstance(plan.target, Variant)
        self._variant, self._proof = plan.target, plan.target.feature.proof
        self._activity = Activity()
        self._counts: dict[str, float] = {}
        self._engine_log = self._worker_log = ""
        self._watched_load = 0

    def load(self, files: ModelFiles) -> LoadReport:
        try:
            return super().load(files)
        except Outcome as outcome:
            refusal, said = self._variant.feature.refusal, f"{outcome.message}\n{outcome.log}"
            if refusal and outcome.stage is Stage.LOAD and (found := re.search(refusal, said)):
                reason = f"The engine refuses to start with it: {found[0].strip()}"
                raise _not_supported(self._variant, reason, Stage.LOAD) from None
            raise

    def ask(self, request: Request[Reply], stage: Stage) -> Reply:
        if stage is not Stage.GENERATE:
            return super().ask(request, stage)
        self.load(self._files)
        if self._watched_load != self.loads:
            self._watched_load, self._engine_log, self._worker_log = self.loads, "", ""
        self._read_report()
        activity, before = self._activity, self._counts
        activity.earlier_log = self._engine_log
        reply = super().ask(request, stage)
        activity.log += self._read_report()
        for name, count in self._counts.items():
            activity.rises[name] += round(count - before.get(name, 0))
        self._note(request, reply)
        return reply

    def proving(self, try_check: Callable[[], Outcome]) -> Outcome:
        """A red stands whether or not the feature is seen to act."""
        self._activity = Activity(is_private=self._plan.has_private_prompts)
        if (outcome := try_check()).verdict is not Verdict.PASS:
            return outcome
        name, signs = self._variant.name, _signs(self._proof, self._activity)
        if signs and all(sign.is_seen for sign in signs):
            proof = " ".join(sign.said for sign in signs)
            return replace(outcome, message=f"{outcome.message} {proof}".strip(), proof=proof)
        lacks = " ".join(sign.said for sign in signs if not sign.is_seen)
        message = f"The answers were right, but nothing shows that {name} acted. "
        message += lacks or f"Say in `features.{name}.proof` what the engine reports when it does."
        return Outcome(
            Verdict.ERROR,
            Stage.COMPARE,
            message,
            Cause.NO_EVIDENCE,
            Blame.UNKNOWN,
            self.log(),
            _ADVICE.format(name),
        )

    def _read_report(self) -> str:
        """Updates the counts, and returns what was logged since the last reading."""
        proof, log = self._proof, None
        if not (proof.counters or proof.log or proof.log_during or proof.chunk_size):
            return ""
        if self._variant.declaration.is_server:
            request = ReadEngineReport(proof.counters, len(self._engine_log))
            report = super().ask(request, Stage.GENERATE)
            self._counts, log = report.counters, report.log
        if log is None:  # the engine is in the worker's process, of whose log we have the end
            before, self._worker_log = self._worker_log, self.log()
            if self._worker_log.startswith(before):
                log = self._worker_log[len(before) :]
            else:
                log = self._worker_log.rpartition(before[-_OVERLAP:])[2]
        self._engine_log += log
        return log

    def _note(self, request: Request[Any], reply: Any) -> None:
        activity, prompts = self._activity, []
        if isinstance(request, FreeReplies):
            activity.replies += zip(request.wanted, reply, strict=True)
            prompts = [wanted.prompt for wanted in request.wanted]
        elif isinstance(request, Force):
            prompts = [path.prompt for path in request.paths]
        for at, prompt in enumerate(prompts):
            computed = len(prompt) - (reply[at].cached or 0)
            activity.longest_prefill = max(activity.longest_prefill, computed)


def _signs(proof: Proof, activity: Activity) -> list[Sign]:
    signs = []
    if proof.replies == CACHED:
        signs.append(features.cache_hits(activity))
    if proof.replies == DRAFTS:
        signs.append(features.drafts_in_replies(activity))
    if proof.draft_counters:
        signs.append(features.drafts_in_counters(activity, *proof.draft_counters))
    if proof.counter:
        signs.append(features.risen(activity, proof.counter))
    if proof.chunk_size:
        signs.append(features.chunks(activity, proof.chunk_size))
    if proof.log:
        signs.append(features.logged(activity, proof.log))
    if proof.log_during:
        signs.append(features.logged(activity, proof.log_during, only_during=True))
    return signs
