"""Each vendor's engine answers the requests that it may be sent. No vendor's package is needed."""

import importlib
import inspect
import pkgutil

import pytest

from conformance.matrix.stacks import STACKS
from conformance.worker import vendors
from conformance.worker.protocol.chat import ForceChat
from conformance.worker.protocol.decoding import Complete, Force
from conformance.worker.protocol.engines import Follow, ForceOnBusyServer, TextOf
from conformance.worker.protocol.frames import Request
from conformance.worker.protocol.handlers import engine_method
from conformance.worker.protocol.placement import ObservePlacement
from conformance.worker.protocol.replies import FreeReplies
from conformance.worker.protocol.tokenizer import DecodeIds
from conformance.worker.vendors.engines.base import Engine

# The worker's own functions for these need a torch model, or there are none.
FOR_EVERY_ENGINE = [Force, Follow, Complete, ForceChat, ObservePlacement, DecodeIds, TextOf]
FOR_EVERY_ENGINE += [FreeReplies]
FOR_SERVERS = [ForceOnBusyServer]

each_engine = pytest.mark.parametrize(
    "stack", [name for name, declared in STACKS.items() if declared.is_engine]
)


def engine_of(stack):
    """The one engine in the vendor's folder, with no model loaded."""
    package = importlib.import_module(f"{vendors.__name__}.{stack.replace('-', '_')}")
    names = [each.name for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")]
    (engine,) = {
        found
        for module in map(importlib.import_module, names)
        for _, found in inspect.getmembers(module, inspect.isclass)
        if issubclass(found, Engine) and found.__module__ in names
    }
    return object.__new__(engine)


def is_answered(engine, kind):
    method = engine_method(engine, object.__new__(kind))
    return method is not None and "NotImplementedError" not in method.__code__.co_names


@each_engine
def test_an_engine_answers_each_request_that_a_check_may_send_it(stack):
    engine = engine_of(stack)
    due = FOR_EVERY_ENGINE + (FOR_SERVERS if STACKS[stack].is_server else [])
    assert [kind.__name__ for kind in due if not is_answered(engine, kind)] == []


@each_engine
def test_a_method_with_the_name_of_a_request_receives_that_request(stack):
    engine = engine_of(stack)
    named = [kind for name, kind in Request.by_operation.items() if hasattr(type(engine), name)]
    assert named
    assert [kind.__name__ for kind in named if not is_answered(engine, kind)] == []
