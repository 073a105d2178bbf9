"""Free replies of the real MLX: ids, scores and samplers."""

import pytest

from conformance.worker.protocol.frames import Inapplicable
from conformance.worker.protocol.replies import EngineSampler, Wanted
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.serving import loading
from tests.support.checkpoints import small_checkpoint
from tests.support.free_replies import PROMPT, assert_samplers_act


def test_replies_have_ids_and_scores_and_follow_their_samplers(tmp_path):
    files = small_checkpoint(tmp_path / "mini")
    engine = loading.load(files, "fp32", StackSpec("mlx", "cpu"))
    model = loading.load_for_reference(files, "fp32").model
    assert_samplers_act(engine, model, 0.01)
    with pytest.raises(Inapplicable, match="presence_penalty"):
        engine.free_replies([Wanted(PROMPT, 4, EngineSampler(presence_penalty=1.0))])
