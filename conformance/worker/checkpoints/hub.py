"""Download a Hub repository's files to this machine."""

from __future__ import annotations

import contextlib
import glob
import os
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants

from ..protocol.channel import Countdown, progress, repeating
from ..protocol.checkpoints import Fetch
from ..protocol.disk import require_disk
from ..protocol.frames import Refusal
from ..protocol.handlers import handles
from ..protocol.records import Settings
from ..protocol.verdicts import Cause
from .first_layers import shards_for

_NEVER_NEEDED = [
    *("*/*", "*.md", "*.pdf", "*.png", "*.jpg", "*.jpeg", "*.gif", "*.mp4", "consolidated*"),
    *("*.pt", "*.pth", "*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.gguf", "*.tflite"),
]
_WEIGHTS = ["*.bin", "*.safetensors"]


@handles(Fetch)
def fetch(
    repository: str,
    revision: str | None,
    weights: bool,
    load: Settings | None = None,
    layers: int | None = None,
) -> str:
    """The folder of the repository's snapshot, with one format of weights or with none."""
    load = load or {}
    inner = PurePosixPath(load.get("subfolder", ""))
    cached = cached_by_transformers(repository, revision, weights, load, layers)
    try:
        if inner.parts:  # the tokenizer and the model's code may lie at the top
            _download(repository, revision, PurePosixPath(), _WEIGHTS)
        size, unwanted = 0, []
        if weights and (layers or not cached):
            folder = _download(repository, revision, inner, _WEIGHTS)
            shards = shards_for(Path(folder, inner), load, layers)
            every = shards_for(Path(folder, inner), load, None) or ()
            unwanted = [glob.escape(name) for name in every if name not in (shards or ())]
            size = _bytes_to_fetch(repository, revision, Path(folder), inner, shards)
            require_disk(constants.HUGGINGFACE_HUB_CACHE, size, repository, "HF_HOME")
        with _reporting_growth(repository, size):
            others = ["*.bin"] if weights else _WEIGHTS
            folder = _download(repository, revision, inner, others + unwanted)
            if weights and not any(Path(folder, inner).glob("*.safetensors")):
                folder = _download(repository, revision, inner, unwanted)
        return folder
    except Refusal:
        raise
    except Exception as error:
        if cached:
            return cached
        raise Refusal(explain(error, repository, revision), Cause.MODEL_UNAVAILABLE) from None


def _bytes_to_fetch(
    repository: str,
    revision: str | None,
    folder: Path,
    inner: PurePosixPath,
    shards: list[str] | None,
) -> int:
    """0 where the Hub does not say."""

    def size(name: str) -> int:
        with contextlib.suppress(Exception):
            url = huggingface_hub.hf_hub_url(repository, str(inner / name), revision=revision)
            return int(huggingface_hub.get_hf_file_metadata(url).size or 0)
        return 0

    if shards:
        return sum(size(name) for name in shards if not (folder / inner / name).exists())
    names = ("model.safetensors", "pytorch_model.bin")
    is_here = any((folder / inner / name).exists() for name in names)
    return 0 if is_here else size(names[0]) or size(names[1])


def cached_by_transformers(
    repository: str,
    revision: str | None,
    weights: bool,
    load: Settings,
    layers: int | None = None,
) -> str | None:
    """transformers fetches only the files it reads, and the Hub's client calls that incomplete."""
    name = PurePosixPath(load.get("subfolder", ""), "config.json")
    config = huggingface_hub.try_to_load_from_cache(repository, str(name), revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    has_weights = any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir())
    has_all_shards = all(
        (folder / name).exists() for name in shards_for(folder, load, layers) or ()
    )
    snapshot = Path(config).parents[len(name.parts) - 1]
    return str(snapshot) if not weights or (has_weights and has_all_shards) else None


def _download(
    repository: str, revision: str | None, inner: PurePosixPath, unwanted: list[str]
) -> str:
    """The files directly in one of the repository's folders."""
    prefix = "".join(glob.escape(part) + "/" for part in inner.parts)
    return huggingface_hub.snapshot_download(
        repository,
        revision=revision,
        allow_patterns=prefix + "*",
        ignore_patterns=[prefix + pattern for pattern in _NEVER_NEEDED + unwanted],
    )


def explain(error: BaseException, repository: str, revision: str | None) -> str:
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    # By name: these classes have moved between modules across huggingface_hub's releases.
    kinds = {type(link).__name__ for link in chain}
    statuses = {getattr(getattr(link, "response", None), "status_code", None) for link in chain}
    if "RevisionNotFoundError" in kinds:
        return f"{repository} has no revision {revision!r}: correct the model's `revision`."
    if "GatedRepoError" in kinds or 403 in statuses:
        return (
            f"{repository} is gated or closed to this machine: ask for access on its Hub page, "
            "then set HF_TOKEN."
        )
    if statuses & {401, 404}:
        return (
            f"{repository} is neither a folder nor a public model on the Hub: correct the "
            "spelling, or set HF_TOKEN if it is private."
        )
    if isinstance(error, OSError) and error.filename:
        return f"{repository} cannot be saved ({error}): make room, or move the cache with HF_HOME."
    return (
        f"{repository} is not in the local cache and the Hub cannot be reached "
        f"({type(chain[-1]).__name__}): go online, or set `source` to a local folder."
    )


def _reporting_growth(repository: str, due: int) -> contextlib.AbstractContextManager[None]:
    """Report the cache folder's size while it grows: the one signal that every release gives."""
    folder = Path(constants.HUGGINGFACE_HUB_CACHE, "models--" + repository.replace("/", "--"))

    def size() -> int:
        total = 0
        for file in folder.glob("blobs/*"):
            with contextlib.suppress(FileNotFoundError):  # renamed on completion
                total += os.stat(file).st_size
        return total

    countdown, reported = Countdown(f"{due / 1e6:,.0f} MB", due), size()

    def look() -> None:
        nonlocal reported
        if (now := size()) > reported:
            progress("" if due else f"{now / 1e6:,.0f} MB so far")
            countdown.advance(now - reported)
            reported = now

    return repeating(look, 0.5)
