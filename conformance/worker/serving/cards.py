"""Which cards there are, and whether one still works."""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import replace
from typing import TYPE_CHECKING

from .. import vendors
from ..protocol.cards import Canary, Cards, CountCards
from ..protocol.frames import Refusal
from ..protocol.handlers import handles
from ..protocol.stacks import StackSpec

if TYPE_CHECKING:
    from ..devices.backends import Backend

# The variables that choose which cards a process sees. The first that is set counts.
_MASKS = {
    "cuda": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "xpu": ("ZE_AFFINITY_MASK",),
    "npu": ("ASCEND_RT_VISIBLE_DEVICES",),
    "mlu": ("MLU_VISIBLE_DEVICES",),
}
_GAUDI_MASK = "HABANA_VISIBLE_MODULES"
_GAUDIS_IN_A_HOST = 8


@handles(CountCards)
def count_cards(stack: StackSpec, wanted: int = 1) -> Cards | None:
    if vendors.missing_package(stack):
        return None
    chosen = vendors.create(stack)
    if chosen.why_absent():
        return None
    kind, _, index = stack.device.partition(":")
    backend = chosen.backend
    if kind == "npu" and not chosen.shares_torchs_cards:  # an Intel NPU; torch's `npu` is an Ascend
        return Cards([index or "0"], None, has_canary=False)
    count = backend.card_count()
    if chosen.has_its_model_already:
        return _for_a_server(backend, count or 0, index, wanted)
    if kind == "hpu":
        return replace(_gaudis(1 if count is None else count, index), is_counted=count is not None)
    if count is None:
        has_canary = chosen.shares_torchs_cards and not backend.why_absent()
        return Cards([index or "0"], None, has_canary, chosen.card_count() is not None)
    has_canary = count > 0 and chosen.shares_torchs_cards
    # A selector that ends in a number already chooses a card, and a mask would conflict with it.
    selected = re.search(r":(\d+)$", os.environ.get("ONEAPI_DEVICE_SELECTOR", ""))
    if selected and kind == "xpu":
        return Cards([selected[1]], None, has_canary)
    listed = _listed(mask := _mask(kind))
    ids = listed if len(listed) >= max(count, 1) else [str(number) for number in range(count)]
    if index or count < 2:
        at = int(index or 0)
        return Cards([ids[at] if at < len(ids) else str(at)], None, has_canary)
    if not mask:  # nothing can hide a card, so a worker's ranks take the first ones
        return Cards(ids[:wanted], None, has_canary and wanted == 1)
    return Cards(_of_one_make(backend, ids[:count]), mask, has_canary)


def _for_a_server(backend: Backend, count: int, index: str, wanted: int) -> Cards:
    """A server needs no torch, so a torch that finds no card proves nothing.

    There is no canary, since the worker must leave the card to the server.
    """
    if backend.kind == "hpu":
        return replace(_gaudis(count or wanted, index), has_canary=False, is_counted=bool(count))
    listed = _listed(mask := _mask(backend.kind))
    ids = listed or [str(number) for number in range(count or int(index or 0) + wanted)]
    if index:
        ids = ids[int(index) : int(index) + 1]
    elif count > 1:
        ids = _of_one_make(backend, ids[:count])
    return Cards(ids if mask else ids[:wanted], mask or None, False, bool(count or listed))


def _mask(kind: str) -> str:
    masks = _MASKS.get(kind, ("",))
    return next((name for name in masks if os.environ.get(name)), masks[-1])


def _of_one_make(backend: Backend, ids: list[str]) -> list[str]:
    """Or a result would depend on which card was free."""
    names = [_name(backend, at) for at in range(len(ids))]
    make = next(filter(None, names), None)
    return [each for each, name in zip(ids, names) if name in (make, None)]


def _listed(variable: str) -> list[str]:
    return [each.strip() for each in os.environ.get(variable, "").split(",") if each.strip()]


def _gaudis(count: int, index: str) -> Cards:
    """A Gaudi is chosen by its module id. The index in `hpu:N` only picks one of those ids."""
    modules = _listed("HLS_MODULE_ID") or _listed(_GAUDI_MASK) or _modules_present(count)
    if modules:
        ids = modules[int(index) : int(index) + 1] if index else modules
        return Cards(ids, _GAUDI_MASK, has_canary=True)
    if index and (count > 1 or int(index)):
        raise Refusal(
            f"Nothing says which Gaudi is hpu:{index}: put hl-smi on the PATH, or set "
            f"{_GAUDI_MASK} in the target's `env`."
        )
    # The bridge takes any free card, so with several a canary might test the wrong one.
    return Cards([f"any{n}" for n in range(count)], None, has_canary=count == 1)


def _modules_present(count: int) -> list[str]:
    """A container that has some of a host's cards has them under the host's module ids."""
    command = ["hl-smi", "-Q", "module_id", "-f", "csv,noheader"]
    try:
        words = subprocess.check_output(command, text=True, timeout=60).split()
    except (OSError, subprocess.SubprocessError):
        words = []
    if words and all(word.isdigit() for word in words):
        return sorted(words, key=int)
    return [str(number) for number in range(count)] if count == _GAUDIS_IN_A_HOST else []


def _name(backend: Backend, index: int) -> str | None:
    try:
        return backend.card_name(index)
    except Exception:  # a sick card, which its canary will show
        return None


@handles(Canary)
def canary(stack: StackSpec) -> str | None:
    """Multiply two small matrices of whole numbers on the card. Return the fault, or None."""
    chosen = vendors.create(stack)
    chosen.register_device()  # this may be a new worker
    import torch

    # Small enough that every partial sum is exact, even where fp32 means TF32 or bf16.
    matrix = (torch.arange(128 * 128).reshape(128, 128) * 7 // 5 % 3 - 1).float()
    on_card = matrix.to(chosen.torch_device)
    if torch.equal((on_card @ on_card).cpu(), (matrix.long() @ matrix.long()).float()):
        return None
    return "it multiplied two small matrices wrongly"
