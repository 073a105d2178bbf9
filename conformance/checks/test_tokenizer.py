"""The `tokenizer` check."""

import pytest

from conformance import shipped
from conformance.execution.cell.cell import Cell
from conformance.oracle.tokenizer import judge_habits, judge_ids, judge_round_trips, judge_spelling
from conformance.oracle.trace import Finding, Judged
from conformance.references.questions import round_trip_texts
from conformance.results.case import Stage
from conformance.worker.protocol.checkpoints import ModelFiles
from conformance.worker.protocol.tokenizer import (
    Spell,
    Spelling,
    Tokenize,
    TokenizerReport,
    UseTokenizer,
)

_PLAIN = "The capital of France is"


def _request(lengths: list[int]) -> Tokenize:
    """`ReferenceComputer` fills in the model's files."""
    return Tokenize(ModelFiles(), **shipped.fixture("prompts")["tokenizer"])


@pytest.mark.conformance_check("tokenizer", order=30, reference="tokenizer", request=_request)
def test_tokenizer(conformance_cell: Cell) -> None:
    """Text survives a round trip, special tokens behave, and the ids are the reference's."""
    cell, inputs = conformance_cell, shipped.fixture("prompts")["tokenizer"]
    if cell.is_engine:
        _judge_engines_own(cell)
        return
    report = cell.tokenize(**inputs)
    texts = round_trip_texts()
    use = cell.loaded.ask(UseTokenizer(cell.checkpoint().files, texts), Stage.TOKENIZE)
    cell.judge(judge_round_trips(use, texts), stage=Stage.TOKENIZE)
    cell.judge(judge_habits(report, inputs["messages"]), stage=Stage.TOKENIZE)
    true_ids = cell.reference("tokenizer").reply_as(TokenizerReport).ids
    if report.ids != true_ids:  # the reference's chat template may have used another date
        report = cell.tokenize(**inputs, true_ids=true_ids)
    cell.judge(judge_ids(report.ids, true_ids), stage=Stage.TOKENIZE)
    unknown = [name for name, trip in use.texts.items() if trip.has_unknown]
    summary = f"{len(texts) - len(unknown)} texts survive a round trip, with the reference's ids."
    if unknown:
        summary += f" The vocabulary cannot spell the texts {', '.join(unknown)}."
    cell.passed(summary)


def _judge_engines_own(cell: Cell) -> None:
    """A plain text comes first, so that a fault of every text is not laid on a hard string."""
    cell.load()
    hard = shipped.fixture("hard_strings")
    plain = cell.loaded.ask(Spell([_PLAIN], as_prompt=True), Stage.TOKENIZE)
    if plain.ids is None and plain.count is None:
        cell.does_not_apply("the server neither shows nor counts the tokens of a text")
    cell.judge(judge_spelling(plain), stage=Stage.TOKENIZE)
    judged, due, follows_the_file = 0, 0, False
    for strings in (*([each] for each in hard["starts"]), *hard["groups"].values()):
        found = cell.loaded.ask(Spell(strings), Stage.TOKENIZE)
        if judge_spelling(found).problem:
            cell.judge(judge_spelling(_narrowed(cell, strings, found)), stage=Stage.TOKENIZE)
        judged += len(strings) * (found.ids is not None or found.count is not None)
        due += len(strings)
        follows_the_file |= found.ids not in (None, found.true_ids[0])
    why = "the server gives no count for the others"
    cell.judge(Finding(judged=Judged("the hard strings", judged, due, "string", why)))
    if plain.ids is None:
        cell.leaves_gap("The server shows no token ids, so only their number was compared.")
    elif plain.decoded is None:
        cell.leaves_gap("Only the engine's encoding was judged, and not its decoding.")
    what = "number of tokens" if plain.ids is None else "ids"
    back = "" if plain.decoded is None else ", and are decoded rightly"
    summary = f"{judged} hard strings get the {what} of the checkpoint's tokenizer{back}."
    if follows_the_file:
        summary += " On some, transformers differs from tokenizer.json, which the engine follows."
    cell.passed(summary)


def _narrowed(cell: Cell, strings: list[str], found: Spelling) -> Spelling:
    """Halve the strings for as long as one half shows a fault too."""
    middle = len(strings) // 2
    for half in (strings[:middle], strings[middle:]) if middle else ():
        if judge_spelling(part := cell.loaded.ask(Spell(half), Stage.TOKENIZE)).problem:
            return _narrowed(cell, half, part)
    return found
