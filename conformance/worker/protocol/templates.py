"""What a chat template makes of a request, what a server makes of it, and what a reply means."""

from dataclasses import field
from typing import Optional

from .checkpoints import ModelFiles
from .decoding import ForcedPath, Observed
from .exchanges import ApiRequest, Exchange
from .frames import ModelRequest, Request
from .records import Record, Settings
from .truth import Continuations


class ChatPrompt(Record):
    """A prompt's ids, and the text that the checkpoint's tokenizer decodes them to."""

    ids: list[int]
    text: str


class Rendered(Record):
    """The prompts that a request may become, the usual one first.

    There are several where the API leaves a choice, such as what joins the parts of a message.
    """

    prompts: list[ChatPrompt]  # none if the template does not take the request
    by_jinja: list[ChatPrompt] = field(default_factory=list)  # with no transformers around it


class TemplateVariables(ModelRequest[Optional[list[str]]]):
    """The names that the chat template reads, such as `tools`. None if there is no template."""


class Render(ModelRequest[Rendered]):
    """Render the body of a chat request with the stack's tokenizer."""

    body: Settings
    is_today: bool = False  # a template that reads the clock sees a server's date, not a fixed one


class RenderAfresh(Request[list[Rendered]]):
    """Render each body with a tokenizer that no stack has touched."""

    files: ModelFiles
    bodies: list[Settings]


class ShownPrompt(Record):
    """What a server shows of the prompt that it makes of a chat request."""

    answer: Exchange  # of the chat route, whose `usage` counts the prompt's tokens
    prompt: Optional[ChatPrompt] = None
    shown_by: Optional[ApiRequest] = None
    # For a server that shows text, and tokenizes it in a second request:
    text: Optional[str] = None
    tokenized_by: Optional[ApiRequest] = None


class ShowPrompt(ModelRequest[ShownPrompt]):
    """Ask a server for the prompt of a chat request."""

    request: ApiRequest


class ScoredChat(Record):
    """The scores of the first step of a chat reply, and the request that gave them."""

    request: ApiRequest
    step: Observed


class ScoreChat(ModelRequest[Optional[ScoredChat]]):
    """Ask a server's chat route for the first step of the path. None if it gives no scores."""

    request: ApiRequest
    path: ForcedPath


class DefaultSetting(Record):
    """A setting that a server fills in when a request leaves it out."""

    name: str
    value: Optional[float] = None
    source: str = ""  # who tells the value


class FindDefaults(ModelRequest[list[DefaultSetting]]):
    """Find the server's own defaults that change its greedy reply to a chat request."""

    request: ApiRequest


class TrueTurns(ModelRequest[Continuations]):
    """Compute the reference after some prompts, by name, each up to its end token."""

    prompts: dict[str, list[int]]
    most_steps: int


class WrittenCall(Record):
    """A call of a tool, as a model wrote it."""

    name: str
    arguments: Settings


class WrittenReply(Record):
    """A reply, read as the chat template says. Its texts have no whitespace at their ends."""

    thoughts: str = ""
    content: str = ""
    calls: list[WrittenCall] = field(default_factory=list)
    thought_tags: list[str] = field(default_factory=list)


class ReadReply(ModelRequest[Optional[WrittenReply]]):
    """Read a reply to a chat request, with its end token. None if it leaves the template's form."""

    body: Settings
    tokens: list[int]
