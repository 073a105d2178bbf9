"""Name the operators that run on the CPU, from a backend's counters, warnings and the profiler."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import torch

from ..devices.host_operators import operators_on_the_host
from ..model.generation import call_generate, ignoring_eos
from ..model.limits import max_positions
from ..model.loaded import LoadedModel
from ..protocol.frames import Inapplicable
from ..protocol.handlers import handles_with_model
from ..protocol.placement import Fallbacks, FindFallbacks, Workload
from ..reference.truth import why_no_plain_text

PROMPT = [5, 6, 7, 8]
_STEPS = 2
_SENT_TO_THE_CPU = re.compile(r"fallback from \w+ to CPU|fall(ing)? back to run on the CPU")
_OPERATOR = re.compile(r"\w+::\w+")
_UNNAMED = "an operator that the runtime does not name"
_READS = ("aten::_local_scalar_dense", "aten::item")  # a lazy backend counts these as fallbacks
_SETTINGS: dict[Workload, dict[str, Any]] = {
    Workload.SAMPLING: {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.8},
    Workload.BEAMS: {"num_beams": 3},
    Workload.LONG_PROMPT: {},
}


@handles_with_model(FindFallbacks)
def find_fallbacks(loaded: LoadedModel, work: Workload, longest: int) -> Fallbacks:
    if why := why_no_plain_text(loaded):
        raise Inapplicable(why)
    length = len(PROMPT)
    if work is Workload.LONG_PROMPT:
        length = min(longest, (max_positions(loaded) or longest + _STEPS) - _STEPS)
    return fallbacks_in(loaded, (PROMPT * length)[:length], **_SETTINGS[work])


def fallbacks_in(
    loaded: LoadedModel, prompt: list[int], hooks: Any = None, **settings: Any
) -> Fallbacks:
    """`hooks` is a context for the first of two generations. The second is profiled."""
    backend = loaded.stack.backend
    counted_before = backend.fallbacks()  # in loading, or for earlier cells and checks
    generate = partial(call_generate, loaded, [prompt], max_new_tokens=_STEPS, **settings)
    with _all_warnings() as warned:
        with hooks or contextlib.nullcontext(), ignoring_eos(loaded):
            ids = generate()
        profiled, why_unwatched = _profiled(loaded, generate, ids)
    texts = [text for each in warned if _SENT_TO_THE_CPU.search(text := str(each.message))]
    named = [match[0] for text in texts if (match := _OPERATOR.search(text))]
    found = (*named, *(backend.fallbacks() - counted_before), *profiled)
    operators = {name.partition(".")[0] for name in found}  # a counter names the overload too
    if len(named) < len(texts) and not profiled:  # else the profiler has named it
        operators.add(_UNNAMED)
    return Fallbacks(sorted(operators.difference(_READS)), why_unwatched)


def _profiled(
    loaded: LoadedModel, generate: Callable[..., Any], ids: Any
) -> tuple[set[str], str | None]:
    """Generate `ids` again, now that the model is compiled, and look for an EOS as users do."""
    kind = torch.device(loaded.stack.input_device(loaded.model)).type
    if kind == "cpu":
        return set(), None
    never = min({1, 2, 3} - set(ids[0].tolist()))
    try:
        return operators_on_the_host(partial(generate, eos_token_id=never), kind), None
    except Exception as error:
        with ignoring_eos(loaded):
            generate()  # raises if the model is to blame
        return set(), f"{type(error).__name__}: {error}".partition("\n")[0][:120]


@contextlib.contextmanager
def _all_warnings() -> Iterator[list[warnings.WarningMessage]]:
    """Record every warning, also those that torch gives once and an earlier cell used up."""
    torch.set_warn_always(True)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            yield warned
    finally:
        torch.set_warn_always(False)
        for each in {str(each.message): each for each in warned}.values():
            warnings.showwarning(each.message, each.category, each.filename, each.lineno)
