"""What every engine's free replies must show."""

import numpy as np
import torch

from conformance.worker.protocol.replies import EngineSampler, Wanted

PROMPT = list(range(300, 340))


def true_logprobs(model, tokens):
    """At each step of a reply to PROMPT."""
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + tokens[:-1]])).logits
    return logits[0, len(PROMPT) - 1 :].log_softmax(1).numpy()


def assert_scores_are_true(reply, model, error):
    true = np.take_along_axis(true_logprobs(model, reply.tokens), reply.scores.ids, 1)
    assert np.abs(reply.scores.logprobs - true)[reply.scores.ids >= 0].max() < error


def assert_samplers_act(engine, model, error):
    """Those that are asked for, and no others."""
    samplers = (None, EngineSampler(2.0, top_k=3), EngineSampler(2.0))
    worst_ranks = []
    for reply in engine.free_replies([Wanted(PROMPT, 64, each, 2, scores=5) for each in samplers]):
        assert (reply.complaint, len(reply.tokens)) == (None, 64)
        assert_scores_are_true(reply, model, error)
        true = true_logprobs(model, reply.tokens)
        true[:, engine.report().replies.banned] = -np.inf
        chosen = np.take_along_axis(true, np.c_[reply.tokens], 1)
        worst_ranks.append((true > chosen + error).sum(1).max())
    assert worst_ranks[:2] == [0, 2]
    assert worst_ranks[2] > 40  # llama-server's own top_k
