"""Dequantise a GGUF file's tensors one at a time, under the names of the checkpoint."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...checkpoints.gguf_header import Header, StoredTensor, read_header
from ...checkpoints.pretrained import load_config
from ...protocol.channel import Countdown
from ...protocol.checkpoints import ModelFiles
from ...protocol.frames import Refusal
from ...runtime.torch_dtypes import DTYPES
from ...streaming.deferred import row_blocks
from ..quantisation.parents import parent_tensors
from .architectures import (
    EMBEDDING,
    HEAD,
    Place,
    architecture_of,
    as_in_checkpoint,
    is_for_images,
    place_of,
    text_config,
    unreadable,
)

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"  # in the checkpoint
_ROPE_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


class Pair(NamedTuple):
    """A tensor of the checkpoint, and what the file holds for it."""

    name: str
    original: torch.Tensor  # mapped, and not yet read
    stored: StoredTensor
    place: Place


def pairs_of(files: ModelFiles, header: Header, config: Any) -> list[Pair]:
    """Every tensor on either side has its partner. Raises Refusal."""
    architecture, originals = architecture_of(config.model_type), parent_tensors(files)
    tensors, pairs = dict(header.tensors), []
    is_tied = HEAD not in tensors
    if is_tied and EMBEDDING in tensors:  # as llama.cpp does
        tensors[HEAD] = tensors[EMBEDDING]
    if config.tie_word_embeddings:
        for name in [name for name in originals if name.endswith(_EMBEDDING)]:
            originals.pop(head := name.removesuffix(_EMBEDDING) + _HEAD, None)
            if not is_tied:  # the head may have more bits than the embedding
                originals[head] = originals[name]
    left = set(header.tensors).difference(_ROPE_TABLES)
    for name, original in originals.items():
        module, _, kind = name.rpartition(".")
        if is_for_images(name) or kind == "inv_freq":  # early checkpoints saved RoPE's table
            continue
        if kind not in ("weight", "bias") or not (place := place_of(module, architecture)):
            raise unreadable(f"the suite does not know where a GGUF file keeps {name}")
        if (stored := tensors.get(key := f"{place.stem}.{kind}")) is None:
            raise _of_another_model(files, f"has no tensor {key} for the checkpoint's {name}")
        stored = stored if place.expert is None else _expert(stored, place.expert)
        if not _fits(stored, original, key):
            shapes = f"{list(stored.shape)}, and the checkpoint's {name} {list(original.shape)}"
            raise _of_another_model(files, f"has a tensor {key} of the shape {shapes}")
        left.discard(key)
        pairs.append(Pair(name, original, stored, place))
    if left:
        raise unreadable(f"the file's tensor {min(left)} is none of the checkpoint's")
    return pairs


def _expert(stored: StoredTensor, index: int) -> StoredTensor:
    one = replace(stored, shape=stored.shape[1:] if index < stored.shape[0] else (0,))
    return replace(one, offset=stored.offset + index * one.bytes)


def _fits(stored: StoredTensor, original: torch.Tensor, key: str) -> bool:
    """The converter drops dimensions of 1, and for Gemma 3 the rows that no token has."""
    found, due = ([size for size in each if size != 1] for each in (stored.shape, original.shape))
    if key in (EMBEDDING, HEAD):
        return len(found) == 2 and found[1:] == due[1:] and found[0] <= due[0]
    return found == due


def _of_another_model(files: ModelFiles, fault: str) -> Refusal:
    return Refusal(
        f"{files.artifact} {fault}. Set `source` to the checkpoint that the file was made from."
    )


def read_pairs(files: ModelFiles) -> Iterator[tuple[Pair, torch.Tensor]]:
    """Each with the file's values, in fp32."""
    config = text_config(load_config(files))
    pairs = pairs_of(files, read_header(Path(str(files.artifact))), config)
    countdown = Countdown("its tensors", sum(pair.stored.count for pair in pairs))
    for pair in pairs:
        values = as_in_checkpoint(dequantised(pair.stored), pair.place, config)
        if values.numel() < pair.original.numel():
            values = torch.cat([values, pair.original[len(values) :].float()])
        yield pair, values.reshape(pair.original.shape)
        countdown.advance(pair.stored.count)


def dequantised(stored: StoredTensor) -> torch.Tensor:
    values = torch.empty(stored.count // stored.shape[-1], stored.shape[-1])
    row_bytes = stored.bytes // len(values)
    with stored.file.open("rb") as stream, np.errstate(all="ignore"):  # NaN is reported later
        stream.seek(stored.offset)
        for rows in (values[block] for block in row_blocks(values)):
            data = np.fromfile(stream, np.uint8, len(rows) * row_bytes).reshape(len(rows), -1)
            rows.copy_(_decoded(data, stored))
    return values.view(stored.shape)


def _decoded(data: Any, stored: StoredTensor) -> torch.Tensor:
    if stored.type.is_float:
        return torch.from_numpy(data).view(DTYPES[stored.type.weights.format])
    try:
        import gguf
    except ImportError:
        raise unreadable(f"{sys.executable} lacks the package gguf (`pip install gguf`)") from None
    kind = gguf.GGMLQuantizationType(stored.type_number)
    return torch.from_numpy(gguf.quants.dequantize(data, kind))
