"""Free replies of the real MLX: ids, scores and samplers."""

import numpy as np
import pytest
import torch

from conformance.worker.protocol.frames import Inapplicable
from conformance.worker.protocol.replies import EngineSampler, Wanted
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.serving import loading
from tests.support.checkpoints import small_checkpoint

PROMPT = list(range(300, 340))


def test_replies_have_ids_and_scores_and_follow_their_samplers(tmp_path):
    files = small_checkpoint(tmp_path / "mini")
    engine = loading.load(files, "fp32", StackSpec("mlx", "cpu"))
    model = loading.load_for_reference(files, "fp32").model
    samplers = (None, EngineSampler(3.0, top_k=3), EngineSampler(3.0))
    worst_ranks = []
    for reply in engine.free_replies([Wanted(PROMPT, 48, each, 1, scores=5) for each in samplers]):
        assert (reply.complaint, len(reply.tokens)) == (None, 48)
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT + reply.tokens[:-1]])).logits
        true = logits[0, len(PROMPT) - 1 :].log_softmax(1).numpy()
        errors = reply.scores.logprobs - np.take_along_axis(true, reply.scores.ids, 1)
        assert np.abs(errors).max() < 0.01
        chosen = np.take_along_axis(true, np.c_[reply.tokens], 1)
        worst_ranks.append((true > chosen + 0.01).sum(1).max())
    assert worst_ranks[:2] == [0, 2]
    assert worst_ranks[2] > 40
    with pytest.raises(Inapplicable, match="presence_penalty"):
        engine.free_replies([Wanted(PROMPT, 4, EngineSampler(presence_penalty=1.0))])
