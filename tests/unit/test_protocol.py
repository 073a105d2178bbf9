"""Both ends of the pipe agree on every request, and records survive the way."""

import numpy as np
import pytest

from conformance.execution.record.events import EventForwarder, deliver
from conformance.results.case import Case
from conformance.worker.protocol import wire
from conformance.worker.protocol.beams import ForceBeams, ObservedBeam
from conformance.worker.protocol.decoding import Force
from conformance.worker.protocol.quantisation import Rounding, Scheme
from conformance.worker.protocol.records import from_plain, to_plain
from conformance.worker.protocol.software import ProbeReport
from conformance.worker.protocol.verdicts import Cause, Evidence
from conformance.worker.serving.dispatch import Dispatcher
from tests.support.traces import TRUTH, observed


def test_a_reply_keeps_its_types_through_the_pipe():
    beam = ObservedBeam(observed(TRUTH, evidence=Evidence.TEXT), 1, -2.5)
    sent = wire.decode(wire.encode(to_plain([beam, None])))
    back, none = from_plain(ForceBeams.reply_type, sent)
    assert (none, back.rank, back.observed.evidence) == (None, 1, Evidence.TEXT)
    assert type(back.observed.evidence) is Evidence
    assert np.array_equal(back.observed.trace.logits, TRUTH.logits)


def test_a_scheme_keeps_its_rounding():
    scheme = Scheme("int4", 32, True, Rounding("int8"), "fp32", None, False)
    back = from_plain(Scheme, to_plain(scheme))
    assert (back, back.activations.format) == (scheme, "int8")


def test_a_request_about_no_model_is_an_error_that_says_so():
    with pytest.raises(RuntimeError, match="force needs a model"):
        Dispatcher().perform(Force([]))


def test_events_arrive_as_they_were_sent():
    class Heard(list):
        def probed(self, *arguments):
            self.append(arguments)

    heard, report = Heard(), ProbeReport({"torch": "2"}, driver="1")
    EventForwarder(lambda call: deliver(heard, call)).probed("cpu", report)
    assert heard == [("cpu", report)]


@pytest.mark.parametrize(("stored", "kind"), [("non-finite", Cause), ("a-later-one", str)])
def test_a_cause_is_stored_as_its_word_also_if_it_is_unknown(stored, kind):
    case = Case(model="m", target="t", dtype="fp32", check="load", verdict="fail", cause=stored)
    back = Case.model_validate_json(case.model_dump_json())
    assert (type(back.cause), f"{back.cause}") == (kind, stored)
    assert f'"cause":"{stored}"' in case.model_dump_json()


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12, dtype=np.int16).reshape(3, 4).T,
        np.full(3, 10, np.uint8),  # line feeds, as at the end of a header
        np.zeros((0, 5)),
        np.array(1.5, ">f4"),
        np.array([True, False]),
    ],
)
def test_an_array_arrives_as_it_was_sent(array):
    for arrived in wire.decode(wire.encode([array, array])):
        np.testing.assert_array_equal(arrived, array, strict=True)
        assert arrived.flags.writeable
