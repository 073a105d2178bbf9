"""The request loop, which hands each request to its handler."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import os
import pkgutil
import sys
import threading
import traceback
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, Callable

from .. import checks, protocol, reference
from ..model.compilations import take_compilations
from ..protocol import channel, wire
from ..protocol.decoding import Force
from ..protocol.frames import (
    Answer,
    Call,
    Failure,
    Inapplicable,
    ModelRequest,
    Refusal,
    Reply,
    Request,
    ServerGone,
)
from ..protocol.handlers import FUNCTIONS, engine_method
from ..protocol.loading import DeviceMemory, Load, LoadForReference, LoadReport, Unload
from ..protocol.placement import Compilations
from ..protocol.records import from_plain, to_plain
from ..protocol.truth import InSharedPasses
from ..streaming.heap import return_free_memory

_LONGEST_LOG = 100_000

for _subject in pkgutil.iter_modules(protocol.__path__):  # importing registers its requests
    importlib.import_module(f"{protocol.__name__}.{_subject.name}")


def _import_handlers() -> Iterator[None]:
    """Import the handlers in stages, cheapest first, so that a probe imports no transformers."""
    from ..checkpoints import config, contents  # noqa: F401
    from ..runtime import file_transfer, forking, host, packages, scripts  # noqa: F401
    from . import cards, probing  # noqa: F401

    yield
    from ..checkpoints import first_layers, hub, survey  # noqa: F401

    yield
    from ..checkpoints import pretrained  # noqa: F401
    from ..miniatures import build  # noqa: F401
    from ..model import (  # noqa: F401
        generation,
        intake,
        running_module,
        schemes,
        stopwatch,
        tokenizing,
    )

    yield
    for floor in (reference, checks):
        for module in pkgutil.walk_packages(floor.__path__, f"{floor.__name__}."):
            importlib.import_module(module.name)
            yield


def handler_of(kind: type[Request[Reply]]) -> Callable[..., Reply]:
    imports = _import_handlers()
    while kind not in FUNCTIONS:
        if next(imports, False) is False:
            raise LookupError(f"nothing in the worker handles {kind.__name__}")
    return FUNCTIONS[kind]


class Dispatcher:
    """Holds the loaded model, and performs requests."""

    def __init__(self) -> None:
        self.loaded: Any = None
        self._model_is_frozen = False

    def answer(self, call: Call, reply: Callable[[Answer], None]) -> None:
        channel.timeout = call.timeout
        try:
            request = from_plain(Request.by_operation[call.operation], call.arguments)
            result = self.perform(request)
            reply(Answer(result, compilations=self.take_compilations()))
        except Exception as error:
            sys.stderr.flush()
            reply(Answer(failure=_failure(error, self.loaded)))

    def perform(self, request: Request[Reply]) -> Reply:
        answer: Any
        if isinstance(request, ModelRequest):
            answer = self._about_the_model(request)
        elif isinstance(request, (Load, LoadForReference)):
            answer = self._load(request)
        elif isinstance(request, DeviceMemory):
            answer = self.device_memory()
        elif isinstance(request, Unload):
            self.unload()
            answer = None
        else:
            answer = handler_of(type(request))(**vars(request))
        return answer

    def _about_the_model(self, request: ModelRequest[Reply]) -> Reply:
        if (loaded := self.loaded) is None:
            raise RuntimeError(f"{request.operation} needs a model, and none is loaded")
        handler = engine_method(loaded, request) or partial(handler_of(type(request)), loaded)
        # These calls run in threads, where importing is unsafe, so import their handlers first.
        if isinstance(request, InSharedPasses):
            for call in request.calls:
                handler_of(Request.by_operation[call.operation])
        streaming = loaded.stream.running() if loaded.stream else contextlib.nullcontext()
        with streaming, loaded.stack.answering():
            reply = handler(**vars(request))
        loaded.stopwatch.is_warm |= isinstance(request, Force)
        return reply

    def _load(self, request: Load | LoadForReference) -> LoadReport:
        from .loading import load, load_for_reference

        self.unload()
        if isinstance(request, Load):
            self.loaded = load(request.files, request.dtype, request.stack, request.scheme)
        else:
            self.loaded = load_for_reference(request.files, request.dtype, request.streamed_in)
        return self.loaded.report()

    def take_compilations(self) -> Compilations | None:
        if self.loaded is None or self.loaded.is_engine:
            return None
        return take_compilations(self.loaded)

    def device_memory(self) -> int | None:
        gc.collect()
        if not self._model_is_frozen:  # or every reading would scan all imported code again
            gc.freeze()
            self._model_is_frozen = True
        return self.loaded.stack.memory_in_use()

    def unload(self) -> None:
        if self.loaded is not None:
            stack, self.loaded = self.loaded.stack, None
            if self._model_is_frozen:
                gc.unfreeze()
                self._model_is_frozen = False
            gc.collect()
            gc.freeze()  # what is left is imported code, which takes long to scan each time
            stack.release()
            return_free_memory()


def _failure(error: BaseException, loaded: Any) -> Failure:
    if isinstance(error, Refusal):
        is_inapplicable = isinstance(error, Inapplicable)
        return Failure(str(error), "", error.cause, error.blame, is_inapplicable)
    if isinstance(error, ServerGone):
        log = error.log[-_LONGEST_LOG:]
        if len(log) == _LONGEST_LOG:  # the cut may have split a secret, which scrubbing would miss
            log = log.partition("\n")[2]
        return Failure(str(error), cause=error.cause, server_log=log)
    report = traceback.TracebackException.from_exception(error)
    ours = os.path.dirname(os.path.dirname(__file__))
    theirs = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    report.stack = traceback.StackSummary.from_list(theirs or report.stack[-1:])
    module = ""
    if (model := getattr(loaded, "model", None)) is not None:
        from ..model.running_module import failing_module

        module = failing_module(model, error)
    raised = type(error).__name__
    message = f"{raised}: {str(error)[:20_000]}"
    return Failure(message, "".join(report.format())[-20_000:] + module, raised=raised)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    dispatcher = Dispatcher()
    sending = threading.Lock()

    def reply(answer: Answer) -> None:
        with sending:
            wire.send(replies, to_plain(answer))

    def report_progress(answer: Answer) -> None:
        faulthandler.dump_traceback_later(channel.timeout, file=2)
        reply(answer)

    channel.listeners.append(report_progress)
    reply(Answer(progress=""))  # restarts the supervisor's clock, or it would run out before ours
    while True:
        try:
            call = Call(**wire.receive(requests))
        except EOFError:
            return
        # The watchdog needs no GIL, so a hang's stack is in the log before we are killed.
        faulthandler.dump_traceback_later(call.timeout, file=2)
        dispatcher.answer(call, reply)
        faulthandler.cancel_dump_traceback_later()
        # After an import, collections are rare, and a generation leaves megabytes in few objects.
        gc.collect(1)
