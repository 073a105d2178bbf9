"""Every request that a worker takes and every reply that it gives. Both sides import this file.

A request's class names its reply and the module that handles it. The handler is the function
there with the class's name in snake case, and its parameters are the request's fields.

The store's keys hold the names and fields of the requests for references, and its entries hold
their replies, so none of those can be renamed.
"""

import re
from dataclasses import field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Optional, TypedDict, TypeVar

from .runtime.records import Record, Word
from .runtime.records import from_plain as from_plain
from .runtime.records import to_plain as to_plain

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Floats = NDArray[np.floating[Any]]
    Integers = NDArray[np.integer[Any]]
else:  # reading results needs only this file's enums, and should not pay for importing numpy
    Floats = Integers = Any

Settings = dict[str, Any]  # a table whose keys a user, a vendor or a model's config chooses
Messages = list[dict[str, str]]
ROW = -1  # a group size: the whole row


# Enums and numbers that both sides use


class Cause(Word):
    """Why a case is red. docs/results.md explains each."""

    MISMATCH = "mismatch"
    NON_FINITE = "non-finite"
    FALLBACK = "fallback"
    LEAK = "leak"
    CRASH = "crash"
    HANG = "hang"
    FLOOD = "flood"
    UNSUPPORTED_DTYPE = "unsupported-dtype"
    UNSUPPORTED_OP = "unsupported-op"
    HARDCODED_CUDA = "hardcoded-cuda"
    TORCHSCRIPT = "torchscript"
    TOKENIZER_CONTRACT = "tokenizer-contract"
    MODEL_CODE_VERSION = "model-code-version"
    MISSING_WEIGHTS = "missing-weights"
    OUT_OF_MEMORY = "out-of-memory"
    DEVICE_LOST = "device-lost"
    GRAPH_COMPILE = "graph-compile"
    STATIC_SHAPE = "static-shape"
    MISSING_LIBRARY = "missing-library"
    VERSION_MISMATCH = "version-mismatch"
    MODEL_UNAVAILABLE = "model-unavailable"
    BAD_INPUT = "bad-input"
    ABSENT = "absent"
    UNKNOWN = "unknown"
    CONNECTION_LOST = "connection-lost"
    UNREACHABLE = "unreachable"
    NO_REFERENCE = "no-reference"
    RATE_LIMITED = "rate-limited"
    SERVER_ERROR = "server-error"
    BAD_REPLY = "bad-reply"
    INTERMITTENT = "intermittent"
    NO_EVIDENCE = "no-evidence"
    UNREADABLE_WEIGHTS = "unreadable-weights"
    APPROXIMATION = "approximation"
    MIXED_DEVICES = "mixed-devices"
    OUT_OF_DISK = "out-of-disk"


class Blame(Word):
    """Whose code is at fault."""

    MODEL = "model"
    STACK = "stack"
    DEVICE = "device"
    TRANSFORMERS = "transformers"
    ENVIRONMENT = "environment"
    SUITE = "suite"
    UNKNOWN = "unknown"


class Evidence(Word):
    """What a numeric verdict rests on, from the strongest to the weakest."""

    LOGITS = "logits"
    COARSE = "coarse"
    TOKENS = "tokens"
    TEXT = "text"


class Approximation(Word):
    """A way in which an accelerator is less exact by design. A target may declare it."""

    TF32 = "tf32"
    REDUCTIONS = "reduced-precision-reductions"
    DENORMALS = "flushed-denormals"


class ModelKind(Word):
    """What a model reads."""

    TEXT = "text"  # a decoder alone
    ENCODER_DECODER = "encoder-decoder"
    SPEECH = "speech"
    IMAGE = "vision-language"

    @property
    def has_encoder(self) -> bool:
        return self in (ModelKind.ENCODER_DECODER, ModelKind.SPEECH)


class Delivery(Word):
    """A way in which a prompt reaches a model in pieces."""

    SECOND_TURN = "as a second turn on the first turn's cache"
    CHUNKS = "prefilled in chunks"
    CUT_BACK = "with a cache that speculative decoding cuts back"
    COPIED_PREFIX = "on a copy of a shared prefix's cache"
    EMBEDDINGS = "given as inputs_embeds"
    FORWARD = "fed to forward() in pieces, with no mask or positions"


class Traffic(Word):
    """What else a server is doing while it answers."""

    ALONE = "alone"
    CROWD = "among the others"
    SAME_PREFIX = "after a request with the same prefix"
    STREAMED = "streamed"
    AFTER_CANCEL = "after a cancelled request"


# The kinds of device that are known by name. A target may have any other that its torch knows.
DEVICE_KINDS = ("cpu", "cuda", "hpu", "xpu", "npu", "mps", "lazy", "xla", "mlu", "musa", "mtia")

TF32_EPSILON = 2.0**-10
REDUCTION_BLOCK = 32  # the fewest products that a reduced-precision reduction adds in fp32
ROUNDING_OF_EPSILON = 0.21  # the RMS error of rounding once, as a share of the value


class Dtype(NamedTuple):
    """The one declaration of a dtype."""

    torch_name: Optional[str] = None  # None for a quantised one
    spellings: tuple[str, ...] = ()  # others that a matrix may use
    epsilon: float = 0.0  # of a float


DTYPES = {
    "fp32": Dtype("float32", ("float32", "f32", "float"), 2.0**-23),
    "bf16": Dtype("bfloat16", ("bfloat16",), 2.0**-7),
    "fp16": Dtype("float16", ("float16", "f16", "half"), 2.0**-10),
    "int8": Dtype(),
    "int4": Dtype(),
    "fp8": Dtype(None, ("float8", "f8", "float8_e4m3fn")),
    "native": Dtype(),
}
FLOAT_DTYPES = {name: dtype.torch_name for name, dtype in DTYPES.items() if dtype.torch_name}


def fp32_floor(spread: float = 0.0, size: float = 0.0) -> float:
    """The error that fp32 itself may have in logits of this spread and size.

    Size counts because GPT-2's logits lie near -100, where fp32 is coarser.
    """
    return max(1e-4, 5e-5 * spread, 2e-6 * size)


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


# What requests are made of


class ModelFiles(Record):
    """A model, as the machine of the worker that loads it finds it."""

    folder: str = ""  # empty for a miniature that is still to be built from an architecture
    tokenizer: str = ""
    trust_remote_code: bool = False
    auto_class: Optional[str] = None
    load: Settings = field(default_factory=dict)
    artifact: Optional[str] = None
    is_miniature: bool = False
    adapter: Optional[str] = None  # its folder
    merges_adapter: Optional[bool] = None


class Medium(Record):
    """The image or the audio that goes with a prompt: a lab's file, or one drawn from a seed."""

    kind: str  # "image" or "audio"
    seed: int = 0
    file: Optional[str] = field(default=None, repr=False)  # its bytes, in base64
    problem: Optional[str] = None  # why the file is not there, which only some models mind


class OwnStack(Record):
    """The source of a lab's own stack."""

    source: str = field(repr=False)
    file: str
    name: str


class StackSpec(Record):
    """What a worker makes its stack from."""

    name: str = "torch"
    device: str = "cpu"
    options: Settings = field(default_factory=dict)
    package: Optional[str] = None  # the distribution without which the target is absent
    own: Optional[OwnStack] = None
    imports: list[str] = field(default_factory=list)  # modules that bring the device to torch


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

    format: str  # int4, int8 and the like, fp8 (e4m3) or fp8_e5m2
    group_size: int = ROW
    symmetric: bool = True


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

    def __str__(self) -> str:
        parts = [
            f"{'symmetric' if self.symmetric else 'asymmetric'} {self.format} "
            + ("by row" if self.group_size == ROW else f"in groups of {self.group_size}"),
            self.activations and f"{self.activations.format} activations",
            self.kv_cache and f"{self.kv_cache} cache",
            f"computed in {self.compute}",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))


class MatrixValues(Record):
    """One quantised matrix, dequantised, with a row for each output."""

    name: str
    rounding: Rounding
    activations: Optional[Rounding]
    is_embedding: bool
    values: Floats
    first_row: int = 0  # a large one comes in blocks
    rows: Optional[int] = None  # in all of them


class Trace(Record):
    """The scores of a decoding, with a row for each step."""

    logits: Floats  # of the reference's top tokens, in the reference's order
    tail: Floats  # the log-sum-exp of all other tokens
    best: Integers  # this side's own best token
    invalid: Integers  # how many scores are NaN or +inf
    masked: Integers  # how many are -inf, which some models use on purpose

    def __len__(self) -> int:
        return len(self.logits)

    def first(self, steps: int) -> "Trace":
        return replace(self, **{name: values[:steps] for name, values in vars(self).items()})


class RouterChoices(Record):
    """What one router of a mixture of experts chose, with a row for each position."""

    width: int  # the number of experts
    experts: Integers
    margins: Floats


class ForcedPath(Record):
    """What a worker needs in order to follow the reference. It is not told the true scores."""

    prompt: list[int]
    tokens: list[int]
    watched: Integers  # the ids whose scores are kept at each step
    routing: Optional[list[RouterChoices]] = None
    tie_margin: float = 0.0
    medium: Optional[Medium] = None


class TruePath(Record):
    """A prompt, the reference's continuation, and the truth at each step of it."""

    name: str
    prompt: list[int] = field(repr=False)
    tokens: list[int] = field(repr=False)
    watched: Integers = field(repr=False)
    trace: Trace = field(repr=False)
    routing_margins: Optional[Floats] = None  # None for a dense model; NaN where not measured
    routing: Optional[list[RouterChoices]] = field(default=None, repr=False)
    in_one_pass: bool = True
    cache_agrees: bool = True  # whether stock transformers' cached decoding gave the truth
    medium: Optional[Medium] = None


class Sampler(Record):
    """The settings of sampling."""

    temperature: float
    top_k: int  # well below the number of scores recorded, so that ties at the cut are seen
    top_p: float

    def __str__(self) -> str:
        return f"temperature {self.temperature}, top_k {self.top_k} and top_p {self.top_p}"


class Source(Record):
    """A model that the doctor looks for."""

    name: str
    revision: Optional[str]
    load: Settings
    layers: Optional[int] = None


# Replies


class ProbeReport(Record):
    """Whether a target is there, and what it is."""

    versions: dict[str, str] = field(default_factory=dict)
    absent: Optional[str] = None  # the reason
    device_name: Optional[str] = None
    driver: Optional[str] = None


class Packages(Record):
    """What a stack's packages require, and what is installed."""

    asked: dict[str, list[str]]
    installed: dict[str, str]
    python: str


class Software(Record):
    """What a reference or a control depends on, besides its model."""

    torch: str
    transformers: str
    instructions: str  # of the CPU
    tokenizers: str = ""
    imported_code: str = ""  # a digest of the modules on PYTHONPATH that a reference imports
    importable_code: str = ""  # and of all that lie there

    def __str__(self) -> str:
        return f"torch {self.torch}, transformers {self.transformers}, {self.instructions}"


class Cards(Record):
    """The cards that a target may use, as its host numbers them."""

    ids: list[str]
    mask: Optional[str]  # the variable that hides the others from a worker
    has_canary: bool
    is_counted: bool = True  # or only the one in use is known


class ModelSize(Record):
    """How large a model is. All 0 if that is not known."""

    parameters: int = 0
    file_bytes: int = 0
    token_bytes: int = 0  # of activations in fp32, for each token of a sequence


class Memory(Record):
    """The size of a checkpoint, and the bytes that the worker's host has."""

    size: ModelSize
    total: int
    free: int


class FolderReport(Record):
    """What a model's folder holds."""

    digest: str
    borrowed: list[str]  # other repositories whose code it names
    has_tokenizer: bool
    damage: Optional[str]
    quantised_by: Optional[str] = None  # the `quant_method` of its config


class Availability(Record):
    """Whether a model is to be had, and how large it is."""

    problem: Optional[str] = None
    weights_fault: Optional[str] = None
    is_here: bool = False
    size: ModelSize = ModelSize()
    folder: str = ""  # that holds its config, if not its weights
    dtype: Optional[str] = None  # that its config names; `native` if it is quantised


class HostReport(Record):
    """What a host has free, and how fast it computes."""

    memory: int
    hub_disk: int
    operations_per_second: float  # of a product of fp32 matrices
    bytes_per_second: float  # of a matrix times a vector


class ScriptResult(Record):
    """How a script ended."""

    status: Optional[int]  # None if it hangs
    output: str = ""
    errors: str = ""


class ServerDialect(Record):
    """How a server is asked, so that a script can ask alike."""

    settings: dict[str, float]
    asking: Settings = field(default_factory=dict)  # the fields that bring scores
    is_ollama: bool = False


class LoadReport(Record):
    """What a worker says of the model that it has loaded."""

    missing: list[str] = field(default_factory=list)
    parameters: int = 0  # 0 where the stack hides them
    reports_missing: bool = False
    shows_layers: bool = False
    shows_operators: bool = False
    summary: str = "The model is loaded."
    dialect: Optional[ServerDialect] = None
    kind: ModelKind = ModelKind.TEXT
    takes_batches: bool = True


class TensorInfo(Record):
    """Where a weight or a layer's output lies, and in which dtype."""

    name: str
    device: str
    dtype: str
    size: int
    kept_in_fp32: bool = False  # the model declares so
    loaded_in_fp32: bool = False  # the model's own code left it so
    quantisable: bool = False  # a matrix that is no embedding, head or router


class Placement(Record):
    """Where, and in which dtype, a model keeps its weights and computes."""

    fallbacks: list[str]  # what the stack itself shows
    device: str  # where its tensors belong, which for some stacks is the host
    weights: Optional[list[TensorInfo]]  # the float ones; None where the stack hides them
    weights_dtype: str
    outputs: Optional[list[TensorInfo]]
    scheme: Optional[Scheme]
    is_reported: bool = False  # the stack would tell of a fallback, though it shows no tensor
    cpu_operators: list[str] = field(default_factory=list)  # that fell back, as `aten::silu`
    why_unwatched: Optional[str] = None  # so that only a fallback that is told of was seen


class Compilations(Record):
    """The graphs that one generation had compiled."""

    count: int
    tokens: int
    compiling_tokens: Optional[int] = None  # how many of them needed a new graph

    def or_larger(self, earlier: Optional["Compilations"]) -> "Compilations":
        return earlier if earlier and earlier.count >= self.count else self


class Timing(Record):
    """How fast a warm model generated. None is what its stack does not show."""

    tokens_per_second: float  # after the first token, where the time of that is known
    first_token_seconds: Optional[float]
    peak_bytes: Optional[int]


class TokenizerReport(Record):
    """What a tokenizer made of some texts and a conversation."""

    ids: dict[str, list[int]]
    round_trips: dict[str, str]
    rendered_chat: Optional[str]
    broken_habit: Optional[str]


class Observed(Record):
    """What a device did when forced along a path."""

    prompt: list[int]
    tokens: list[int]
    calls: int
    trace: Trace
    is_routing_held: bool = False  # to the reference's choices, wherever they were near a tie
    # The rest is for engines. With weaker evidence, `tokens` are their choices, -1 if unknown.
    evidence: Evidence = Evidence.LOGITS
    is_partial: bool = False
    text: Optional[str] = None
    complaint: Optional[str] = None
    unseen: list[int] = field(default_factory=list)  # steps at which the reply shows nothing
    ended: bool = False  # at an EOS, so that no later step was due


class ObservedChat(Record):
    """What a device did in a conversation."""

    turns: list[Observed]
    replies: list[str]


class ObservedBeam(Record):
    """A beam that beam search returned."""

    observed: Observed
    rank: int
    score: float


class Draws(Record):
    """Sampled tokens and the scores that they were drawn from, by row and then by step."""

    tokens: Integers
    ids: Integers  # of the highest scores, best first
    logits: Floats
    finite: bool
    rounding: float  # the epsilon of the dtype that the sampler works in


class ErrorSums(NamedTuple):
    """Weighted sums over a tensor's elements, which can be pooled. `e` is an error, `y` a truth."""

    elements: int = 0
    signal: float = 0.0  # of y²
    error: float = 0.0  # of e²
    slope: float = 0.0  # of e·y
    scatter: float = 0.0  # of the squares of the slope's terms, for its standard error
    ideal_error: float = 0.0  # of the variance that an ideal kernel has
    ideal_slope: float = 0.0  # of the truth rounded once
    may_be_biased: float = 0.0  # the part of the ideal variance that need not average out
    inexact: int = 0  # elements that must be exact, and are not
    non_finite: int = 0  # elements that are NaN or infinite, and should not be
    worst: float = 0.0  # not a sum: an operator's worst element, or a module's worst row

    def pooled(self, other: "ErrorSums") -> "ErrorSums":
        sums: list[Any] = [ours + theirs for ours, theirs in zip(self, other)]
        return ErrorSums(*sums)._replace(worst=max(self.worst, other.worst))


class WatchEffect(Record):
    """What being watched did to a model."""

    is_lazy: bool  # reading a tensor then ends its graph, so less is fused
    score_change: Optional[float]  # the largest, from an unwatched run; None if not finite
    raised: Optional[str] = None  # by the watched run alone


class OperatorCalls(Record):
    """The calls of one operator on inputs of one shape, and the errors of those judged."""

    name: str
    shapes: str
    dtype: str = ""  # of its result
    epsilon: float = 0.0
    is_product: bool = False
    calls: int = 0
    judged: int = 0
    sums: ErrorSums = ErrorSums()
    module: str = ""  # in which the worst call ran
    why_not: Optional[str] = None  # a call could not be judged


class WatchedOperators(Record):
    """All operators that a model called."""

    operators: list[OperatorCalls]
    effect: WatchEffect


class SavedCall(Record):
    """One call of an operator, whose tensors `torch.save` wrote to the worker's spool."""

    call: str  # as Python, with `x` for its tensors
    output: Optional[int]  # which of several results is judged
    sums: ErrorSums


class Recording(Record):
    """The tensors of a model's modules, which lie in the worker's spool."""

    digest: str
    index: int  # where the table of contents begins


class RecordedActivations(Record):
    """A recording, and what making it did to the model."""

    recording: Recording
    effect: WatchEffect


class TensorErrors(Record):
    """How far one tensor of a module lies from the reference's, in one phase."""

    module: str
    phase: str
    site: str
    sums: ErrorSums


class Replayed(Record):
    """The errors of each tensor that a recording shares with the model that replayed it."""

    errors: list[TensorErrors]  # in order of execution
    modules: int  # how many of that model's ran


class Replays(Record):
    """The errors of a recording, and those of the control on the same inputs."""

    device: Replayed
    control: Optional[Replayed] = None


class Truth(Record):
    """The reference's paths."""

    paths: list[TruePath]
    skip: Optional[str] = None  # why the model has none


class Continuations(Truth):
    """The reference's greedy continuations of some prompts."""

    eos: list[int] = field(default_factory=list)
    rope_switch: Optional[int] = None


class LongContinuations(Truth):
    """Continuations across a model's boundaries."""

    untested: list[int] = field(default_factory=list)


class ShapePaths(Truth):
    """Short continuations of a prompt of each length, and then of the rows of a batch."""

    rows: int = 0  # how many of the last paths are those rows
    beyond: Optional[int] = None  # a length at which a dynamic RoPE changes its frequencies


class Conversation(Truth):
    """The reference's side of a chat, with a path for each turn."""

    earlier: Messages = field(default_factory=list)
    queries: list[str] = field(default_factory=list)
    replies: list[str] = field(default_factory=list)
    steps: int = 0


class BeamTrees(Truth):
    """The reference's beams, and for each prompt the hypotheses that it kept on the way."""

    trees: list[list[list[int]]] = field(default_factory=list)


class Sequence(Record):
    """A prompt with its reply."""

    tokens: list[int]


# Requests

Reply = TypeVar("Reply")


class Request(Record, Generic[Reply]):
    """Something that a worker can be asked."""

    by_operation: ClassVar[dict[str, type["Request[Any]"]]] = {}
    operation: ClassVar[str]
    handler: ClassVar[Optional[str]]  # its module in `worker/`
    reply_type: ClassVar[Any]

    def __init_subclass__(cls, handler: Optional[str] = None) -> None:
        super().__init_subclass__()
        cls.operation, cls.handler = re.sub(r"(?<=.)([A-Z])", r"_\1", cls.__name__).lower(), handler
        cls.reply_type = vars(cls)["__orig_bases__"][0].__args__[0]
        if not isinstance(cls.reply_type, TypeVar):
            cls.by_operation[cls.operation] = cls


class ModelRequest(Request[Reply]):
    """Its handler takes the loaded model first. An engine has a method in the handler's place."""


class Probe(Request[ProbeReport], handler="runtime.environment"):
    """Look for the device. That may acquire a card."""

    stack: StackSpec


class Requirements(Request[Packages], handler="runtime.environment"):
    """Read the packages' metadata, without importing a vendor's."""

    stack: StackSpec


class DescribeEnvironment(Request[Software], handler="runtime.environment"):
    """Import torch and transformers, and describe them."""


class Fingerprint(Request[str], handler="runtime.host"):
    """Give a digest, cheap to make, that changes whenever `Software` could."""


class ResidentBytes(Request[int], handler="runtime.host"):
    """Measure the worker's host memory."""


class MemoryFor(Request[Memory], handler="runtime.host"):
    """Count a checkpoint's parameters, and the memory that this process could be given."""

    files: ModelFiles


class RunScript(Request[ScriptResult], handler="runtime.scripts"):
    """Run a script with the worker's Python and variables."""

    source: str
    variables: dict[str, str]


class BeginFolder(Request[str], handler="runtime.file_transfer"):
    """Make room for a folder in place of the one before, and say where."""

    name: str
    size: int


class ListFolder(Request[dict[str, int]], handler="runtime.file_transfer"):
    """Give the size of each file."""

    folder: str


class ReadFile(Request[Integers], handler="runtime.file_transfer"):
    """Send a piece of a file. With the last piece, the file is deleted."""

    path: str
    offset: int
    size: int


class WriteFile(Request[None], handler="runtime.file_transfer"):
    """Take a piece of a file."""

    path: str
    offset: int
    chunk: Integers


class WarmUp(Request[bool], handler="runtime.forking"):
    """Import torch and transformers, and say whether workers can be forked from this process."""


class Fork(Request[None], handler="runtime.forking"):
    """Have a copy of this process, with these variables, answer until `EndFork`."""

    variables: dict[str, str]


class EndFork(Request[None], handler="runtime.forking"):
    """End that copy. Its parent replies, once the copy and its hold on a card are gone."""


class CountCards(Request[Optional[Cards]], handler="devices.cards"):
    """List the target's cards without acquiring one. None if the target is absent."""

    stack: StackSpec
    wanted: int = 1


class Canary(Request[Optional[str]], handler="devices.cards"):
    """Test the card, and say what is wrong with it."""

    stack: StackSpec


class Fetch(Request[str], handler="model.hub"):
    """Download a Hub repository, and say where it lies."""

    repository: str
    revision: Optional[str]
    weights: bool
    load: Settings = field(default_factory=dict)
    layers: Optional[int] = None  # then only the shards that hold so many blocks


class KeepFirstLayers(Request[str], handler="model.first_layers"):
    """Write a checkpoint of a model's first blocks into `cache`, and say where it lies."""

    folder: str
    load: Settings
    layers: int
    cache: str
    draft: str  # the name of its folder until it is whole


class Dequantise(Request[str], handler="quantisation.float_copy"):
    """Write a float copy of a quantised checkpoint, and say where it lies."""

    files: ModelFiles
    destination: str


class Survey(Request[list[Availability]], handler="model.survey"):
    """Look for models without downloading their weights."""

    sources: list[Source]


class MeasureHost(Request[HostReport], handler="model.survey"):
    """Takes a fraction of a second."""


class InspectFolder(Request[FolderReport], handler="model.contents"):
    """With a `subfolder`, even an empty one, the folder is a model whose config lies there."""

    folder: str
    subfolder: Optional[str]
    weights: bool
    load: Settings


class DigestArtifact(Request[str], handler="model.contents"):
    """Hash an exported file or folder."""

    path: str


class BuildMiniature(Request[None], handler="miniatures.build"):
    """Build from an architecture's defaults, or else from the config and code in `files`."""

    destination: str
    architecture: Optional[str]
    files: ModelFiles
    overrides: Settings
    rule: Settings
    recipes: dict[str, Settings]
    is_wide: bool = False


class SizeMiniature(Request[ModelSize], handler="miniatures.build"):
    """Say how large a miniature would be."""

    miniature: BuildMiniature


class Tokenize(Request[TokenizerReport], handler="model.tokenizing"):
    """`true_ids`, the reference's, serve only to tell which day its chat template saw."""

    files: ModelFiles
    texts: dict[str, str]
    messages: Messages
    true_ids: Optional[dict[str, list[int]]] = None


class Load(Request[LoadReport], handler="model.loading"):
    """Load a model through a stack, in place of the one before."""

    files: ModelFiles
    dtype: str
    stack: StackSpec
    scheme: Optional[WantedScheme] = None


class LoadForReference(Request[LoadReport], handler="model.loading"):
    """Load a model with stock transformers on the CPU, in place of the one before."""

    files: ModelFiles
    dtype: str
    streamed_in: Optional[int] = None  # the bytes for activations; the weights then stay on disk


class Unload(Request[None]):
    """Free the model."""


class DeviceMemory(Request[Optional[int]]):
    """Measure the bytes held on the device, where it keeps a count."""


class ObservePlacement(ModelRequest[Placement], handler="devices.placement"):
    """Generate two tokens, and see where that happens."""


class TakeCompilations(ModelRequest[Optional[Compilations]], handler="devices.compilations"):
    """Of the generations since this was last asked, tell of the one that compiled most."""


class TakeTiming(ModelRequest[Optional[Timing]], handler="measure.stopwatch"):
    """Sum up the free generations since this was last asked."""


class Spell(ModelRequest[list[str]], handler="model.tokenizing"):
    """Decode each sequence of ids."""

    sequences: list[list[int]]


class Force(ModelRequest[list[Observed]], handler="model.generation"):
    """Decode along the paths, all of one number of steps, as one batch."""

    paths: list[ForcedPath]


class ForceInPieces(ModelRequest[list[Observed]], handler="model.pieces"):
    """Decode along the paths, whose prompts arrive in that way."""

    paths: list[ForcedPath]
    delivery: Delivery


class TryPieces(ModelRequest[Optional[str]], handler="model.pieces"):
    """Say what goes wrong when the reference's own model gets these prompts in that way."""

    prompts: list[list[int]]
    tokens: list[list[int]]
    delivery: Delivery


class ForceInTraffic(ModelRequest[list[Observed]]):
    """Have a server decode along the paths, several tokens a request."""

    paths: list[ForcedPath]
    traffic: Traffic


class Generate(ModelRequest[list[int]], handler="model.generation"):
    """Generate greedily with nothing of ours in the loop; the reply begins with the prompt."""

    prompt: list[int]
    max_new_tokens: int
    eos_token_id: Optional[int] = None
    medium: Optional[Medium] = None
    begun: int = 0  # how many of the prompt's last tokens are the reply's first


class Complete(ModelRequest[str], handler="reference.truth"):
    """Continue a text greedily."""

    text: str
    max_new_tokens: int


class ForceChat(ModelRequest[ObservedChat], handler="model.chat"):
    """Hold the reference's conversation. Only an engine, which is not forced, reads `replies`."""

    paths: list[ForcedPath]
    earlier: Messages
    queries: list[str]
    replies: list[str]
    steps: int


class ForceBeams(ModelRequest[list[Optional[ObservedBeam]]], handler="model.beams"):
    """Search beams within the reference's trees. None stands for a path that was not returned."""

    paths: list[ForcedPath]
    trees: list[list[list[int]]]


class Sample(ModelRequest[Draws], handler="model.sampling"):
    """Sample some rows from one prompt."""

    text: str
    rows: int
    steps: int
    seed: int
    sampler: Sampler


class Follow(ModelRequest[Observed]):
    """Have an engine continue the path's prompt freely, and read its choices from the reply."""

    path: ForcedPath


class TextOf(ModelRequest[str]):
    """Ask an engine for the text that its tokenizer turns into these ids."""

    prompt: list[int]


class DigestMatrices(ModelRequest[str], handler="quantisation.schemes"):
    """Hash the quantised weights."""


class ReadMatrix(ModelRequest[MatrixValues], handler="quantisation.schemes"):
    """Dequantise one matrix, and send a block of its rows."""

    index: int
    first_row: int = 0


class ImportMatrix(ModelRequest[None], handler="quantisation.import_weights"):
    """Put one of a target's matrices into the reference's model."""

    matrix: MatrixValues


class AdoptedDistances(ModelRequest[dict[str, float]], handler="quantisation.import_weights"):
    """For each imported module, its worst row's distance ÷ that of rounding to nearest."""


class RoundWeights(ModelRequest[None], handler="quantisation.simulate_quantisation"):
    """Round the reference's weights to nearest in a scheme, for a coarse control."""

    scheme: Scheme


class RoundInputs(ModelRequest[None], handler="quantisation.simulate_quantisation"):
    """Have a control round its linear layers' inputs as a scheme does, and leave its weights."""

    scheme: Scheme


class Approximate(ModelRequest[None], handler="reference.approximations"):
    """Have a control compute as inexactly as its target declares."""

    approximations: list[Approximation]


class TrueContinuations(ModelRequest[Continuations], handler="reference.truth"):
    """Compute the reference for some texts, by name."""

    prompts: dict[str, str]
    steps: int
    medium: Optional[Medium] = None


class TrueShapes(ModelRequest[ShapePaths], handler="reference.boundaries"):
    """Compute it after the first tokens of a text, and after `rows` short pieces of it."""

    text: str
    lengths: list[int]
    rows: int
    steps: int


class TrueAfter(ModelRequest[Truth], handler="reference.truth"):
    """Compute the reference for some lists of ids, by name."""

    prompts: dict[str, list[int]]
    steps: int


class TrueLongContinuations(ModelRequest[LongContinuations], handler="reference.boundaries"):
    """Compute it across `lengths`, and across the config's boundaries up to `longest_named`."""

    text: str
    lengths: list[int]
    longest_named: int
    steps: int


class TrueChat(ModelRequest[Conversation], handler="model.chat"):
    """Compute the reference for a conversation."""

    earlier: Messages
    queries: list[str]
    steps: int
    medium: Optional[Medium] = None


class TrueBeams(ModelRequest[BeamTrees], handler="model.beams"):
    """Compute the reference for a beam search."""

    prompts: dict[str, str]
    prompt_length: int
    beams: int
    steps: int


class TryOut(ModelRequest[Sequence], handler="reference.truth"):
    """Generate three tokens, to see whether the model can at all."""


class Together(ModelRequest[None], handler="reference.together"):
    """Answer several requests in shared passes. Each reply is sent as a `Part` once it is there."""

    calls: list["Call"]


class Control(ModelRequest[list[Trace]], handler="reference.truth"):
    """Repeat the reference's computation with a model that rounds as the cell does."""

    paths: list[TruePath]
    kv_cache: Optional[str] = None


class PathThrough(ModelRequest[ForcedPath], handler="measure.watching"):
    """Take a prompt and the tokens after it from a text, so that no reference is needed."""

    text: str
    length: int
    steps: int


class WatchOperators(ModelRequest[WatchedOperators], handler="measure.operators.calls"):
    """Decode each batch, and compute a sample of the operators' calls again in fp64."""

    batches: list[list[ForcedPath]]
    approximations: list[Approximation]


class SaveCall(ModelRequest[Optional[SavedCall]], handler="measure.operators.saving"):
    """Decode again, and save the worst call of one operator on inputs of one shape."""

    batches: list[list[ForcedPath]]
    approximations: list[Approximation]
    name: str
    shapes: str


class RecordActivations(ModelRequest[RecordedActivations], handler="measure.recording"):
    """Decode along the paths as one batch, and write each module's tensors to the spool."""

    paths: list[ForcedPath]


class ReplayActivations(ModelRequest[Replayed], handler="measure.replay"):
    """Feed each module the recorded inputs.

    The reference does it first, and measures the recorded outputs against its own. A control then
    measures its own against the reference's.
    """

    paths: list[ForcedPath]
    recording: Recording
    epsilon: float  # of the recorded model's arithmetic
    is_control: bool = False
    kv_cache: Optional[str] = None


class ReadSpool(Request[Integers], handler="runtime.spool"):
    """Send a piece of the worker's file of tensors."""

    offset: int
    size: int


class WriteSpool(Request[None], handler="runtime.spool"):
    """Take a piece of that file."""

    offset: int
    chunk: Integers


class AnnounceModules(ModelRequest[None], handler="measure.modules"):
    """From now on, log the name of each module as it runs."""


# The frames that carry them


class Call(Record):
    """A request on the pipe."""

    operation: str
    arguments: Any
    timeout: float


class Refusal(Exception):
    """Input that cannot be worked on. The message is one sentence with the next step."""

    def __init__(
        self, message: str, cause: Cause = Cause.BAD_INPUT, blame: Blame = Blame.ENVIRONMENT
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.blame = blame


class Inapplicable(Refusal):
    """What a stack cannot do by design, which makes the case a skip. The message is the reason."""


class Failure(Record):
    """An exception on the pipe: a refusal if it has a cause."""

    message: str
    traceback: str = ""
    cause: Optional[Cause] = None
    blame: Blame = Blame.ENVIRONMENT
    is_inapplicable: bool = False


class Part(Record):
    """The reply to one of several requests."""

    index: int
    reply: Any


class Answer(Record):
    """A reply on the pipe. Any number with `progress` may come before the last."""

    result: Any = None
    progress: Optional[str] = None
    failure: Optional[Failure] = None
    part: Optional[Part] = None


NO_NUMPY = 78  # the exit code of a worker that cannot even reply


def lacking(python: str, packages: list[str]) -> str:
    return (
        f"{python} has no {' and no '.join(packages)}: install llm-conformance with its `torch` "
        "extra, or set `python` in the matrix to an environment with torch and transformers."
    )
