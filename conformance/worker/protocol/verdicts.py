"""The words in which a result gives its cause, its blame and its evidence."""

from .records import StrEnum


class Cause(StrEnum):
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
    QUALITY_LOSS = "quality-loss"
    MIXED_DEVICES = "mixed-devices"
    OUT_OF_DISK = "out-of-disk"
    SOFTWARE_DIFFERS = "software-differs"
    CHAT_TEMPLATE = "chat-template"
    TOOL_CALL = "tool-call"
    STOP_IGNORED = "stop-ignored"
    STREAM_DIFFERS = "stream-differs"
    SCHEMA_VIOLATED = "schema-violated"
    NOT_SUPPORTED = "not-supported"  # of a skip: the server cleanly refused all that was to judge
    ONE_OPINION = "one-opinion"  # of a skipped `software`: there is no other code to compare with


class Blame(StrEnum):
    """Whose code is at fault."""

    MODEL = "model"
    STACK = "stack"
    DEVICE = "device"
    TRANSFORMERS = "transformers"
    ENVIRONMENT = "environment"
    SUITE = "suite"
    FEATURE = "feature"  # the case's `feature`, since the plain target does not fail so
    UNKNOWN = "unknown"


class Evidence(StrEnum):
    """What a numeric verdict rests on, from the strongest to the weakest."""

    LOGITS = "logits"
    COARSE = "coarse"
    TOKENS = "tokens"
    TEXT = "text"
