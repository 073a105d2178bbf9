"""Each cause in a few plain words, for a heading or the middle of a sentence."""

from conformance.results.case import Attempt, Case, Verdict
from conformance.worker.protocol.verdicts import Cause

CAUSES: dict[str | None, str] = {
    Cause.MISMATCH: "wrong answer",
    Cause.NON_FINITE: "NaN or infinity",
    Cause.FALLBACK: "silent fallback",
    Cause.LEAK: "memory leak",
    Cause.CRASH: "crash",
    Cause.HANG: "no answer in time",
    Cause.FLOOD: "endless output",
    Cause.UNSUPPORTED_DTYPE: "unsupported dtype",
    Cause.UNSUPPORTED_OP: "unsupported operator",
    Cause.HARDCODED_CUDA: "code that needs CUDA",
    Cause.TORCHSCRIPT: "TorchScript error",
    Cause.TOKENIZER_CONTRACT: "faulty tokenizer",
    Cause.MODEL_CODE_VERSION: "model code for another transformers",
    Cause.MISSING_WEIGHTS: "missing weights",
    Cause.OUT_OF_MEMORY: "out of memory",
    Cause.DEVICE_LOST: "device lost",
    Cause.GRAPH_COMPILE: "compiler error",
    Cause.STATIC_SHAPE: "fixed shapes needed",
    Cause.MISSING_LIBRARY: "missing library",
    Cause.VERSION_MISMATCH: "incompatible versions",
    Cause.MODEL_UNAVAILABLE: "model unavailable",
    Cause.BAD_INPUT: "mistake in the matrix",
    Cause.ABSENT: "target absent",
    Cause.UNKNOWN: "unrecognised error",
    Cause.CONNECTION_LOST: "connection lost",
    Cause.UNREACHABLE: "host unreachable",
    Cause.NO_REFERENCE: "no stored reference",
    Cause.RATE_LIMITED: "rate limit reached",
    Cause.SERVER_ERROR: "server error",
    Cause.BAD_REPLY: "unusable reply",
    Cause.INTERMITTENT: "intermittent failure",
    Cause.NO_EVIDENCE: "too little evidence",
    Cause.UNREADABLE_WEIGHTS: "unreadable weights",
    Cause.APPROXIMATION: "undeclared approximation",
    Cause.QUALITY_LOSS: "too much quality lost",
    Cause.MIXED_DEVICES: "tensors on two devices",
    Cause.OUT_OF_DISK: "out of disk space",
    Cause.SOFTWARE_DIFFERS: "software differs",
    Cause.CHAT_TEMPLATE: "wrong chat prompt",
    Cause.TOOL_CALL: "wrong tool call",
    Cause.STOP_IGNORED: "reply stops wrongly",
    Cause.STREAM_DIFFERS: "stream differs from reply",
    Cause.SCHEMA_VIOLATED: "reply breaks its schema",
    Cause.NOT_SUPPORTED: "not supported",
    Cause.ONE_OPINION: "no second opinion",
}
_VERDICTS = {
    Verdict.PASS: "passed",
    Verdict.SKIP: "skipped",
    Verdict.KNOWN: "listed as known",
    Verdict.NOT_RUN: "not run",
    Verdict.ERROR: "undecided",
    Verdict.FAIL: "failed",
}


def cause_in_words(case: Case | Attempt) -> str:
    """A later release's cause is shown as stored. With no cause, the verdict stands in."""
    return CAUSES.get(case.cause) or str(case.cause or _VERDICTS[case.verdict])


def result_in_words(case: Case | Attempt) -> str:
    """Such as `passed`, or `failed (wrong answer)`."""
    return _VERDICTS[case.verdict] + (f" ({cause_in_words(case)})" if case.cause else "")
