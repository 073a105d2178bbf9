"""The reference for `stops`, `stream` and `schema`."""

from __future__ import annotations

import math
import re
from typing import Any

from ..model.limits import max_positions
from ..model.loaded import LoadedModel, as_list
from ..model.tokenizing import (
    chat_prompt,
    decode_exactly,
    decode_ids,
    has_chat_template,
    text_after,
)
from ..protocol.exchanges import CHAT, ApiRequest, Exchange, Send
from ..protocol.frames import Inapplicable
from ..protocol.handlers import handles_with_model
from ..protocol.plain_replies import REPLACEMENT, PlainReplies, PlainReply, Token, TruePlainReplies
from ..protocol.truth import TruePath
from ..reference.truth import Prompt, greedy_paths, why_no_plain_text

_WORD = re.compile("[a-z]{2,}")
_THOUGHTS = re.compile("think|channel|reasoning", re.IGNORECASE)
_ENDED_THOUGHT = re.compile(r"([<\[]/(\w+:)?think[>\]]|<channel\|>)\s*\Z", re.IGNORECASE)
_UNFINISHED = 3  # the most bytes that a character can have before its last


def prompt_ids(tokenizer: Any, request: ApiRequest) -> list[int]:
    if request.route == CHAT:
        return chat_prompt(tokenizer, request.body["messages"], tools=request.body.get("tools"))
    prompt = request.body["prompt"]
    return list(tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt)


@handles_with_model(Send)
def send(loaded: Any, requests: list[ApiRequest], together: bool = False) -> list[Exchange]:
    """For the engines that have no answer of their own."""
    raise Inapplicable("the engine does not say why a reply ends, and takes no stop or schema")


@handles_with_model(TruePlainReplies)
def true_plain_replies(
    loaded: LoadedModel, requests: list[ApiRequest], steps: int, sample_characters: str
) -> PlainReplies:
    if why := why_no_plain_text(loaded):
        return PlainReplies([], why)
    tokenizer, room = loaded.tokenizer, max_positions(loaded) or math.inf
    possible = [each for each in requests if each.route != CHAT or has_chat_template(tokenizer)]
    prompts = {each.name: Prompt(prompt_ids(tokenizer, each)) for each in possible}
    prompts = {name: each for name, each in prompts.items() if len(each.ids) + steps < room}
    if not prompts:
        return PlainReplies([], "the model's context is too short for the requests")
    paths = greedy_paths(loaded, prompts, steps)
    ends = list(dict.fromkeys(loaded.eos_ids + as_list(tokenizer.eos_token_id)))
    asked = [each for each in possible if each.name in prompts]
    replies = [_reply(tokenizer, *pair, ends) for pair in zip(asked, paths)]
    text = "".join(piece for reply in replies for piece in reply.pieces)
    characters = sorted(set(text + sample_characters) - {REPLACEMENT})
    return PlainReplies(
        paths,
        replies=replies,
        end_tokens=list(map(Token, ends, decode_ids(loaded, [[end] for end in ends]))),
        word=_word(loaded),
        split_characters="".join(each for each in characters if _spans_tokens(loaded, each)),
        writes_invalid_text=any(_is_invalid(tokenizer, path) for path in paths),
        may_think=bool(_THOUGHTS.search(str(getattr(tokenizer, "chat_template", "")))),
        can_skip_thought=any(_skips_thought(tokenizer, each) for each in asked),
    )


def _skips_thought(tokenizer: Any, request: ApiRequest) -> bool:
    """An old transformers takes no variables, and needs none for the templates of its time."""
    if request.route != CHAT or "enable_thinking" not in str(tokenizer.chat_template):
        return False
    prompt = chat_prompt(tokenizer, request.body["messages"], enable_thinking=False)
    return bool(_ENDED_THOUGHT.search(decode_exactly(tokenizer, prompt)))


def _reply(tokenizer: Any, request: ApiRequest, path: TruePath, ends: list[int]) -> PlainReply:
    length = next((at for at, token in enumerate(path.tokens) if token in ends), len(path.tokens))
    pieces, so_far = [], ""
    for step in range(length):
        text = text_after(tokenizer, path.prompt, path.tokens[: step + 1])
        is_whole = text.startswith(so_far) and not text.endswith(REPLACEMENT)
        pieces.append(text[len(so_far) :] if is_whole else "")
        so_far += pieces[-1]
    return PlainReply(request, pieces, length < len(path.tokens))


def _is_invalid(tokenizer: Any, path: TruePath) -> bool:
    """A reply that is only cut inside its last character is valid."""
    cuts = (path.tokens[: len(path.tokens) - lost] for lost in range(_UNFINISHED + 1))
    return all(REPLACEMENT in text_after(tokenizer, path.prompt, cut) for cut in cuts)


def _spans_tokens(loaded: LoadedModel, character: str) -> bool:
    ids = loaded.tokenizer.encode(character, add_special_tokens=False)
    whole, *parts = decode_ids(loaded, [ids, *([token] for token in ids)])
    return character in whole and not any(character in part for part in parts)


def _word(loaded: LoadedModel) -> Token | None:
    """One of three letters or more if there is any, so that a stop string fits inside it."""
    shorter = None
    for token in range(len(loaded.tokenizer)):
        text, twice = decode_ids(loaded, [[token], [token, token]])
        if _WORD.fullmatch(text) and twice == 2 * text and len(set(text)) == len(text):
            if len(text) > 2:
                return Token(token, text)
            shorter = shorter or Token(token, text)
    return shorter
