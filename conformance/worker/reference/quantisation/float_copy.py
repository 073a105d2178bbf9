"""Write the weights of a quantised checkpoint or a GGUF file in fp32, for the reference."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from ...checkpoints import damage
from ...checkpoints.config import config_of
from ...checkpoints.gguf_header import is_gguf, read_header
from ...model.earlier_references import was_misread
from ...protocol.channel import Countdown
from ...protocol.checkpoints import ModelFiles
from ...protocol.disk import require_disk
from ...protocol.frames import Refusal
from ...protocol.handlers import handles
from ...protocol.quantisation import Dequantise
from ...protocol.records import Settings
from ...protocol.verdicts import Cause
from ...stacks.quantised_matrices import declared_rounding
from ...streaming.files import save_safetensors
from ..gguf.architectures import HEAD, is_for_images
from ..gguf.tensors import read_pairs
from .formats import READERS, method_of, require_readable
from .packing import Tensors, unknown
from .parents import parent_tensors

_SHARD_BYTES = 256 << 20


@handles(Dequantise)
def dequantise(files: ModelFiles, destination: str) -> str:
    is_file = is_gguf(Path(files.artifact or files.folder))
    if not is_file:
        files = replace(files, folder=files.artifact or files.folder)
        require_readable(settings := config_of(files)["quantization_config"])
        destination += "-read-again" if was_misread(settings) else ""
    done, source = Path(destination).expanduser(), _inner(files)
    if not done.is_dir():
        done.parent.mkdir(parents=True, exist_ok=True)
        for left in done.parent.glob(f"draft-{done.name}-*"):  # by a run that was killed
            shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"draft-{done.name}-", dir=done.parent) as draft:
            (folder := Path(draft, "model")).mkdir()
            (_write_gguf if is_file else _write_checkpoint)(files, folder)
            for pattern in ("*.py", "generation_config.json", "preprocessor_config.json"):
                for file in source.glob(pattern):
                    shutil.copyfile(file, folder / file.name)
            folder.rename(done)
    os.utime(done)
    return str(done)


def _inner(files: ModelFiles) -> Path:
    return Path(files.folder, files.load.get("subfolder", ""))


def _write_checkpoint(files: ModelFiles, folder: Path) -> None:
    config = config_of(files)
    weights, _ = declared_rounding(config)
    del config["quantization_config"]
    size = 32 * sum(file.stat().st_size for file in _sources(files)) // weights.bits
    _write(config, (each[:2] for each in float_tensors(files)), size, folder)


def _write_gguf(files: ModelFiles, folder: Path) -> None:
    """With the checkpoint's config, so that a fault in the file's metadata reaches no truth."""
    config, header = config_of(files), read_header(Path(str(files.artifact)))
    if HEAD in header.tensors:
        for part in (config, config.get("text_config") or {}):
            part["tie_word_embeddings"] = False
    tensors = ((pair.name, values.contiguous()) for pair, values in read_pairs(files))
    for_images = (each for each in parent_tensors(files).items() if is_for_images(each[0]))
    _write(config, itertools.chain(tensors, for_images), 4 * header.size.parameters, folder)


def _write(
    config: Settings, tensors: Iterator[tuple[str, torch.Tensor]], size: int, folder: Path
) -> None:
    require_disk(folder, size, "The checkpoint's float copy", "CONFORMANCE_CACHE")
    places: dict[str, str] = {}
    for number, shard in enumerate(_in_shards(tensors)):
        save_safetensors(shard, folder / (name := f"part-{number}.safetensors"))
        places.update(dict.fromkeys(shard, name))
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.update(dtype="float32", torch_dtype="float32")
    (folder / "config.json").write_text(json.dumps(config))


def _sources(files: ModelFiles) -> list[Path]:
    sources = damage.weight_files(_inner(files), files.load)
    if fault := damage.fault_among(sources):
        raise Refusal(fault, Cause.MODEL_UNAVAILABLE)
    if not sources or sources[0].suffix != ".safetensors":
        method = method_of(config_of(files)["quantization_config"])
        raise unknown(f"{method} into a file that is not safetensors")
    return sources


def float_tensors(files: ModelFiles) -> Iterator[tuple[str, torch.Tensor, bool]]:
    """Each tensor of a quantised checkpoint: its name, its values and whether it was quantised."""
    from safetensors import safe_open

    method = method_of(settings := config_of(files)["quantization_config"])
    opened = [safe_open(file, "pt") for file in _sources(files)]
    holders = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
    read, marks = READERS[method]
    modules = [
        n.removesuffix("." + mark) for n in holders for mark in marks if n.endswith("." + mark)
    ]
    countdown = Countdown("its matrices", len(modules))
    for module in modules:
        own = [name for name in holders if name.startswith(module + ".")]
        tensors = {name[len(module) + 1 :]: holders.pop(name).get_tensor(name) for name in own}
        try:
            matrix = read(module, tensors, settings)
        except KeyError as error:
            raise unknown(f"a variant of {method} in which {module} has no {error}") from None
        yield f"{module}.weight", matrix.contiguous(), True
        if "bias" in tensors:
            yield f"{module}.bias", tensors["bias"], False
        countdown.advance()
    for name, file in holders.items():
        yield name, file.get_tensor(name), False


def _in_shards(tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[Tensors]:
    shard: Tensors = {}
    for name, tensor in tensors:
        shard[name] = tensor
        if sum(each.numel() * each.element_size() for each in shard.values()) > _SHARD_BYTES:
            yield shard
            shard = {}
    yield from filter(None, [shard])
