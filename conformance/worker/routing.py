"""Measure how close each position of a mixture of experts comes to choosing another expert."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .loading import Loaded

_CHOICE_COUNT = re.compile(r"(num|n)_\w*experts$|index_topk")


def _routes(config: dict[str, Any]) -> bool:
    for name, value in config.items():
        if isinstance(value, dict) and _routes(value):
            return True
        counts = value if isinstance(value, list) else [value]
        if _CHOICE_COUNT.search(str(name)) and any(isinstance(n, int) and n > 1 for n in counts):
            return True
    return False


class _TopKWatcher(torch.overrides.TorchFunctionMode):
    def __init__(self, margins: np.ndarray) -> None:
        super().__init__()
        self.margins = margins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, torch.Tensor.topk):
            call = {**dict(zip(("input", "k", "dim"), args)), **kwargs}
            self._measure(call["input"], call["k"], call.get("dim", -1))
        return func(*args, **kwargs)

    def _measure(self, scores: torch.Tensor, k: int, dim: int) -> None:
        scores = scores.movedim(dim, -1).float()
        if k >= scores.shape[-1] or scores.numel() != len(self.margins) * scores.shape[-1]:
            return
        ranked = scores.reshape(len(self.margins), -1).sort(descending=True).values
        lowest = ranked.masked_fill(~ranked.isfinite(), torch.inf).min(1).values
        margins = (ranked[:, k - 1] - ranked[:, k]) / (ranked[:, 0] - lowest)
        np.fmin(self.margins, margins.numpy(), out=self.margins)


@contextlib.contextmanager
def watching_routers(loaded: Loaded, positions: int) -> Iterator[np.ndarray | None]:
    """Yields None for a dense model, else an array that the forward pass inside fills.

    It holds, for each position, the smallest gap in any layer between the last expert taken and
    the first one left, as a share of the scores' range; 0 if the router does not use `topk`.
    """
    if not _routes(loaded.text_config.to_dict()):
        yield None
        return
    margins = np.full(positions, np.nan)
    with _TopKWatcher(margins):
        yield margins
    np.nan_to_num(margins, copy=False, nan=0.0, posinf=1.0)
