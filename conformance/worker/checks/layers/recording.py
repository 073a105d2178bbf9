"""Write what goes into and out of each module to disk, and read it back one tensor at a time."""

from __future__ import annotations

import hashlib
import json
import math
from typing import IO, NamedTuple

import torch

from ...model.loaded import LoadedModel
from ...protocol.decoding import ForcedPath
from ...protocol.handlers import handles_with_model
from ...protocol.watching import RecordActivations, RecordedActivations, Recording
from ...runtime.spool import spool_file
from ..watching import effect_of_watching
from .hooks import ModuleWatcher


class _Place(NamedTuple):
    """Where a tensor lies in the file."""

    offset: int
    dtype: str
    shape: list[int]


class _Pass(NamedTuple):
    """The tensors of one forward pass."""

    step: int
    columns: int
    places: dict[str, _Place]  # by site


class TensorWriter:
    """Writes a recording."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._passes: list[_Pass] = []
        self._offsets: dict[bytes, int] = {}  # by digest: most inputs are some module's output

    def begin_pass(self, step: int, columns: int) -> None:
        self._passes.append(_Pass(step, columns, {}))

    def add(self, site: str, tensor: torch.Tensor) -> None:
        flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        if (digest := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[digest] = self._file.tell()
            self._file.write(data)
        dtype = str(tensor.dtype).replace("torch.", "")
        self._passes[-1].places[site] = _Place(self._offsets[digest], dtype, list(tensor.shape))

    def finish(self) -> Recording:
        index, table = self._file.tell(), json.dumps(self._passes).encode()
        self._file.write(table)
        return Recording(hashlib.sha256(b"".join([*self._offsets, table])).hexdigest(), index)


class TensorReader:
    """Reads a recording."""

    def __init__(self, file: IO[bytes], index: int) -> None:
        self._file = file
        file.seek(index)
        self._passes = [_Pass(*each) for each in json.load(file)]

    def get(self, step: int, site: str, shape: torch.Size, columns: int) -> torch.Tensor | None:
        """The tensor, if there is one of this shape for a pass over so many positions."""
        passes = [each for each in self._passes if each.step == step and site in each.places]
        places = [_Place(*each.places[site]) for each in passes]
        if not places or len(places[0].shape) != len(shape):
            return None
        taken = [each.columns for each in passes]
        for axis in range(len(shape)) if taken != [columns] and sum(taken) >= columns else ():
            # A prefill in chunks, or in a buffer that is longer than the prompt.
            due = [[*shape[:axis], count, *shape[axis + 1 :]] for count in taken]
            if shape[axis] == columns and [place.shape for place in places] == due:
                return torch.cat(list(map(self._read, places)), axis).narrow(axis, 0, columns)
        return self._read(places[-1]) if places[-1].shape == list(shape) else None

    def _read(self, place: _Place) -> torch.Tensor:
        tensor = torch.empty(math.prod(place.shape), dtype=getattr(torch, place.dtype))
        self._file.seek(place.offset)
        self._file.readinto(tensor.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        return tensor.view(place.shape)


class _Recorder(ModuleWatcher):
    """Only reads the model's tensors."""

    writer: TensorWriter

    def begin_pass(self) -> None:
        self.writer.begin_pass(self.step, self.columns)

    def visit(self, site: str, owner: str, tensor: torch.Tensor) -> torch.Tensor:
        self.writer.add(site, tensor)
        return tensor

    def choose(self, site: str, owner: str, scores: torch.Tensor, chosen: torch.Tensor) -> None:
        self.writer.add(site, chosen)


@handles_with_model(RecordActivations)
def record_activations(loaded: LoadedModel, paths: list[ForcedPath]) -> RecordedActivations:
    recorder = _Recorder(loaded, paths)
    with spool_file().open("wb") as spool:
        recorder.writer = TensorWriter(spool)
        effect = effect_of_watching(loaded, [paths], lambda _: recorder.watch())
        return RecordedActivations(recorder.writer.finish(), effect)
