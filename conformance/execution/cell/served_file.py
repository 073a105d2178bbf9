"""Find the file that a cell's server serves: the model's `artifact`, or one that it names."""

from dataclasses import dataclass, replace
from pathlib import PurePath

from conformance.execution.cell.loaded_cell import LoadedCell
from conformance.matrix.cells import CellPlan
from conformance.oracle.scheme import differing
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.worker.protocol.artifacts import (
    InspectServedFile,
    NamedFile,
    NameServedFile,
    ServedFile,
)
from conformance.worker.protocol.placement import Placement
from conformance.worker.protocol.verdicts import Blame, Cause

_HOW = "For sharper evidence, name a copy of the served file in `artifact` or `--artifact`."


@dataclass(frozen=True)
class Served:
    """A server's file, or why none was found."""

    path: str = ""
    file: ServedFile | None = None
    why_none: str = "the server does not name its file"
    doubt: str | None = None  # why it may not be the file that the server has loaded

    @property
    def name(self) -> str:
        return PurePath(self.path).name

    @property
    def why_unread(self) -> str | None:
        if self.file is None:
            return self.why_none
        why = self.file.why_unreadable
        return why and f"{self.name} cannot be read: {why}"

    def unreadable(self, why: str) -> "Served":
        return replace(self, file=self.file and replace(self.file, why_unreadable=why))

    def remarks(self, is_quantised: bool) -> list[str]:
        """What a case says of where its truth came from."""
        sentences = [self.doubt] if self.doubt else []
        if not is_quantised:
            return sentences
        if not (why := self.why_unread):
            return [f"The truth was made from the weights of {self.path}.", *sentences]
        advice = "" if self.path else f" {_HOW}"
        return [f"The evidence is coarse, because {why}.{advice}", *sentences]

    def error(self) -> Outcome:
        """For a GGUF file that the suite cannot read."""
        advice = "docs/gguf.md lists the types and architectures that can be read."
        message, cause = f"{self.why_unread}.", Cause.UNREADABLE_WEIGHTS
        return Outcome(Verdict.ERROR, Stage.LOAD, message, cause, Blame.SUITE, advice=advice)

    def placed(self, seen: Placement, plan: CellPlan) -> Placement:
        """What the file says takes the place of what the matrix declares. Raises an Outcome."""
        file, scheme, fallbacks, dtype = self.file, seen.scheme, seen.fallbacks, plan.id.dtype
        if file and (file.scheme or file.float_dtype):
            scheme = file.scheme
            if file.float_dtype not in (None, dtype):
                held = file.float_dtype
                problem = f"{self.name} holds {held}, not {dtype}: declare the dtype `{held}`."
                fallbacks = [problem, *fallbacks]
        elif file and plan.is_quantised and (plan.model.artifact or not scheme):
            raise self.error()  # no control can round as an unknown type does
        return replace(seen, scheme=scheme, fallbacks=fallbacks)


def find_served(plan: CellPlan, loaded: LoadedCell) -> Served:
    """Raises an Outcome, also for a file of another model."""
    if plan.model.adapter:
        return Served(str(plan.model.artifact), why_none="no file is read for a model's adapter")
    named = loaded.ask(NameServedFile(), Stage.LOAD)
    if plan.model.artifact:
        served = _as_declared(_inspected(plan.model.artifact, loaded), named)
    elif named.path and plan.reference.launcher == plan.target.launcher:
        served = _as_named(named.path, named, loaded)
    elif named.name:
        return Served(why_none="the server's file is not on the reference's host")
    else:
        return Served()
    for each in served.file.differences if served.file else ():
        if each.is_structural:
            message = (
                f"{served.name} is a file of another model than {plan.model.source}. "
                f"{differing(each)} Set `source` to the checkpoint that the file was made from."
            )
            raise Outcome(Verdict.ERROR, Stage.LOAD, message, Cause.BAD_INPUT)
    return served


def _inspected(path: str, loaded: LoadedCell) -> Served:
    file = loaded.ask(InspectServedFile(path), Stage.LOAD)
    return Served(path, file, "the server's weights are neither a GGUF file nor a quantised folder")


def _as_declared(served: Served, named: NamedFile) -> Served:
    size = served.file.size if served.file else None
    if not (size and named.size) or size == named.size:
        return served
    doubt = (
        f"The server may have loaded another file: it reports {named.size.bytes:,} bytes of "
        f"weights, and {served.name} has {size.bytes:,}."
    )
    return replace(served, doubt=doubt)


def _as_named(path: str, named: NamedFile, loaded: LoadedCell) -> Served:
    """On a server's own host, the same path may lead to another file."""
    unsure = Served(why_none="this host's file at the server's path may be another one")
    if not (named.runs_here or named.size):
        return unsure
    try:
        served = _inspected(path, loaded)
    except Outcome as outcome:
        if outcome.cause not in (Cause.MODEL_UNAVAILABLE, Cause.BAD_INPUT):
            raise
        return unsure
    size = served.file.size if served.file else None
    is_same = size == named.size if size and named.size else named.runs_here
    return served if is_same else unsure
