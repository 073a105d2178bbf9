import os

import torch

from . import metrics, random  # noqa: F401


def is_available():
    return True


def device_count():
    return 1


def get_device_name(index=None):
    return "Stand-in for a Gaudi"


def synchronize():
    pass


def memory_stats():
    return {"InUse": 1 << 20, "MaxInUse": 1 << 20, "Limit": 1 << 30}


def wrap_in_hpu_graph(model):
    """As a graph does, it needs lazy mode and reuses its output's buffer."""
    assert os.environ["PT_HPU_LAZY_MODE"] == "1"
    buffers = {}

    def reuse(module, inputs, output):
        logits = output.logits
        output.logits = buffers.setdefault(logits.shape, torch.empty_like(logits)).copy_(logits)

    model.register_forward_hook(reuse)
    return model


class Stream:
    """Dynamo looks for this class and the next."""


class Event:
    pass
