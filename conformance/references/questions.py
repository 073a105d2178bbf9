"""The kinds of reference, and the request that computes each."""

from dataclasses import dataclass
from typing import Any

from conformance import shipped
from conformance.matrix.cells import CellPlan

STEPS = 32  # enough to cross a tile boundary
BEAMS = 3
# A boundary that a config names beyond this costs many CPU minutes, so `lengths` must ask for it.
LONGEST_NAMED_BOUNDARY = 8192


@dataclass(frozen=True)
class Question:
    operation: str
    arguments: dict[str, Any]
    needs_weights: bool = True


def question(kind: str, cell: CellPlan) -> Question:
    inputs = shipped.fixture("prompts")
    match kind:
        case "tokenizer":
            return Question("tokenize", inputs["tokenizer"], needs_weights=False)
        case "decode":
            return Question("true_continuations", {"prompts": inputs["decode"], "steps": STEPS})
        case "chat":
            return Question("true_chat", {"queries": inputs["chat"]["queries"], "steps": STEPS})
        case "long":
            lengths = {"lengths": cell.lengths, "longest_named": LONGEST_NAMED_BOUNDARY}
            text = "\n\n".join([inputs["long"]["text"], *inputs["decode"].values()])
            return Question("true_long_continuations", {"text": text, "steps": STEPS, **lengths})
        case "beam":
            shape = {"prompt_length": 12, "beams": BEAMS, "steps": 16}
            return Question("true_beams", {"prompts": inputs["beam"], **shape})
    raise ValueError(f"unknown kind of reference: {kind}")
