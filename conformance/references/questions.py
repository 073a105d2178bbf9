"""The kinds of reference that several parts share, and the request that computes each.

A kind that only one check uses has its request in that check's declaration.
"""

from dataclasses import dataclass, replace
from typing import Any

from conformance import shipped
from conformance.catalogue import CHECKS
from conformance.matrix.cells import CellPlan
from conformance.matrix.prompts import Prompt
from conformance.worker.protocol.chat import TrueChat
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.frames import Request
from conformance.worker.protocol.intake import DescribeIntake
from conformance.worker.protocol.media import Medium
from conformance.worker.protocol.quantisation import AdoptedDistances
from conformance.worker.protocol.software import MeasurePerplexity
from conformance.worker.protocol.tokenizer import UseTokenizer
from conformance.worker.protocol.truth import (
    TrueContinuations,
    Truth,
)

STEPS = 32  # enough to cross a tile boundary
PROMPTS = "prompts"  # the shipped prompts, and the lab's own
CONTINUATIONS = ("decode", PROMPTS, "weights")  # these kinds share one request
CHAT = "chat"
DISTANCES = "distances"
IMAGE = "image"
SOFTWARE = "software"  # what a second opinion needs, besides the other checks' references
# Even for a quantised cell, these kinds come from the checkpoint and not from its own weights.
CHECKPOINTS_OWN = ("tokenizer", "weights", SOFTWARE)


@dataclass(frozen=True)
class Question:
    """A request for a reference, with its name in results and whether it is private."""

    request: Request[Any]
    # Not part of the store's key, so that a line of a lab's file may move.
    name: str | None = None
    private: bool = False

    def with_own_medium(self, reply: object) -> object:
        """The reply, whose paths name the lab's file in place of holding its contents."""
        medium = getattr(self.request, "medium", None)
        if medium is None or not isinstance(reply, Truth):
            return reply

        def named(used: Medium | None) -> Medium | None:
            if used is None or used.file is None:  # none, or a seeded one
                return used
            own: Medium = replace(medium, is_resized_by_pillow=used.is_resized_by_pillow)
            return own

        return replace(reply, paths=[replace(p, medium=named(p.medium)) for p in reply.paths])


def questions(kind: str, cell: CellPlan) -> list[Question]:
    """The shipped one, then one for each of the lab's own inputs."""
    if kind == SOFTWARE:
        texts = list(shipped.fixture("prompts")["decode"].values())
        perplexity = [] if cell.model.is_miniature else [Question(MeasurePerplexity(texts))]
        tokenizer = Question(UseTokenizer(ModelFiles(), round_trip_texts()))
        return [tokenizer, Question(DescribeIntake()), *perplexity]
    if kind == IMAGE:
        return [with_an_image()]
    own = (own_question(kind, prompt) for prompt in cell.prompts)
    return [Question(_shipped(kind, cell)), *filter(None, own)]


def first_kinds(kinds: list[str]) -> list[str]:
    """Of a cell's kinds in order: those up to its first verdict on numbers, and their like."""
    first = next((kind for kind in kinds if kind != "tokenizer"), None)
    alike = CONTINUATIONS if first in CONTINUATIONS else (first,)
    return [kind for kind in kinds if kind == "tokenizer" or kind in alike]


def own_question(kind: str, prompt: Prompt) -> Question | None:
    if kind == PROMPTS and prompt.text:
        return continuing(prompt.text, f"prompt {prompt.name}", prompt.private, prompt.medium)
    if kind == CHAT and prompt.messages:
        *earlier, last = prompt.messages
        asked = (earlier, [last["content"]]) if last["role"] == "user" else (prompt.messages, [])
        request = TrueChat(*asked, STEPS, prompt.medium, prompt.tools)
        return Question(request, f"chat {prompt.name}", prompt.private)
    return None


def with_an_image() -> Question:
    """For a model whose other prompts are text alone."""
    text = shipped.fixture("prompts")["decode"]["english"]
    image = Medium("image", through_processor=True)
    return Question(TrueContinuations({"with an image": text}, STEPS, image))


def round_trip_texts() -> dict[str, str]:
    inputs = shipped.fixture("prompts")
    return {**inputs["tokenizer"]["texts"], **inputs["spaced"]}


def continuing(
    text: str, name: str, private: bool = False, medium: Medium | None = None
) -> Question:
    return Question(TrueContinuations({"of the lab": text}, STEPS, medium), name, private)


def _shipped(kind: str, cell: CellPlan) -> Request[Any]:
    inputs = shipped.fixture("prompts")
    if kind in CONTINUATIONS:
        return TrueContinuations(inputs["decode"], STEPS)
    if kind == CHAT:
        return TrueChat([], inputs["chat"]["queries"], STEPS)
    if kind == DISTANCES:
        return AdoptedDistances()
    for check in CHECKS.values():
        if check.reference == kind and check.request:
            return check.request(cell.lengths)
    raise ValueError(f"unknown kind of reference: {kind}")
