"""What a request is, and the frames that carry it and its reply over the pipe."""

import re
from typing import Any, ClassVar, Generic, Optional, TypeVar

from .records import Record
from .verdicts import Blame, Cause


def in_words(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


Reply = TypeVar("Reply")


class Request(Record, Generic[Reply]):
    """Something that a worker can be asked."""

    by_operation: ClassVar[dict[str, type["Request[Any]"]]] = {}
    operation: ClassVar[str]
    reply_type: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # The name on the pipe, and in the store's keys.
        cls.operation = re.sub(r"(?<=.)([A-Z])", r"_\1", cls.__name__).lower()
        cls.reply_type = vars(cls)["__orig_bases__"][0].__args__[0]
        if not isinstance(cls.reply_type, TypeVar):
            cls.by_operation[cls.operation] = cls

    @property
    def timeouts(self) -> float:
        """How many times the matrix's `timeout` a target may take to answer."""
        return 1


class ModelRequest(Request[Reply]):
    """A request about the loaded model."""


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


class ServerGone(Exception):
    """The server that the worker started has ended or hangs. The worker is then of no more use."""

    def __init__(self, message: str, log: str, cause: Cause) -> None:
        super().__init__(message)
        self.log = log
        self.cause = cause


class Failure(Record):
    """An exception on the pipe. It has a `cause` only if it is a Refusal or a ServerGone."""

    message: str
    traceback: str = ""
    cause: Optional[Cause] = None
    blame: Blame = Blame.ENVIRONMENT
    is_inapplicable: bool = False
    raised: Optional[str] = None  # the name of the exception's type, unless it is a refusal
    server_log: Optional[str] = None  # its end, if the server is gone


class Part(Record):
    """The reply to one of several requests."""

    index: int
    reply: Any


class Answer(Record):
    """A reply on the pipe. Any number of answers with `progress` may precede the final one."""

    result: Any = None
    progress: Optional[str] = None
    failure: Optional[Failure] = None
    part: Optional[Part] = None
    compilations: Any = None  # with the result: the request's `Compilations`, if it generated


NO_NUMPY = 78  # the exit code of a worker that cannot even reply


def lacking(python: str, packages: list[str]) -> str:
    return (
        f"{python} has no {' and no '.join(packages)}: install llm-conformance with its `torch` "
        "extra, or set `python` in the matrix to an environment with torch and transformers."
    )
