"""The ways in which a request to a worker goes wrong."""

from dataclasses import dataclass, field

from conformance.worker.protocol.verdicts import Blame, Cause


@dataclass(eq=False)
class WorkerError(Exception):
    """A request that has no result, with the end of the worker's log."""

    message: str
    log: str = ""
    is_private: bool = field(default=False, kw_only=True)  # it may quote a private prompt
    raised: str | None = field(default=None, kw_only=True)  # the type of the worker's exception

    def __str__(self) -> str:
        return self.message


@dataclass(eq=False)
class WorkerRefused(WorkerError):
    """The worker refused the input; the message gives the next step."""

    cause: Cause = Cause.BAD_INPUT
    blame: Blame = Blame.ENVIRONMENT
    is_inapplicable: bool = False  # the stack cannot do this by design


class WorkerRaised(WorkerError):
    """The model or the stack raised an exception, and the worker lives on."""


@dataclass(eq=False)
class WorkerDied(WorkerError):
    """The worker crashed, hung, flooded its log or was cut off, and is gone."""

    cause: Cause = Cause.CRASH


class ServerDied(WorkerDied):
    """The server that the worker started has crashed or hung. The log is the server's."""


class TakesLong(Exception):
    """The caller asked for a quick answer, and there is none. Nothing has failed: ask again."""


class RanksDisagreed(WorkerError):
    """The ranks of one worker gave different answers."""
