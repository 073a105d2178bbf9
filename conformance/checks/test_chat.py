import pytest

from conformance.oracle.forced import judge_forced
from conformance.oracle.trace import Finding, Observed
from conformance.plugin.cell import Cell


@pytest.mark.conformance_check("chat", reference="chat")
def test_chat(conformance_cell: Cell) -> None:
    """Two turns with history build the reference's prompts, and give its logits and replies."""
    cell = conformance_cell
    reference = cell.reference("chat")
    truth, requests = reference.facts, [path.request() for path in reference.paths]
    chat = cell.run("force_chat", paths=requests, queries=truth["queries"], steps=truth["steps"])

    turns = zip(reference.paths, chat["turns"], chat["replies"], truth["replies"], strict=True)
    for path, turn, reply, true_reply in turns:
        cell.judge(judge_forced(path, Observed.of(turn)), evidence="logits")
        if reply != true_reply:
            problem = f"On {path.name}, the right tokens became {reply!r}, not {true_reply!r}."
            cell.judge(Finding(problem))
    cell.passed(f"{len(requests)} turns match the reference in prompt, logits and reply.")
