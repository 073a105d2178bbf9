"""How often `conformance explain` puts the right module first. Part of the calibration."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from benchmarks.faults import Change
from benchmarks.inspected import Inspected
from benchmarks.patching import Patch
from benchmarks.variants import VARIANTS
from conformance.oracle.modules import ranked
from conformance.results.inner_errors import ModuleError

MODULES_FOR_EACH_KIND = 6


def _noisy(tensor: torch.Tensor) -> torch.Tensor:
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    noise = noise.to(tensor.device)
    return tensor + (0.1 * tensor.float().std(-1, keepdim=True) * noise).to(tensor.dtype)


def _without_a_tile(tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor[..., :-16], 0 * tensor[..., -16:]], -1)


def _last_row_halved(tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor[:, :-1], tensor[:, -1:] / 2], 1)


# What becomes of a module's output, and the one phase in which it does, if not in both.
KINDS: dict[str, tuple[Callable[[torch.Tensor], torch.Tensor], str | None]] = {
    "5% too large": (lambda tensor: tensor * 1.05, None),
    "10% noise": (_noisy, None),
    "16 channels lost": (_without_a_tile, None),
    "rounded to fp8": (lambda t: t.clamp(-448, 448).to(torch.float8_e4m3fn).to(t.dtype), None),
    "20% too small in decoding": (lambda tensor: tensor * 0.8, "decode"),
    "one position halved in prefill": (_last_row_halved, "prefill"),
    "NaN in decoding": (lambda tensor: tensor * torch.nan, "decode"),
}


class Score(NamedTuple):
    right: int
    planted: int
    accused: int  # healthy variants in which a module is over its limit
    misses: list[str]


def _planted(name: str, kind: str) -> Change:
    spoil, phase = KINDS[kind]

    def change(patch: Patch) -> None:
        steps = []
        patch.before(patch.model, lambda *args, **kwargs: steps.append(None))

        def spoilt(output: Any) -> Any:
            if phase not in (None, "decode" if len(steps) > 1 else "prefill"):
                return output
            return (spoil(output[0]), *output[1:]) if isinstance(output, tuple) else spoil(output)

        patch.after(patch.model.get_submodule(name), spoilt)

    return change


def localise(inspected: Inspected) -> Score:
    """Modules are drawn with a seed."""

    def first(change: Change) -> ModuleError:
        return ranked(inspected.suspects(change))[0]

    # Those that give a tensor, or a tuple of them: the model and its body give a record.
    sites = [each.site for each in inspected.replays(VARIANTS["stock"]).device.errors]
    ran = {site.split()[0] for site in sites if site.endswith(("out", "out 0"))}
    draw, misses = random.Random(0), []
    for kind, (_, phase) in KINDS.items():
        for name in draw.sample(sorted(ran), MODULES_FOR_EACH_KIND):
            found = first(_planted(name, kind))
            print(f"{kind} in {name}: {found}", file=sys.stderr)
            if found.ratio <= 1 or (found.name, found.phase) != (name, phase or found.phase):
                misses.append(
                    f"{kind} in {name}: {found.name if found.ratio > 1 else 'none named'}"
                )
    accused = [name for name, change in VARIANTS.items() if first(change).ratio > 1]
    planted = len(KINDS) * MODULES_FOR_EACH_KIND
    notes = misses + [f"healthy, but a module is named: {name}" for name in accused]
    return Score(planted - len(misses), planted, len(accused), notes)
