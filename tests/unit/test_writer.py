"""What `Writer` makes of an engine that ends its replies early, or that fails under load."""

from unittest import mock

import pytest

from conformance.execution.cell import free_replies
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.worker.protocol.replies import FreeReply, ReplyAbilities, Wanted
from conformance.worker.protocol.verdicts import Cause
from conformance.worker.vendors.engines.replies import Written, free_reply

BATCH = [(f"reply {at}", Wanted([7] * 20, 100)) for at in range(8)]


def gaps_of(can, most_at_once=8, most_tokens=100):
    def ask(request):
        if len(request.wanted) > most_at_once:
            raise Outcome(Verdict.FAIL, Stage.GENERATE, "HTTP 500", Cause.SERVER_ERROR)
        return [FreeReply([1] * min(each.steps, most_tokens)) for each in request.wanted]

    cell = mock.MagicMock(ask=ask)
    cell.load.return_value.replies = can
    cell.loaded.ask.return_value.configure_mock(context=4096, vocabulary=10)
    writer = free_replies.Writer(cell)
    assert len(writer.write(BATCH)) == len(BATCH)
    with mock.patch.object(free_replies, "paths_along", lambda cell, given: given):
        writer.scored()
    return " ".join(call.args[0] for call in cell.leaves_gap.call_args_list)


def test_replies_that_end_at_once_are_a_gap():
    can = ReplyAbilities(may_stop=True)
    assert gaps_of(can) == ""
    assert "after 16 of the 800 tokens" in gaps_of(can, most_tokens=2)


def test_a_batch_that_may_overfill_a_shared_context_is_sent_again_in_parts():
    can = ReplyAbilities(context=256, sharing=4)
    assert gaps_of(can) == ""
    assert "start it with a larger context" in gaps_of(can, most_at_once=2)


@pytest.mark.parametrize(
    ("context", "sharing", "most_at_once"), [(512, 4, 4), (256, 1, 4), (None, 4, 4), (256, 4, 1)]
)
def test_a_failure_that_the_context_does_not_explain_stays_red(context, sharing, most_at_once):
    with pytest.raises(Outcome, match="HTTP 500"):
        gaps_of(ReplyAbilities(context=context, sharing=sharing), most_at_once)


def test_the_scores_of_an_end_token_that_is_not_returned_are_dropped():
    written = Written(FreeReply([1]), [[(1, -0.1), (2, -3.0)]] * 2, stopped=True)
    reply = free_reply(
        Wanted([7], 9, scores=2), written, ReplyAbilities(most_scores=2, may_stop=True)
    )
    assert reply.scores.ids.tolist() == [[1, 2]]
