"""The file or folder that a server serves, from whose weights its truth is made."""

from dataclasses import field
from typing import NamedTuple, Optional

from .checkpoints import ModelFiles
from .frames import ModelRequest, Request
from .quantisation import InputScale, Scheme
from .records import Record


class WeightsSize(NamedTuple):
    """What llama-server tells of its file, and what a GGUF header gives."""

    parameters: int
    bytes: int


class NamedFile(Record):
    """The file that a server says it has loaded."""

    name: Optional[str] = None  # as the server spells it
    path: Optional[str] = None  # what that name leads to on the worker's host, if anything
    size: Optional[WeightsSize] = None
    runs_here: bool = False  # the server's own process was seen to have that very path


class Difference(Record):
    """A setting that the served file and the checkpoint's config disagree on."""

    key: str  # in the file
    found: str
    setting: str  # in the config
    due: str
    is_structural: bool = False  # the weights cannot be those of the checkpoint


class ServedFile(Record):
    """What a GGUF file's header, or a quantised folder's config, says."""

    scheme: Optional[Scheme]  # None if its matrices are floats, or of an unknown type
    float_dtype: Optional[str] = None
    size: Optional[WeightsSize] = None
    is_gguf: bool = False
    settings: int = 0  # how many were compared
    differences: list[Difference] = field(default_factory=list)
    input_scales: dict[str, InputScale] = field(default_factory=dict)
    why_unreadable: Optional[str] = None


class Distances(Record):
    """For each tensor, its worst row's distance from the checkpoint ÷ that of rounding."""

    ratios: dict[str, float]
    # For matrices that a quantiser such as GPTQ may have moved: their error ÷ their own size.
    shares: dict[str, float] = field(default_factory=dict)
    is_rescaled: bool = False  # scales were moved between tensors, so that none has a ratio


class NameServedFile(ModelRequest[NamedFile]):
    """Ask the server."""


class InspectServedFile(ModelRequest[Optional[ServedFile]]):
    """Hold it against the checkpoint's config. None if it is neither GGUF nor quantised."""

    path: str


class MeasureArtifact(Request[Distances]):
    """Compare the artifact's weights with the checkpoint's, a tensor at a time."""

    files: ModelFiles


class RoundInputsAsGgml(ModelRequest[None]):
    """Have a control round each product's input as the type of its matrix in this file asks."""

    path: str
