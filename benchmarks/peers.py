"""Three rules that other suites use, re-implemented. Each says whether a run passes.

Up to its first differing token a free greedy run is the forced run, so the same scores serve all.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def same_tokens(scores: Tensor, truth: Tensor) -> bool:
    return bool((scores.argmax(1) == truth.argmax(1)).all())


def top_five_at_first_difference(scores: Tensor, truth: Tensor) -> bool:
    for ours, theirs in zip(scores, truth, strict=True):
        if ours.argmax() != theirs.argmax():
            return (
                ours.argmax() in theirs.topk(5).indices and theirs.argmax() in ours.topk(5).indices
            )
    return True


def correlated(scores: Tensor, truth: Tensor) -> bool:
    return bool(
        torch.corrcoef(torch.stack([scores.flatten(), truth.flatten()]).double())[0, 1] >= 0.99
    )


PEERS: dict[str, Callable[[Tensor, Tensor], bool]] = {
    "same greedy tokens": same_tokens,
    "top 5 at the first difference": top_five_at_first_difference,
    "logit correlation of 0.99": correlated,
}
