"""What a server says of itself."""

from dataclasses import field
from typing import Optional

from .frames import ModelRequest, Request
from .records import Record

UNNAMED = "server"  # the name of a server that is none of those that we know


class ServerFacts(Record):
    """A server's name, version and settings, as far as it tells them."""

    name: str
    version: str = ""
    settings: dict[str, str] = field(default_factory=dict)  # its file among them

    @property
    def versions(self) -> dict[str, str]:
        return {self.name: self.version} if self.version else {}


class ServerSurvey(Record):
    """What `conformance check` must know of a running server in order to write a matrix."""

    url: str
    models: list[str]
    dtype: Optional[str] = None
    dtype_from: str = ""  # words that follow "according to"
    rejects_key: bool = False


class DescribeServer(ModelRequest[ServerFacts]):
    """Ask the server that holds the model what it is."""


class SurveyServer(Request[ServerSurvey]):
    """Find which of the URLs has the API, and what it serves."""

    urls: list[str]
    api_key: Optional[str]
    model: Optional[str]
    artifact: Optional[str]
