"""Round-to-nearest quantisation: the yardstick for what a stack's own quantiser does."""

from __future__ import annotations

import torch

from ...protocol.quantisation import ROW, InputScale, Rounding
from ...runtime.torch_dtypes import DTYPES

_FP8 = {"fp8": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}
_SMALL_FLOATS = {"fp4": (1, 6.0), "fp6": (3, 7.5)}  # bits of mantissa, and the largest number


def rounded(values: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    """`values` after quantising and dequantising, in groups along their last dimension."""
    if rounding.format in DTYPES:
        return values.to(DTYPES[rounding.format]).to(values.dtype)
    width = values.shape[-1]
    size = width if rounding.group_size == ROW else rounding.group_size
    groups = torch.nn.functional.pad(values.float(), (0, -width % size)).unflatten(-1, (-1, size))
    peak = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    if rounding.format in _FP8:
        dtype = getattr(torch, _FP8[rounding.format])
        step = peak / torch.finfo(dtype).max
        groups = (groups / step).to(dtype).float() * step
    elif rounding.format in _SMALL_FLOATS:
        mantissa, largest = _SMALL_FLOATS[rounding.format]
        step = peak / largest
        step = step * torch.exp2((groups / step).abs().clamp(min=1).log2().floor() - mantissa)
        groups = (groups / step).round() * step
    else:
        levels = 2**rounding.bits
        if rounding.symmetric:
            step = peak / (levels // 2 - 1)
        else:
            span = groups.amax(-1, True).clamp(min=0) - groups.amin(-1, True).clamp(max=0)
            step = span.clamp(min=1e-30) / (levels - 1)
        groups = (groups / step).round() * step
    return groups.flatten(-2)[..., :width].to(values.dtype)


def rounded_by(values: torch.Tensor, rounding: Rounding, scale: InputScale) -> torch.Tensor:
    """The same with a fixed scale, beyond whose range values are clipped."""
    levels = values.float() / scale.step + scale.zero
    if rounding.format in _FP8:
        dtype = getattr(torch, _FP8[rounding.format])
        levels = levels.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).float()
    else:
        half = 2 ** (rounding.bits - 1)
        levels = levels.round().clamp(-half, half - 1)
    return ((levels - scale.zero) * scale.step).to(values.dtype)
