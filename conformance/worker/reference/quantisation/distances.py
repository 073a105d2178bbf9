"""Measure how far an artifact's weights lie from those of the checkpoint that it was made from."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ...checkpoints.config import config_of
from ...checkpoints.gguf_header import is_gguf, read_header
from ...protocol.artifacts import Distances, MeasureArtifact
from ...protocol.checkpoints import ModelFiles
from ...protocol.frames import Refusal
from ...protocol.handlers import handles
from ...protocol.quantisation import Rounding
from ...protocol.verdicts import Cause
from ...stacks.quantised_matrices import declared_rounding
from ...streaming.deferred import row_blocks
from ..gguf.schemes import float_dtype_of
from ..gguf.tensors import read_pairs
from .float_copy import float_tensors
from .formats import method_of
from .import_weights import worst_row
from .parents import parent_tensors

_WIDEST_FLOAT = Rounding("bf16")  # an unquantised tensor may have passed through it
_RESCALED = 4.0  # times as far as rounding moves a norm


@handles(MeasureArtifact)
def measure_artifact(files: ModelFiles) -> Distances:
    return (_of_gguf if is_gguf(Path(str(files.artifact))) else _of_folder)(files)


def _of_gguf(files: ModelFiles) -> Distances:
    header = read_header(Path(str(files.artifact)))
    as_float = Rounding("fp16") if float_dtype_of(header) in ("fp32", "fp16") else _WIDEST_FLOAT
    # With an importance matrix, llama-quantize clips the few weights that matter least.
    is_calibrated = any(key.startswith("quantize.imatrix.") for key in header.metadata)
    ratios = {}
    for pair, values in read_pairs(files):
        kind = pair.stored.type
        rounding = as_float if kind.is_float else kind.weights
        ratios[pair.name] = _ratio(
            values, pair.original, rounding, is_calibrated and not kind.is_float
        )
    return Distances(ratios)


def _of_folder(files: ModelFiles) -> Distances:
    """AWQ and SmoothQuant move scales between a matrix and the norm before it."""
    originals, own = parent_tensors(files), replace(files, folder=str(files.artifact))
    config = config_of(own)
    rounding, _ = declared_rounding(config)
    ratios, shares, is_rescaled = {}, {}, method_of(config["quantization_config"]) == "awq"
    for name, values, was_quantised in float_tensors(own):
        original = originals.get(name)
        if original is not None and original.shape == values.shape:
            how = rounding if was_quantised else _WIDEST_FLOAT
            ratios[name] = _ratio(values, original, how)
            if was_quantised:
                shares[name] = float((values - original).norm() / original.float().norm())
            is_norm = values.ndim == 1 and name.endswith(".weight")
            is_rescaled |= is_norm and _RESCALED < ratios[name] < np.inf
        elif was_quantised:
            problem = f"its matrix {name} matches none of the checkpoint's"
            raise Refusal(problem, Cause.UNREADABLE_WEIGHTS)
    if not shares:
        raise Refusal("the suite finds no quantised matrix in it", Cause.UNREADABLE_WEIGHTS)
    if is_rescaled:
        not_finite = {name: ratio for name, ratio in ratios.items() if not ratio < np.inf}
        return Distances(not_finite, is_rescaled=True)
    return Distances(ratios, shares)


def _ratio(
    values: torch.Tensor, original: torch.Tensor, rounding: Rounding, by_median: bool = False
) -> float:
    found, due = (torch.atleast_2d(each).flatten(0, -2) for each in (values, original))
    ratios = [
        worst_row(found[at].float(), due[at].float(), rounding, by_median) for at in row_blocks(due)
    ]
    return float(np.max(ratios))  # NaN stays
