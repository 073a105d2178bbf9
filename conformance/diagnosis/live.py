"""Blame and advice for a live model, which has no matrix to edit and cannot be loaded again."""

import os
from dataclasses import replace

from conformance.diagnosis.frames import Frame, frames_in
from conformance.diagnosis.rules import advice_on_live_models
from conformance.results.case import Stage
from conformance.results.outcome import Outcome
from conformance.worker.protocol.live import LiveWeights
from conformance.worker.protocol.verdicts import Blame, Cause

_STANDARD_LIBRARY = os.path.dirname(os.__file__).replace("\\", "/") + "/"  # the caller's too


def for_a_live_model(outcome: Outcome, weights: LiveWeights | None) -> Outcome:
    if not outcome.verdict.is_red:
        return outcome
    topic: str | None = outcome.cause
    if weights and outcome.cause is Cause.MISMATCH:
        if weights.changed:
            topic = "changed-weights"
        elif weights.has_unsaved_adapter:
            topic = "unsaved-adapter"
    outcome = replace(outcome, advice=advice_on_live_models(topic) or outcome.advice)
    if outcome.raised and outcome.stage is not Stage.REFERENCE:
        frames = [each for each in frames_in(outcome.log or "") if _is_telling(each)]
        if frames and frames[-1].owner is None:  # a hook, a patch or a wrapper raised it
            return replace(outcome, blame=Blame.STACK, location=str(frames[-1]))
    return outcome


def _is_telling(frame: Frame) -> bool:
    return frame.owner != "torch" and not frame.file.startswith(_STANDARD_LIBRARY)
