"""The kinds of reference, and the request that computes each."""

from dataclasses import dataclass
from typing import Any

from conformance import shipped
from conformance.matrix.cells import CellPlan

STEPS = 32  # enough to cross a tile boundary
BEAMS = 3
# A boundary that a config names beyond this costs many CPU minutes, so `lengths` must ask for it.
LONGEST_NAMED_BOUNDARY = 8192
DISTANCES = "distances"
# Even for a quantised cell, these kinds come from the checkpoint and not from its own weights.
CHECKPOINTS_OWN = ("tokenizer", "weights")


@dataclass(frozen=True)
class Question:
    operation: str
    arguments: dict[str, Any]
    needs_weights: bool = True
    # Not part of the store's key, so that a line of a lab's file may move.
    name: str | None = None
    private: bool = False


def questions(kind: str, cell: CellPlan) -> list[Question]:
    """The shipped one, then one for each of the lab's own inputs."""
    own = []
    for prompt in cell.prompts:
        if kind == "prompts" and prompt.text:
            own.append(continuing(prompt.text, f"prompt {prompt.name}", prompt.private))
        elif kind == "chat" and prompt.messages:
            *earlier, last = prompt.messages
            said = {"earlier": earlier, "queries": [last["content"]], "steps": STEPS}
            own.append(Question("true_chat", said, True, f"chat {prompt.name}", prompt.private))
    return [_shipped(kind, cell), *own]


def continuing(text: str, name: str, private: bool = False) -> Question:
    arguments = {"prompts": {"of the lab": text}, "steps": STEPS}
    return Question("true_continuations", arguments, name=name, private=private)


def _shipped(kind: str, cell: CellPlan) -> Question:
    inputs = shipped.fixture("prompts")
    match kind:
        case "tokenizer":
            return Question("tokenize", inputs["tokenizer"], needs_weights=False)
        case "distances":
            return Question("adopted_distances", {})
        case "decode" | "prompts" | "weights":
            return Question("true_continuations", {"prompts": inputs["decode"], "steps": STEPS})
        case "chat":
            said = {"earlier": [], "queries": inputs["chat"]["queries"], "steps": STEPS}
            return Question("true_chat", said)
        case "long":
            lengths = {"lengths": cell.lengths, "longest_named": LONGEST_NAMED_BOUNDARY}
            text = "\n\n".join([inputs["long"]["text"], *inputs["decode"].values()])
            return Question("true_long_continuations", {"text": text, "steps": STEPS, **lengths})
        case "beam":
            shape = {"prompt_length": 12, "beams": BEAMS, "steps": 16}
            return Question("true_beams", {"prompts": inputs["beam"], **shape})
    raise ValueError(f"unknown kind of reference: {kind}")
