"""Find the checkpoint of a live model, and compare the two."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Callable, NamedTuple

import torch

from ...checkpoints import damage, sizes
from ...checkpoints.config import config_of
from ...checkpoints.survey import survey
from ...protocol.checkpoints import ModelFiles, Source
from ...protocol.live import LiveWeights
from ...protocol.records import Settings

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_ADAPTER_CONFIG = "adapter_config.json"
_WHAT_TO_PASS = "Pass source=, the folder or the Hub id of the checkpoint to compare it with."
_MUST_AGREE: dict[str, Callable[[Settings], object]] = {
    "model type": lambda config: (config.get("text_config") or config).get("model_type"),
    "number of layers": sizes.depth,
    "width": sizes.width_of,
    "vocabulary size": sizes.vocabulary_size,
}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes


class Place(NamedTuple):
    """A Hub id or an absolute path, with its revision."""

    name: str
    revision: str | None = None


class Origin(NamedTuple):
    """Where the reference comes from."""

    base: Place
    adapter: Place | None
    is_quantised: bool
    ran_its_code: bool  # the caller has run the code that comes with this very checkpoint


def origin_of(model: Any, source: str | None, revision: str | None, has_tokenizer: bool) -> Origin:
    """Raises ValueError, with what to pass."""
    own = str(getattr(model, "name_or_path", "") or "")
    if source is None and not own:
        raise ValueError(
            "The model was not loaded from a checkpoint, so there is no reference. Save the "
            "unpatched model and its tokenizer with save_pretrained(), and pass that folder as "
            "source=."
        )
    base, adapter = Place(located(own if source is None else source), revision), None
    (found,) = survey([Source(*base, {})])
    if found.problem and (beneath := _base_of_adapter(base)) is not None:
        base, adapter = Place(located(beneath or own)), base
    is_own = bool(own) and base.name == located(own)
    if is_own and not base.revision and not os.path.isabs(base.name):
        base = Place(base.name, getattr(model.config, "_commit_hash", None))  # not in every release
    if adapter or base.revision != revision:
        (found,) = survey([Source(*base, {})])
    if found.problem:
        problem = (
            f"There is no model in {base.name}." if os.path.isabs(base.name) else found.problem
        )
        raise ValueError(problem if "`source`" in problem else f"{problem} {_WHAT_TO_PASS}")
    _require_the_same_model(model.config.to_dict(), config_of(ModelFiles(found.folder)), base.name)
    if os.path.isabs(base.name) and not has_tokenizer:
        _require_a_tokenizer(Path(base.name))
    is_remote = type(model).__module__.startswith("transformers_modules.")
    return Origin(base, adapter, found.dtype == "native", is_own and is_remote)


def located(name: str) -> str:
    """As transformers reads a name: a folder if there is one, and else a Hub id."""
    path = os.path.expanduser(name)
    return name if _HUB_ID.fullmatch(name) and not os.path.exists(path) else os.path.abspath(path)


def _base_of_adapter(place: Place) -> str | None:
    """None if it is no adapter, and empty if it does not name its base model."""
    file = Path(place.name, _ADAPTER_CONFIG)
    if not os.path.isabs(place.name):
        from huggingface_hub import hf_hub_download

        with contextlib.suppress(Exception):  # the survey has said why the Hub has no model
            file = Path(hf_hub_download(place.name, _ADAPTER_CONFIG, revision=place.revision))
    return str(damage.setting(file, "base_model_name_or_path") or "") if file.is_file() else None


def _require_the_same_model(ours: Settings, theirs: Settings, name: str) -> None:
    for what, read in _MUST_AGREE.items():
        if (here := read(ours)) and (there := read(theirs)) and here != there:
            raise ValueError(
                f"{name} is another model: its {what} is {there}, and that of the model in memory "
                f"is {here}. {_WHAT_TO_PASS} If you changed the model's shape on purpose, save "
                "it with save_pretrained(), and pass that folder."
            )


def _require_a_tokenizer(folder: Path) -> None:
    if not (damage.vocabulary_files(folder) or (folder / "tokenizer_config.json").exists()):
        raise ValueError(
            f"{folder} holds no tokenizer. Pass tokenizer=, the folder or the Hub id that has it."
        )


def has_adapter(model: Any) -> bool:
    """One of PEFT's that is not merged into the weights."""
    layers = [module for module in model.modules() if hasattr(module, "base_layer")]
    return any(not getattr(layer, "merged", False) for layer in layers)


def compared_weights(
    model: Any, files: ModelFiles, quantised: set[str]
) -> tuple[LiveWeights, list[str]]:
    """Also the weights that could not be compared. Quantised ones are left to `weights`."""
    equal, changed, others = 0, [], []
    prefix = f"{model.base_model_prefix}."
    with _stored_tensors(files) as stored:
        for name, weight in model.named_parameters():
            if name.rpartition(".")[0] in quantised or ".lora_" in name:
                continue
            plain = name.replace(".base_layer.", ".")
            read = stored.get(plain) or stored.get(plain.removeprefix(prefix))
            theirs = read() if read and _is_plain(weight) and not files.merges_adapter else None
            if theirs is None or theirs.shape != weight.shape or not theirs.is_floating_point():
                others.append(name)
            elif _is_as_loaded(ours := weight.detach().cpu(), theirs := theirs.to(weight.dtype)):
                equal += 1
            elif _is_reordered(ours, theirs):  # by loading or by a fault, which cannot be told
                others.append(name)
            else:
                changed.append(name)
    return LiveWeights(equal, changed, has_adapter(model) and not files.adapter), others


def _is_plain(weight: Any) -> bool:
    """A subclass may hold only this process's shard, and need the others to be read."""
    is_float = weight.is_floating_point() and weight.element_size() in _INTEGERS
    return is_float and type(weight.data) is torch.Tensor and not weight.is_meta


def _is_as_loaded(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Loading may round twice."""
    step = torch.finfo(ours.dtype)
    return bool(ours.equal(theirs) or ours.allclose(theirs, step.eps, step.tiny, equal_nan=True))


def _is_reordered(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    bits = _INTEGERS[ours.element_size()]
    if ours.view(bits).sum(dtype=torch.int64) != theirs.view(bits).sum(dtype=torch.int64):
        return False  # without the cost of sorting
    return ours.flatten().sort().values.equal(theirs.flatten().sort().values)


@contextlib.contextmanager
def _stored_tensors(files: ModelFiles) -> Iterator[dict[str, Callable[[], torch.Tensor]]]:
    """A reader for each tensor, so that only one is in memory at a time."""
    from safetensors import safe_open

    readers: dict[str, Callable[[], torch.Tensor]] = {}
    with contextlib.ExitStack() as opened:
        for file in damage.weight_files(Path(files.folder), files.load):
            if file.suffix == ".safetensors":
                tensors = opened.enter_context(safe_open(str(file), "pt"))
                names = tensors.keys()
                readers.update({name: partial(tensors.get_tensor, name) for name in names})
            else:
                with contextlib.suppress(RuntimeError):  # torch's oldest format cannot be mapped
                    table = torch.load(str(file), "cpu", weights_only=True, mmap=True)
                    readers.update({name: partial(table.get, name) for name in table})
        yield readers
