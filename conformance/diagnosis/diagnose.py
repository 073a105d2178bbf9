"""Turn a worker's error into the outcome of a case: its cause, blame, line and advice."""

import re
from collections.abc import Callable

from conformance.diagnosis import server_logs
from conformance.diagnosis.frames import Frame, before_the_traceback, frames_in
from conformance.diagnosis.rules import Symptoms, rule_for
from conformance.matrix.schema import Target
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.supervisor.errors import (
    ServerDied,
    WorkerDied,
    WorkerError,
    WorkerRaised,
    WorkerRefused,
)
from conformance.worker.protocol.verdicts import Blame, Cause

_DOING = {
    Stage.PROBE: "looking for the device",
    Stage.REFERENCE: "preparing the reference",
    Stage.LOAD: "loading",
    Stage.TOKENIZE: "tokenizing",
    Stage.GENERATE: "generating",
}
_MATCHED_CHARACTERS = 4000
_LAST_WORDS = 1000
_ONLY_RAISES = re.compile(r"Error$|^_?raise|^__[gs]etattr__$")  # helpers that only raise
_ABOUT_A_SERVER = {
    Cause.CRASH: "The server's whole log is in the run's `logs` folder. If that gives no reason, "
    "check the kernel's log, in case the out-of-memory killer ended the server.",
    Cause.HANG: "Check that the server listens on the port that `command` gives it, and that it "
    "stays in the foreground. If it is only slow and silent, raise `timeout`.",
}
Trial = Callable[[], WorkerError | None]  # runs the same model with stock transformers on the CPU


def diagnose(
    error: WorkerError,
    stage: Stage,
    verdict: Verdict,
    device: str = "",
    trial: Trial | None = None,
    is_private: bool = True,
) -> Outcome:
    """`verdict` applies unless the input was refused, which leaves the case undecided.

    `is_private` says that a server's log may quote a private prompt, once the server has started.
    """
    if isinstance(error, WorkerRefused) and error.is_inapplicable:
        return Outcome.does_not_apply(stage, error.message)
    if isinstance(error, WorkerRefused):
        return Outcome(Verdict.ERROR, stage, error.message, error.cause, error.blame)
    if isinstance(error, ServerDied):
        return _diagnose_server(error, stage, verdict, device, is_private)
    frames = frames_in(error.log)
    if isinstance(error, WorkerDied):
        return _diagnose_death(error, stage, verdict, frames)
    stock = "same" if stage is Stage.REFERENCE else _on_stock(error, trial)
    symptoms = Symptoms(
        text=" ".join(error.message[:_MATCHED_CHARACTERS].split()),
        warning=before_the_traceback(error.log),
        frames="\n".join(f"{frame.owner} {frame}" for frame in frames),
        innermost=f"{_owner(frames)} {line_at_fault(frames, None)}",
        stage=stage.value,
        device="cpu" if stage is Stage.REFERENCE else device,
        stock=stock,
    )
    rule = rule_for(symptoms)
    blame = (rule and rule.blame) or _blame(frames, stock)
    return Outcome(
        verdict,
        stage,
        f"{_DOING[stage].capitalize()} raised {error.message}",
        rule.cause if rule else Cause.UNKNOWN,
        blame,
        error.log,
        rule.advice if rule else None,
        line_at_fault(frames, blame),
        raised=error.raised,
    )


def suspect(cause: Cause, target: Target) -> Blame:
    """The blame for a wrong result: not the model or transformers, which the reference ran too."""
    is_bare_device = target.stack == "torch" and target.kind != "cpu"
    return (
        Blame.DEVICE
        if is_bare_device and cause in (Cause.MISMATCH, Cause.NON_FINITE)
        else Blame.STACK
    )


def _diagnose_death(
    death: WorkerDied, stage: Stage, verdict: Verdict, frames: list[Frame]
) -> Outcome:
    hint = "; if it is only slow, raise `timeout`" if death.cause == Cause.HANG else ""
    message = f"{death.message} while {_DOING[stage]}{hint}."
    if death.cause == Cause.CONNECTION_LOST:
        return Outcome(verdict, stage, message, death.cause, Blame.ENVIRONMENT, death.log)
    rule = None
    if death.cause == Cause.CRASH:
        said = re.split(r"Fatal Python error|Windows fatal exception", death.log)[0]
        rule = rule_for(Symptoms(last_words=said[-_LAST_WORDS:]))
    blame = (rule and rule.blame) or (Blame.STACK if _owner(frames) == "stack" else Blame.UNKNOWN)
    cause, advice = (rule.cause, rule.advice) if rule else (death.cause, None)
    return Outcome(
        verdict, stage, message, cause, blame, death.log, advice, line_at_fault(frames, None)
    )


def _diagnose_server(
    death: ServerDied, stage: Stage, verdict: Verdict, device: str, is_private: bool
) -> Outcome:
    log = server_logs.plain(death.log)
    lines = server_logs.telling_lines(log) if death.cause is Cause.CRASH else []
    rules = (
        rule_for(Symptoms(text=line[:_MATCHED_CHARACTERS], last_words=line, device=device))
        for line in lines
    )
    line, rule = next((pair for pair in zip(lines, rules, strict=True) if pair[1]), ("", None))
    message = f"{death.message} while {_DOING[stage]}."
    if lines and (stage is Stage.LOAD or not is_private):
        message += f" Its log says: {line or lines[0]}"
    blame = (rule and rule.blame) or (Blame.UNKNOWN if stage is Stage.LOAD else Blame.STACK)
    cause, advice = (
        (rule.cause, rule.advice) if rule else (death.cause, _ABOUT_A_SERVER[death.cause])
    )
    location = line_at_fault(frames_in(log), None)
    if len(lines) > 1 or (lines and not log.rstrip().endswith(lines[0])):
        log = "\n".join([log.rstrip(), "--- the errors in the server's log ---", *lines])
    return Outcome(verdict, stage, message, cause, blame, log, advice, location)


def _on_stock(error: WorkerError, trial: Trial | None) -> str:
    """How the model fares on stock transformers: `works`, `same` (error), or "" if unknown."""

    def gist(raised: WorkerError) -> str:
        return re.sub(r"\d+", "", raised.message)[:80]

    if trial is None:
        return ""
    if (there := trial()) is None:
        return "works"
    return "same" if isinstance(there, WorkerRaised) and gist(there) == gist(error) else ""


def _owner(frames: list[Frame]) -> str | None:
    """The owner of the innermost frame that belongs to a model, a stack or transformers."""
    owners = (frame.owner for frame in reversed(frames))
    return next((owner for owner in owners if owner not in (None, "torch")), None)


def _blame(frames: list[Frame], stock: str) -> Blame:
    if stock == "works":
        return Blame.STACK
    if any(frame.owner == "model" for frame in frames) and stock == "same":
        return Blame.MODEL
    return Blame(_owner(frames) or "unknown")


def line_at_fault(frames: list[Frame], blame: str | None) -> str | None:
    """The innermost line of the blamed code; else of the code that called torch; else any."""
    if _owner(frames[:-1]) and _ONLY_RAISES.search(frames[-1].function):
        frames = frames[:-1]
    for wanted in ((blame,) if blame else (), ("model", "stack", "transformers")):
        for frame in reversed(frames):
            if frame.owner in wanted:
                return str(frame)
    return str(frames[-1]) if frames else None
