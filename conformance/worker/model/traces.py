"""Reduce each step's scores to the few numbers that the oracle needs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..protocol.decoding import Trace
from ..protocol.dtypes import fp32_floor

WATCHED_TOKENS = 64


def on_host(scores: torch.Tensor) -> torch.Tensor:
    """A CPU fp32 copy: graphs reuse their buffers, and the device's reductions may be wrong."""
    return scores.detach().to("cpu", copy=True).float()


def top_tokens(scores: torch.Tensor) -> np.ndarray:
    """The ids of each step's highest scores, best first."""
    return scores.topk(min(WATCHED_TOKENS, scores.shape[-1] - 1)).indices.numpy()


def agree(scores: torch.Tensor, others: torch.Tensor) -> bool:
    """Whether two fp32 computations differ by no more than the oracle's floor at any step."""
    if scores.shape != others.shape:
        return False
    watched = torch.tensor(top_tokens(scores))
    top = scores.gather(1, watched)
    difference = (top - others.gather(1, watched)).std(1)
    floors = map(fp32_floor, top.std(1).tolist(), top.abs().mean(1).tolist())
    return bool((difference <= torch.tensor(list(floors))).all())


def summarise(steps: Any, watched: np.ndarray) -> Trace:
    """`steps` holds a row of scores for each step; `watched` the ids to keep of each."""
    rows = list(steps)[: len(watched)]
    scores = torch.stack(rows) if rows else torch.zeros(0, int(watched.max()) + 1)
    index = torch.tensor(watched[: len(rows)], dtype=torch.long)
    return Trace(
        logits=scores.gather(1, index).numpy(),
        tail=scores.scatter(1, index, -torch.inf).double().logsumexp(1).numpy(),
        best=scores.argmax(1).numpy(),
        invalid=(scores.isnan() | scores.isposinf()).sum(1).numpy(),
        masked=scores.isneginf().sum(1).numpy(),
    )
