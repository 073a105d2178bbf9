"""Which cards there are, and whether one still works."""

from __future__ import annotations

import os
import re
from typing import Any

from . import stacks

# The variables that choose which cards a process sees. The first that is set counts.
_MASKS = {
    "cuda": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "hpu": ("HABANA_VISIBLE_MODULES",),
    "xpu": ("ZE_AFFINITY_MASK",),
}
# One of these, ending in a number, chooses a card outright, and a mask would fight it.
_CHOOSERS = {"hpu": "HLS_MODULE_ID", "xpu": "ONEAPI_DEVICE_SELECTOR"}


def count_cards(stack: dict[str, Any]) -> dict[str, Any] | None:
    """The cards that the target may use, as the host numbers them; None if it is absent.

    Nothing here acquires a card, since no lease is held yet.
    """
    if stacks.create(**stack).why_absent():
        return None
    import torch

    kind, _, index = stack["device"].partition(":")
    backend: Any = getattr(torch, kind, None)
    count = int(backend.device_count()) if hasattr(backend, "device_count") else 0
    found: dict[str, Any] = {"mask": None, "has_canary": count > 0}
    chosen = re.search(r"(?:^|:)(\d+)$", os.environ.get(_CHOOSERS.get(kind, ""), ""))
    if chosen:
        return {**found, "ids": [chosen[1]]}
    masks = _MASKS.get(kind, ("",))
    mask = next((name for name in masks if os.environ.get(name)), masks[-1])
    listed = [each.strip() for each in os.environ.get(mask, "").split(",") if each.strip()]
    ids = listed if len(listed) >= max(count, 1) else [str(number) for number in range(count)]
    if index or count < 2 or not mask:
        at = int(index or 0)
        return {**found, "ids": [ids[at] if at < len(ids) else str(at)]}
    # Only cards of one make, or a result would depend on which was free.
    names = [None if kind == "hpu" else _name(backend, at) for at in range(count)]
    make = next(filter(None, names), None)
    alike = [each for each, name in zip(ids, names) if name in (make, None)]
    return {**found, "ids": alike, "mask": mask}


def _name(backend: Any, index: int) -> str | None:
    try:
        return str(backend.get_device_name(index))
    except Exception:  # a sick card, which its canary will show
        return None


def canary(device: str, stack: dict[str, Any] | None) -> str | None:
    """What is wrong with the card, if a small product of whole numbers is not exact on it."""
    if stack:  # a new worker, in which the device may be unknown to torch
        stacks.create(**stack)
    import torch

    # Small enough that every partial sum is exact, even where fp32 means TF32 or bf16.
    matrix = (torch.arange(128 * 128).reshape(128, 128) * 7 // 5 % 3 - 1).float()
    on_card = matrix.to(device)
    if torch.equal((on_card @ on_card).cpu(), (matrix.long() @ matrix.long()).float()):
        return None
    return "it multiplied two small matrices wrongly"
