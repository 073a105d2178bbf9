"""The request loop."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import os
import sys
import threading
import traceback
from typing import IO, Any

from . import channel, wire

# Operation -> its module. Imported on demand: a probe should not pay for transformers.
FREE_OPERATIONS = {
    "probe": "environment",
    "requirements": "environment",
    "describe_environment": "environment",
    "fetch": "hub",
    "read_activations": "activations",
    "write_activations": "activations",
    "run_script": "scripts",
    "survey": "survey",
    "build_miniature": "miniatures.build",
    "tokenize": "tokenizing",
    "count_cards": "cards",
    "canary": "cards",
    "fingerprint": "host",
    "resident_bytes": "host",
    "memory_for": "host",
    "inspect_folder": "contents",
    "digest_artifact": "contents",
    "receive_folder": "carrying",
    "hand_over_folder": "carrying",
}
# These take the loaded model as their first argument.
MODEL_OPERATIONS = {
    "observe_placement": "placement",
    "digest_matrices": "schemes",
    "read_matrix": "schemes",
    "adopt_matrix": "adoption",
    "adopted_distances": "adoption",
    "complete": "truth",
    "try_out": "truth",
    "round_weights": "imitation",
    "force": "generation",
    "generate": "generation",
    "force_chat": "chat",
    "force_beams": "beams",
    "sample": "sampling",
    "spell": "tokenizing",
    "true_continuations": "truth",
    "true_long_continuations": "boundaries",
    "true_chat": "chat",
    "true_beams": "beams",
    "true_after": "truth",
    "control": "truth",
    "record_activations": "activations",
    "replay_activations": "activations",
    "announce_modules": "modules",
}


def _function(module: str, name: str) -> Any:
    return getattr(importlib.import_module("." + module, __package__), name)


class _Server:
    def __init__(self) -> None:
        self.loaded: Any = None
        self.is_engine = False
        self._model_is_frozen = False

    def perform(self, operation: str, arguments: dict[str, Any]) -> Any:
        if operation in FREE_OPERATIONS:
            return _function(FREE_OPERATIONS[operation], operation)(**arguments)
        if self.is_engine and hasattr(self.loaded, operation):
            return getattr(self.loaded, operation)(**arguments)
        if operation in MODEL_OPERATIONS:
            return _function(MODEL_OPERATIONS[operation], operation)(self.loaded, **arguments)
        if operation == "device_memory":
            return self.device_memory()
        self.unload()
        if operation == "unload":
            return None
        self.loaded = _function("loading", operation)(**arguments)
        report = self.loaded.report()
        self.is_engine = report.get("is_engine", False)
        return report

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


def _describe(error: BaseException, loaded: Any) -> dict[str, Any]:
    if isinstance(error, channel.Refusal):
        return {"refusal": {"message": str(error), "cause": error.cause, "blame": error.blame}}
    report = traceback.TracebackException.from_exception(error)
    ours = os.path.dirname(__file__)
    theirs = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    report.stack = traceback.StackSummary.from_list(theirs or report.stack[-1:])
    model = getattr(loaded, "model", None)
    module = "" if model is None else _function("modules", "failing_module")(model, error)
    return {
        "exception": {
            "type": type(error).__name__,
            "text": str(error)[:20_000],
            "traceback": "".join(report.format())[-20_000:] + module,
        }
    }


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    server = _Server()
    sending = threading.Lock()

    def reply(message: dict[str, Any]) -> None:
        with sending:
            wire.send(replies, message)

    def report_progress(text: str) -> None:
        faulthandler.dump_traceback_later(channel.timeout, file=2)
        reply({"progress": text})

    channel.listeners.append(report_progress)
    while True:
        try:
            request = wire.receive(requests)
        except EOFError:
            return
        # The watchdog needs no GIL, so a hang's stack is in the log before we are killed.
        channel.timeout = request["timeout"]
        faulthandler.dump_traceback_later(channel.timeout, file=2)
        try:
            reply({"result": server.perform(request["operation"], request["arguments"])})
        except Exception as error:
            sys.stderr.flush()
            reply(_describe(error, server.loaded))
        faulthandler.cancel_dump_traceback_later()
