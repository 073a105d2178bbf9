"""What a case records of a server's answers: the request that failed, and those it refused."""

from pydantic import BaseModel, ConfigDict


class RequestToRepeat(BaseModel):
    """One request that shows a failure, as a line for a POSIX shell."""

    model_config = ConfigDict(frozen=True)

    start: str | None = None  # the command that starts the server, unless it was running already
    variables: dict[str, str] = {}  # those that the commands use, and what to set each to
    curl: str
    expected: str
    came: str
    further: list["RequestToRepeat"] = []  # for the other faults that the message names

    @property
    def parts(self) -> list[tuple[str, str]]:
        """Each part under its heading, in the order in which a reader needs them."""
        found = [(f"set {name} to", meaning) for name, meaning in self.variables.items()]
        found += [("start the server", self.start)] if self.start else []
        for each in (self, *self.further):
            found += [("request", each.curl), ("expected", each.expected), ("came", each.came)]
        return found

    def indented(self, spaces: int) -> str:
        return "\n".join(f"{' ' * spaces}{heading}: {text}" for heading, text in self.parts)

    def __str__(self) -> str:
        return self.indented(0)


class Unsupported(BaseModel):
    """A part of the API that a server refused cleanly, with a 4xx or a 501."""

    model_config = ConfigDict(frozen=True)

    what: str  # a few words for a table, such as "stop strings"
    reason: str  # what the server said
