"""Count every call that a model's forward pass dispatches, and have a sample of them compared."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ...model.generation import Forcer
from ...model.loaded import LoadedModel
from ...model.running_module import running_module
from ...protocol.channel import progress
from ...protocol.decoding import ForcedPath
from ...protocol.dtypes import Approximation
from ...protocol.handlers import handles_with_model
from ...protocol.watching import ErrorSums, OperatorCalls, WatchedOperators, WatchOperators
from ...reference.in_fp64 import why_no_cpu_version
from ...reference.operator_kinds import Kind, kind_of, name_of
from ...runtime import torch_dtypes as dtypes
from ..error_sums import as_real
from ..watching import decode, effect_of_watching, forcer_for
from .comparison import Call, Comparison
from .sampling import Cut, NotJudged, cuts_for, inputs_on_host, result_on_host

# Which calls of one shape are judged: odd and even ones, at ever greater depths of the model.
_SAMPLED = frozenset((0, 1, 4, 13, 40, 121, 364, 1093))


def shapes_of(operator: Any, tensors: list[torch.Tensor]) -> str:
    shapes = ["×".join(map(str, tensor.shape)) or "a scalar" for tensor in tensors[:4]]
    if kind_of(operator) is Kind.PRODUCT and len(shapes) > 1:
        at = int(name_of(operator).endswith(("addmm", "addmm_", "addbmm", "addmv")))  # its bias
        return " by ".join(shapes[at : at + 2])
    return ", ".join(shapes) or "no tensor"


class OperatorWatcher(TorchDispatchMode):
    """Sees each call before the device does."""

    widening = 1  # of the sample of a large call's columns

    def __init__(self, loaded: LoadedModel, declared: list[Approximation]) -> None:
        super().__init__()
        self._loaded, self._declared = loaded, declared
        self._device = torch.device(loaded.stack.input_device(loaded.model)).type
        self._counts: Counter[Any] = Counter()
        self._records: dict[Any, OperatorCalls] = {}

    @property
    def operators(self) -> list[OperatorCalls]:
        return [replace(record, calls=self._counts[key]) for key, record in self._records.items()]

    def watch(self, paths: list[ForcedPath]) -> Forcer:
        """Enters within the model's call, and so above any mode through which a stack computes."""
        model, forcer = self._loaded.model, forcer_for(paths)
        with contextlib.ExitStack() as entered:

            def enter(*_: Any) -> None:
                progress(f"operators at step {len(forcer.steps) + 1}")
                entered.enter_context(self)

            before = model.register_forward_pre_hook(enter)
            with before, model.register_forward_hook(lambda *_: entered.close(), always_call=True):
                decode(self._loaded, paths, forcer)
        return forcer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if FakeTensor in types:  # a split tensor works out its shapes with these
            return func(*args, **kwargs)
        if any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):
            _await_collectives(args)
            return NotImplemented  # a quantised or split tensor turns this into plain calls
        if kind_of(func) is Kind.NO_VALUES:
            return func(*args, **kwargs)
        tensors = [
            each
            for value in (*args, *kwargs.values())
            for each in (value if isinstance(value, (list, tuple)) else (value,))
            if isinstance(each, torch.Tensor)
        ]
        places = [tensor.device for tensor in tensors] + [
            kwargs.get("device") or torch.device("cpu")
        ]
        if not any(place.type == self._device for place in places):
            return func(*args, **kwargs)
        key = (func, kwargs.get("dtype"), *((tensor.shape, tensor.dtype) for tensor in tensors))
        number = self._counts[key]
        self._counts[key] += 1
        if not number:
            self._records[key] = OperatorCalls(
                name_of(func),
                shapes_of(func, tensors),
                is_product=kind_of(func) is Kind.PRODUCT,
                why_not=why_no_cpu_version(func),
                only_copies=kind_of(func) is Kind.COPY,
            )
        is_judged = number in _SAMPLED and self.wants(self._records[key])
        result = self.judged(key, func, args, kwargs) if is_judged else func(*args, **kwargs)
        if self._device == "lazy" and not tensors and not torch._is_functional_tensor(result):
            return torch._to_functional_tensor(result)  # as outside a mode, or it has no views
        return result

    def wants(self, record: OperatorCalls) -> bool:
        return record.why_not is None

    def judged(self, key: Any, func: Any, args: Any, kwargs: Any) -> Any:
        call = None
        with self._noting_failure(key):  # first, as the call may write to its inputs
            cuts = cuts_for(func, args, self._counts[key], self.widening)
            call = Call(func, *inputs_on_host(func, args, kwargs, cuts), self._declared)
        result = func(*args, **kwargs)
        if call is not None:
            with self._noting_failure(key):
                results = list(result) if isinstance(result, (tuple, list)) else [result]
                if kind_of(func) not in (Kind.COPY, Kind.CHOICE):
                    del results[1:]  # the others serve the backward pass, and vary by device
                found = [result_on_host(each, cuts) for each in results]
                self.compared(key, found[0].dtype, call.compared(found), cuts)
        return result

    def compared(
        self, key: Any, dtype: torch.dtype, comparisons: list[Comparison], cuts: list[Cut]
    ) -> None:
        record = self._records[key]
        sums, module = record.sums, record.module
        for each in comparisons:
            sums = sums.pooled(each.sums)
        if not record.judged or _severity(sums) > _severity(record.sums):
            module = running_module(self._loaded.model)
        dtype = as_real(torch.empty(0, dtype=dtype)).dtype
        self._records[key] = replace(
            record,
            dtype=dtypes.name_of(dtype).replace("torch.", ""),
            epsilon=torch.finfo(dtype).eps if dtype.is_floating_point else 0.0,
            judged=record.judged + 1,
            sums=sums,
            module=module,
        )

    @contextlib.contextmanager
    def _noting_failure(self, key: Any) -> Iterator[None]:
        """What cannot be compared is listed with its reason, and the model runs on."""
        try:
            with _disable_current_modes(), torch.no_grad():
                yield
        except Exception as error:
            why = str(error).partition("\n")[0][:120]
            if not isinstance(error, NotJudged):
                why = f"its CPU version raised {type(error).__name__}: {why}"
            self._records[key] = replace(self._records[key], why_not=why)


def _await_collectives(args: Any) -> None:
    """A view of a collective's result does not wait for it, and we would copy it half written."""
    for each in args:
        if hasattr(each, "trigger_wait"):
            with _disable_current_modes():
                each.trigger_wait()


def _severity(sums: ErrorSums) -> tuple[bool, bool, float]:
    return sums.non_finite > 0, sums.inexact > 0, sums.worst


@handles_with_model(WatchOperators)
def watch_operators(
    loaded: LoadedModel, batches: list[list[ForcedPath]], approximations: list[Approximation]
) -> WatchedOperators:
    watcher = OperatorWatcher(loaded, approximations)
    effect = effect_of_watching(loaded, batches, watcher.watch)
    return WatchedOperators(watcher.operators, effect)
