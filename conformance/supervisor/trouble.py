"""The ways in which a request to a worker goes wrong."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Trouble(Exception):
    message: str
    log: str = ""
    is_private: bool = field(default=False, kw_only=True)  # it may quote a private prompt

    def __str__(self) -> str:
        return self.message


@dataclass(eq=False)
class Refused(Trouble):
    """The input cannot be worked on; the message has the next step."""

    cause: str = "bad-input"
    blame: str = "environment"


class Raised(Trouble):
    """The model or the stack raised an exception, and the worker lives on."""


@dataclass(eq=False)
class Died(Trouble):
    cause: str = "crash"  # or hang, flood or connection-lost


class Disagreed(Trouble):
    """The ranks of one worker gave different answers."""
