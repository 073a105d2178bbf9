"""Tell from text alone which tokens an engine chose."""

from __future__ import annotations

from typing import Any

from ..tokenizing import text_after
from .base import Engine, choices

_PART_OF_A_CHARACTER = "\ufffd"
_STEPS_BACK = 4  # one token can cover the text of several of the reference's


def _plain(text: str) -> str:
    """Servers differ in what they do with leading space, and with bytes that are no character."""
    return text.replace(_PART_OF_A_CHARACTER, "").lstrip()


class _Speller:
    def __init__(self, engine: Engine, path: dict[str, Any]) -> None:
        self._tokenizer = engine.tokenizer
        self._context = path["prompt"][-8:]
        self._tokens = path["tokens"]

    def with_token(self, step: int, token: int) -> str:
        """The reference's text before the step, and then that token."""
        return _plain(text_after(self._tokenizer, self._context, [*self._tokens[:step], token]))


def aligned(engine: Engine, path: dict[str, Any], text: str, stopped: bool) -> dict[str, Any]:
    """The reference's tokens as far as the text has them, and then the one that departs."""
    tokens, reply, speller = path["tokens"], _plain(text), _Speller(engine, path)

    def result(chosen: list[int], complaint: str | None = None) -> dict[str, Any]:
        return choices(path, chosen, "text", text=text, complaint=complaint)

    so_far = ""
    for step, token in enumerate(tokens):
        if stopped and reply.rstrip() == so_far.rstrip() and token in engine.eos_ids:
            return result(tokens[: step + 1])
        longer = speller.with_token(step, token)
        if token not in engine.eos_ids and (reply.startswith(longer) or reply == longer.rstrip()):
            so_far = longer
            continue
        if reply == so_far and stopped:
            ends = [each for each in path["watched"][step].tolist() if each in engine.eos_ids]
            return result([*tokens[:step], [*ends, -1][0]])
        if token in engine.eos_ids and reply == so_far:
            return result(tokens[: step + 1])
        return result(_departure(speller, path, step, reply, so_far))
    if reply.rstrip() == so_far.rstrip():
        return result(tokens)
    # The last token may be a longer one that begins alike.
    chosen = _departure(speller, path, len(tokens) - 1, reply, so_far)
    return result(chosen, None if chosen[-1] >= 0 else "the reply runs past `max_tokens`")


def _departure(
    speller: _Speller, path: dict[str, Any], step: int, reply: str, agreed: str
) -> list[int]:
    """Ends with the best-ranked token that explains more of the reply; with -1 if none does."""
    tokens, found = path["tokens"], []
    for at in range(max(0, step - _STEPS_BACK), step + 1):
        for rank, token in enumerate(path["watched"][at].tolist()):
            text = speller.with_token(at, token)
            # One that adds no text, such as part of a character, can be neither seen nor denied.
            explains = len(text) > len(agreed) or (at == step and text == agreed)
            if explains and token != tokens[at] and reply.startswith(text):
                found.append((rank, at, token))
                break
    if not found:
        return [*tokens[:step], -1]
    _, at, token = min(found)
    return [*tokens[:at], token]


def token_spelt(engine: Engine, path: dict[str, Any], step: int, text: str, stopped: bool) -> int:
    """The best-ranked token that reads so at this step; -1 if the reference ranks none such."""
    before = (path["prompt"] + path["tokens"][:step])[-8:]
    ranked = path["watched"][step].tolist()
    if stopped and not text:
        return next((token for token in ranked if token in engine.eos_ids), -1)
    for fold in (lambda each: each.replace(_PART_OF_A_CHARACTER, ""), _plain):
        for token in ranked:
            spelt = text_after(engine.tokenizer, before, [token])
            if fold(text) in (fold(spelt), engine.spell([[token]])[0]):
                return int(token)
    return -1
