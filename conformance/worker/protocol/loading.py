"""Loading a model, and freeing it."""

from dataclasses import field
from typing import Optional

from .checkpoints import ModelFiles
from .frames import Request
from .live import LiveWeights
from .quantisation import WantedScheme
from .records import Record, Settings, StrEnum
from .replies import EngineKind, ReplyAbilities
from .stacks import StackSpec


class ModelKind(StrEnum):
    """The kind of input that a model takes."""

    TEXT = "text"  # a decoder alone
    ENCODER_DECODER = "encoder-decoder"
    SPEECH = "speech"
    IMAGE = "vision-language"

    @property
    def has_encoder(self) -> bool:
        return self in (ModelKind.ENCODER_DECODER, ModelKind.SPEECH)


class ServerDialect(Record):
    """The fields that the worker sends to a server, so that a script can send the same ones."""

    settings: dict[str, float]
    asking: Settings = field(default_factory=dict)  # for a reply with scores, and no prefix cache
    steering: Settings = field(default_factory=dict)  # makes one step end on a whole character
    is_llama: bool = False  # `asking` is for llama-server's own route
    is_ollama: bool = False


class LoadReport(Record):
    """What a worker says of the model that it has loaded."""

    missing: list[str] = field(default_factory=list)
    parameters: int = 0  # their count, or 0 if the stack hides them
    reports_missing: bool = False
    shows_layers: bool = False
    shows_operators: bool = False
    summary: str = "The model is loaded."
    dialect: Optional[ServerDialect] = None
    kind: ModelKind = ModelKind.TEXT
    takes_batches: bool = True
    engine: Optional[EngineKind] = None  # None for a torch model
    replies: Optional[ReplyAbilities] = None  # None if it gives no token ids, or is a torch model
    gaps: list[str] = field(default_factory=list)  # what an engine cannot show, in whole sentences
    live: Optional[LiveWeights] = None  # of a model that was loaded already


class Load(Request[LoadReport]):
    """Load a model through a stack, in place of any earlier one."""

    files: ModelFiles
    dtype: str
    stack: StackSpec
    scheme: Optional[WantedScheme] = None


class LoadForReference(Request[LoadReport]):
    """Load a model with stock transformers on the CPU, in place of any earlier one."""

    files: ModelFiles
    dtype: str
    streamed_in: Optional[int] = None  # the bytes for activations; the weights then stay on disk


class Unload(Request[None]):
    """Free the model."""


class DeviceMemory(Request[Optional[int]]):
    """Measure the bytes held on the device, if the device keeps a count."""
