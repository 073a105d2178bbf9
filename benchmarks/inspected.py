"""`operators` and `layers` in one process, so that a fault can be planted and removed quickly."""

from __future__ import annotations

import copy
import functools

import torch

from benchmarks.common import ON_THE_CPU
from benchmarks.faults import Change
from benchmarks.patching import Patch
from conformance import shipped
from conformance.execution.inside.watching import ALIGNED, RAGGED
from conformance.oracle.modules import judge_modules
from conformance.oracle.operators import JudgedOperator, ranked_operators
from conformance.results.inner_errors import ModuleError
from conformance.worker.checks.layers.recording import record_activations
from conformance.worker.checks.layers.replay import replay_activations
from conformance.worker.checks.operators.calls import watch_operators
from conformance.worker.checks.watching import decode, forcer_for, path_through
from conformance.worker.model.loaded import LoadedModel
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.dtypes import DTYPES, Approximation
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.protocol.watching import Replays
from conformance.worker.reference.approximations import use_other_kernels
from conformance.worker.serving.loading import load, load_for_reference


def as_control(loaded: LoadedModel, dtype: str) -> LoadedModel:
    """A run computes fp32's control only past the floor, which gives the same verdicts."""
    if dtype == "fp32":
        use_other_kernels(loaded := copy.copy(loaded))
    return loaded


class Inspected:
    """A model in one dtype, with its reference. Activations are spooled in the working folder."""

    def __init__(self, files: ModelFiles, dtype: str, stack: StackSpec = ON_THE_CPU) -> None:
        self.loaded = load_for_reference(files, dtype)
        self.reference = load_for_reference(files, "fp32")
        self.control = as_control(self.loaded, dtype)
        if stack.device != "cpu":
            self.loaded = load(files, dtype, stack)
        self.dtype, self.epsilon = dtype, DTYPES[dtype].epsilon
        text = shipped.fixture("prompts")["long"]["text"]
        self.batches = [[path_through(self.loaded, text, *sizes)] for sizes in (RAGGED, ALIGNED)]

    def is_changed_by(self, change: Change) -> bool:
        """False for a fault in a kernel that this model does not call."""
        return not self._scores(change).equal(self._healthy_scores)

    @functools.cached_property
    def _healthy_scores(self) -> torch.Tensor:
        return self._scores(lambda patch: None)

    def _scores(self, change: Change) -> torch.Tensor:
        with Patch(self.loaded.model) as patch:
            change(patch)
            forcers = [forcer_for(paths) for paths in self.batches]
            for paths, forcer in zip(self.batches, forcers, strict=True):
                decode(self.loaded, paths, forcer)
        return torch.cat([step for forcer in forcers for step in forcer.steps])

    def operators(self, change: Change, *declared: Approximation) -> list[JudgedOperator]:
        with Patch(self.loaded.model) as patch:
            change(patch)
            seen = watch_operators(self.loaded, self.batches, list(declared))
        assert not seen.effect.raised, seen.effect.raised
        return ranked_operators(seen.operators)

    def replays(self, change: Change) -> Replays:
        with Patch(self.loaded.model) as patch:
            change(patch)
            recorded = record_activations(self.loaded, self.batches[0])
        assert not recorded.effect.raised, recorded.effect.raised
        asked = self.batches[0], recorded.recording, self.epsilon
        device = replay_activations(self.reference, *asked)
        return Replays(device, replay_activations(self.control, *asked, is_control=True))

    def suspects(self, change: Change) -> list[ModuleError]:
        return judge_modules(self.replays(change), self.epsilon, self.dtype == "fp32")
