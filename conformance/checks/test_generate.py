import pytest

from conformance.oracle.greedy import judge_greedy, judge_stopping
from conformance.plugin.cell import Cell


@pytest.mark.conformance_check("generate", reference="decode")
def test_generate(conformance_cell: Cell) -> None:
    """Free greedy generation leaves the reference's path only at a near-tie, and stops when due."""
    cell = conformance_cell
    reference = cell.reference("decode")
    eos, paths = reference.facts["eos"], reference.paths[:3]

    def generate(prompt: list[int], budget: int, **settings: object) -> list[int]:
        return list(cell.run("generate", prompt=prompt, max_new_tokens=budget, **settings))

    cell.judge(*(judge_greedy(path, eos, generate) for path in paths), evidence="tokens")

    prompt = paths[0].prompt
    short = generate(prompt, 3)
    cell.judge(judge_stopping(prompt, short, 3, eos))
    stop = short[-1]  # a token that is sure to come, where the model's own EOS may not
    cell.judge(judge_stopping(prompt, generate(prompt, 8, eos_token_id=stop), 8, [stop]))
    cell.passed(f"{len(paths)} replies follow the reference; EOS and max_new_tokens are honoured.")
