"""How a model is quantised, and its quantised weights."""

from dataclasses import field
from typing import NamedTuple, Optional, TypedDict

from .checkpoints import ModelFiles
from .frames import ModelRequest, Request
from .records import Record

ROW = -1  # a group size: the whole row


class WantedScheme(TypedDict, total=False):
    """An entry of [quantizations]. A key that is left out takes the stack's default."""

    bits: int
    group_size: int
    symmetric: bool
    compute: str
    activations: str
    kv_cache: str


class Rounding(NamedTuple):
    """How a tensor is quantised. Its repr is part of the store's keys."""

    format: str  # int4, int8 and the like, fp4 (e2m1), fp6 (e2m3), fp8 (e4m3) or fp8_e5m2
    group_size: int = ROW
    symmetric: bool = True

    @property
    def bits(self) -> int:
        return int("".join(filter(str.isdigit, self.format.partition("_")[0])))


class InputScale(NamedTuple):
    """The step and the zero point that a checkpoint fixes for one layer's inputs."""

    step: float
    zero: float


class StoredQuantisation(Record):
    """The facts in a quantised checkpoint's files that affect its references."""

    was_misread: bool = False  # an earlier release misread it, so its references are wrong
    input_scales: dict[str, InputScale] = field(default_factory=dict)  # by module
    is_readable: bool = False  # the suite's own reader knows the format of its matrices


class Scheme(Record):
    """How a loaded model is quantised."""

    format: str
    group_size: int
    symmetric: bool
    activations: Optional[Rounding]
    compute: str
    kv_cache: Optional[str]
    head: bool
    matrices: int = 0
    readable: bool = False
    stored_as: Optional[list[str]] = None  # the types of a GGUF file's matrices, commonest first

    def __str__(self) -> str:
        weights = f"{'symmetric' if self.symmetric else 'asymmetric'} {self.format} "
        weights += "by row" if self.group_size == ROW else f"in groups of {self.group_size}"
        parts = [
            f"{self.format} as {' and '.join(self.stored_as)}" if self.stored_as else weights,
            self.activations and f"{self.activations.format} activations",
            self.kv_cache and f"{self.kv_cache} cache",
            f"computed in {self.compute}",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))


class MatrixHeader(Record):
    """The start of a matrix's file. Dequantised fp32 values follow, a row for each output."""

    name: str
    rounding: Rounding
    activations: Optional[Rounding]
    is_embedding: bool
    rows: int
    columns: int


class Dequantise(Request[str]):
    """Write a float copy of the artifact, or else of the checkpoint, and say where it lies."""

    files: ModelFiles
    destination: str


class InspectQuantised(Request[StoredQuantisation]):
    """Read a checkpoint's config and static scales. It need not be quantised."""

    files: ModelFiles


class FixInputScales(ModelRequest[None]):
    """Have a control round and clip these layers' inputs by fixed scales, not by their range."""

    scales: dict[str, InputScale]


class DigestMatrices(ModelRequest[str]):
    """Hash the quantised weights."""


class SaveMatrix(ModelRequest[None]):
    """Dequantise one of a target's matrices, and write it to MATRIX_FILE."""

    index: int


class ImportMatrix(ModelRequest[None]):
    """Put the target's matrix that MATRIX_FILE holds into the reference's model."""


class AdoptedDistances(ModelRequest[dict[str, float]]):
    """For each imported module, its worst row's distance ÷ that of rounding to nearest."""


class RoundWeights(ModelRequest[None]):
    """Round the reference's weights to nearest in a scheme, for a coarse control."""

    scheme: Scheme


class RoundInputs(ModelRequest[None]):
    """Have a control round its linear layers' inputs as a scheme does, but not its weights."""

    scheme: Scheme
