"""Save one call with its inputs and its truth, so that a script can repeat it with torch alone."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map

from ...model.loaded import LoadedModel
from ...protocol.decoding import ForcedPath
from ...protocol.dtypes import Approximation
from ...protocol.handlers import handles_with_model
from ...protocol.watching import OperatorCalls, SaveCall, SavedCall
from ...runtime.spool import spool_file
from .calls import OperatorWatcher
from .comparison import Comparison
from .sampling import Cut


class _Source(str):
    """Python source that stands among a call's arguments."""

    def __repr__(self) -> str:
        return str(self)


def _badness(comparison: Comparison) -> tuple[int, float]:
    sums = comparison.sums
    return sums.non_finite + sums.inexact, sums.error / (sums.ideal_error or 1)


class _Saver(OperatorWatcher):
    """Keeps the worst of the calls that the check judged."""

    widening = 4  # one call must show what the check saw in several

    def __init__(
        self, loaded: LoadedModel, declared: list[Approximation], name: str, shapes: str
    ) -> None:
        super().__init__(loaded, declared)
        self.saved: SavedCall | None = None
        self._wanted = name, shapes
        self._worst = (-1, 0.0)

    def wants(self, record: OperatorCalls) -> bool:
        return (record.name, record.shapes) == self._wanted

    def judged(self, key: Any, func: Any, args: Any, kwargs: Any) -> Any:
        self._inputs: list[torch.Tensor] = []
        plain, named = tree_map(self._as_source, (args, kwargs))
        arguments = [*map(repr, plain), *(f"{name}={value!r}" for name, value in named.items())]
        self._call = f"torch.ops.{func}({', '.join(arguments)})"
        self._has_several = len(func._schema.returns) > 1 or "[]" in str(func._schema.returns[0])
        return super().judged(key, func, args, kwargs)

    def _as_source(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            self._inputs.append(value.detach().to("cpu", copy=True))
            where = "" if value.device.type == "cpu" != self._device else ".to(DEVICE)"
            return _Source(f"x[{len(self._inputs) - 1}]{where}")
        if isinstance(value, torch.device):
            return _Source("torch.device('cpu')" if value.type == "cpu" else "torch.device(DEVICE)")
        return value

    def compared(
        self, key: Any, dtype: torch.dtype, comparisons: list[Comparison], cuts: list[Cut]
    ) -> None:
        worst = max(comparisons, key=_badness)
        if _badness(worst) <= self._worst:
            return
        self._worst = _badness(worst)
        kept = [
            (cut.axis, torch.cat([torch.arange(at, at + cut.block) for at in cut.starts]))
            for cut in cuts
        ]
        tensors = {name: value for name, value in worst._asdict().items() if name != "sums"}
        torch.save({"inputs": self._inputs, "kept": kept, **tensors}, spool_file())
        output = next(at for at, each in enumerate(comparisons) if each is worst)
        self.saved = SavedCall(self._call, output if self._has_several else None, worst.sums)


@handles_with_model(SaveCall)
def save_call(
    loaded: LoadedModel,
    batches: list[list[ForcedPath]],
    approximations: list[Approximation],
    name: str,
    shapes: str,
) -> SavedCall | None:
    saver = _Saver(loaded, approximations, name, shapes)
    for paths in batches:
        saver.watch(paths)
    return saver.saved
