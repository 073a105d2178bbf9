"""Answer a run's requests with the caller's own model, as a worker would with the one it loads."""

from __future__ import annotations

import contextlib
import io
import tempfile
import threading
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable

import torch

from ...checks import sample
from ...model.kinds import inputs_of
from ...model.loaded import LoadedModel
from ...model.schemes import scheme_among
from ...protocol import channel
from ...protocol.frames import Answer, Call, Reply, Request
from ...protocol.hosts import UseThreads
from ...protocol.live import LiveAnswer, LiveFacts
from ...protocol.loading import Load, LoadForReference, LoadReport
from ...protocol.placement import ObservePlacement
from ...protocol.software import Probe
from ...runtime import spool
from ..dispatch import Dispatcher
from ..probing import report_on, versions_of_python
from . import checkpoint, state
from .stack import Stack, as_handed_in
from .wrappers import Wrapped

_NAMED_FORMATS = ("int8", "int4", "fp8")


class Session(Dispatcher):
    """Raises TypeError or ValueError, with what to pass instead."""

    def __init__(self, handed: Any) -> None:
        super().__init__()
        self._wrapped = Wrapped(handed)
        self._stack = Stack(self._wrapped)
        self._was_training = self._wrapped.model.training

    def facts(self, source: str | None, revision: str | None, has_tokenizer: bool) -> LiveFacts:
        model, stack = self._wrapped.model, self._stack
        origin = checkpoint.origin_of(model, source, revision, has_tokenizer)
        stack.dtype = stack.compute
        if scheme := scheme_among(stack.quantised(model), stack.compute, None, ""):
            named = [name for name in _NAMED_FORMATS if scheme.format.startswith(name)]
            stack.dtype = named[0] if named and not origin.is_quantised else "native"
        return LiveFacts(
            source=origin.base.name,
            revision=origin.base.revision,
            adapter=origin.adapter.name if origin.adapter else None,
            adapter_revision=origin.adapter.revision if origin.adapter else None,
            is_merged=bool(origin.adapter) and not checkpoint.has_adapter(model),
            trust_remote_code=origin.ran_its_code,
            device=stack.device,
            dtype=stack.dtype,
        )

    @contextlib.contextmanager
    def serving(self, send: Callable[[LiveAnswer], None]) -> Iterator[Callable[[Call], None]]:
        """Gives the function that answers a call. However it ends, the model is left as it was."""
        warned, sending, kind = io.StringIO(), threading.Lock(), self._stack.kind

        def note(message: Any, category: Any, filename: str, lineno: int, *_: Any) -> None:
            warned.write(warnings.formatwarning(message, category, filename, lineno))

        def reply(answer: Answer) -> None:
            with sending:
                send(LiveAnswer(answer, warned.getvalue()))
                warned.seek(warned.truncate(0))

        with contextlib.ExitStack() as undo:
            undo.enter_context(state.keeping_random_state(kind))
            undo.enter_context(state.as_in_a_worker(kind))
            undo.enter_context(state.keeping_the_model(self._wrapped.handed, self._wrapped.model))
            undo.enter_context(warnings.catch_warnings())
            warnings.simplefilter("default")  # under `-W error`, a warning would fail a case
            warnings.showwarning = note  # type: ignore[assignment]
            undo.callback(setattr, spool, "borrowed_folder", None)
            spool.borrowed_folder = Path(undo.enter_context(tempfile.TemporaryDirectory()))
            undo.callback(sample._drawn_wide.cache_clear)  # the next call may follow a new patch
            undo.callback(channel.listeners.remove, reply)
            channel.listeners.append(reply)
            yield lambda call: self.answer(call, reply)

    def perform(self, request: Request[Reply]) -> Reply:
        answer: Any
        if isinstance(request, Probe):  # all that the caller imported would count as start-up hooks
            answer = report_on(self._stack, versions_of_python(self._stack.packages), hooks=[])
        elif isinstance(request, UseThreads):  # the caller has chosen them
            answer = None
        elif isinstance(request, ObservePlacement):
            answer = as_handed_in(super().perform(request), self.loaded)
        else:
            answer = super().perform(request)
        return answer

    def _load(self, request: Load | LoadForReference) -> LoadReport:
        model, files = self._wrapped.model, request.files
        weights = dict(model.named_parameters())
        count = sum(weight.numel() for weight in weights.values())
        in_fp32 = {name for name, weight in weights.items() if weight.dtype == torch.float32}
        loaded = LoadedModel(model, self._stack, files, [], count, in_fp32, inputs_of(model, files))
        found, others = checkpoint.compared_weights(model, files, loaded.quantised_names)
        summary = f"{found.equal:,} weights in memory equal the checkpoint's."
        if self._was_training:
            summary += " The model is in training mode, and was judged in evaluation mode."
        gaps = [
            f"{len(others):,} weights could not be compared with the checkpoint's files, such as "
            f"{name}. Only the other checks would see a change in them."
            for name in others[:1]
        ]
        self.loaded = loaded
        return replace(loaded.report(), summary=summary, gaps=gaps, live=found)

    def unload(self) -> None:
        """The model is the caller's."""
