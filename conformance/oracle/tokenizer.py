"""Judge a tokenizer's report."""

import re
from dataclasses import replace

from conformance.oracle.contract.exchanges import quoted
from conformance.oracle.trace import Breach, Finding, Judged
from conformance.worker.protocol.exchanges import ApiRequest
from conformance.worker.protocol.records import Messages
from conformance.worker.protocol.tokenizer import Spelling, TokenizerReport, TokenizerUse
from conformance.worker.protocol.verdicts import Blame, Cause

_LONGEST_NAMED = 80  # characters of a string at fault


def _broken(problem: str) -> Finding:
    return Finding(problem, cause=Cause.TOKENIZER_CONTRACT, blame=Blame.MODEL)


def judge_round_trips(use: TokenizerUse, texts: dict[str, str]) -> Finding:
    """A text with unknown tokens cannot be decoded to the original, so it is left out."""
    spelt = {name: trip for name, trip in use.texts.items() if not trip.has_unknown}
    for name, trip in spelt.items():
        text = texts[name].strip()  # SentencePiece adds or drops a space at the ends
        calls = {"a round trip": trip.exact}
        if use.keeps_spaces:
            calls["a round trip through a plain decode()"] = trip.plain
        for call, back in calls.items():
            if back.strip() != text:
                was, became = first_differing(text, back.strip())
                problem = f"The {name} text does not survive {call}: {was} comes back as {became}."
                if trip.from_file is None or trip.from_file.strip() != text:
                    return _broken(problem)
                problem += " The model's tokenizer.json alone gives the text back unchanged."
                return replace(_broken(problem), blame=Blame.TRANSFORMERS)
    why = "the vocabulary cannot spell the others"
    return Finding(judged=Judged("the round trips", len(spelt), len(texts), "text", why))


def first_differing(one: str, other: str) -> tuple[str, str]:
    """A few characters of each text, quoted, from just before their first difference."""
    at = max(0, first_difference(one, other) - 2)
    return repr(one[at : at + 14]), repr(other[at : at + 14])


def judge_habits(report: TokenizerReport, messages: Messages) -> Finding:
    """Judge what must hold of any tokenizer, which needs no reference."""
    if (rest := report.rendered_chat) is not None:
        for number, message in enumerate(messages, 1):
            _, found, rest = rest.partition(message["content"])
            if not found:
                return _broken(f"The chat template loses or misplaces message {number}.")
    return _broken(report.broken_habit) if report.broken_habit else Finding()


def judge_ids(ids: dict[str, list[int]], true_ids: dict[str, list[int]]) -> Finding:
    for name in {**true_ids, **ids}:
        got, due = ids.get(name, []), true_ids.get(name, [])
        if got != due:
            at = first_difference(got, due)
            return Finding(
                f"The ids of {name} differ from the reference's from position {at + 1}: "
                f"{got[at : at + 4]} instead of {due[at : at + 4]}.",
                cause=Cause.TOKENIZER_CONTRACT,
            )
    count = sum(map(bool, true_ids.values()))
    return Finding(judged=Judged("the tokenizer", count, len(true_ids), "text"))


def judge_spelling(found: Spelling) -> Finding:
    """Hold an engine's own tokenizer against the checkpoint's, as far as the engine shows it."""

    def differs(what: str, request: ApiRequest | None, expected: str, came: str) -> Finding:
        both = with_its_spaces(f"{came} in place of the checkpoint's {expected}")
        problem = f"The engine's tokenizer {what}: {both}."
        repeat = Breach(request, expected, came) if request else None
        return Finding(problem, cause=Cause.TOKENIZER_CONTRACT, blame=Blame.STACK, breach=repeat)

    text, ids = with_its_spaces(ascii(found.text[:_LONGEST_NAMED])), found.ids
    due = max(found.true_ids, key=lambda each: (each == ids, first_difference(each, ids or [])))
    if ids is not None and ids != due:
        at = first_difference(ids, due)
        what = f"gives {text} other ids from position {at + 1}"
        if ids[1:] == due:
            what = f"adds {'a BOS' if found.bos in (None, ids[0]) else 'a token'} before {text}"
        elif ids == due[1:] and due[0] == found.bos:
            what = f"adds no BOS before {text}"
        return differs(what, found.encoded_by, str(due[at : at + 6]), str(ids[at : at + 6]))
    if found.count not in (None, *map(len, found.true_ids)):
        what = f"makes a prompt of another length of {text}"
        if ids is not None or abs((found.count or 0) - len(due)) == 1:
            what += ", as an added or a missing BOS would"
        return differs(what, found.counted_by, f"{len(due)} tokens", f"{found.count} tokens")
    if found.decoded not in (None, *found.true_texts):
        came, expected = str(found.decoded), found.true_texts[0]
        what = f"decodes the ids of {text} wrongly"
        return differs(what, found.decoded_by, quoted(expected, came), quoted(came, expected))
    return Finding()


def with_its_spaces(quotation: str) -> str:
    """A message is published with single spaces, so those that follow another are escaped."""
    return re.sub("(?<= ) ", r"\\x20", quotation)


def first_difference(one: str | list[int], other: str | list[int]) -> int:
    shared = min(len(one), len(other))
    return next((at for at in range(shared) if one[at] != other[at]), shared)
