"""Exercise a tokenizer the way scripts do."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator
from datetime import datetime
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ..checkpoints.pretrained import load_tokenizer
from ..protocol.checkpoints import ModelFiles
from ..protocol.handlers import handles, handles_with_model
from ..protocol.records import Messages
from ..protocol.tokenizer import DecodeIds, Tokenize, TokenizerReport
from .earlier_references import day_of

# Llama's templates write this day where they are given no clock, as under an old transformers.
FIXED_DAY = datetime(2024, 7, 26)
_CHAT = "the chat template"


def has_chat_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def reads_the_clock(tokenizer: Any) -> bool:
    """Whether the chat template writes today's date into the prompt, as Llama 3.2's does."""
    template = getattr(tokenizer, "chat_template", None) or ""
    if isinstance(template, dict):  # named templates, of which a chat uses one of these
        template = template.get("default", "") + template.get("tool_use", "")
    return "strftime_now" in template


@contextlib.contextmanager
def stopped_clock(tokenizer: Any, true_prompt: list[int] | None = None) -> Iterator[None]:
    """Have the chat template see FIXED_DAY, or else the day of the reference's prompt."""
    if not reads_the_clock(tokenizer):
        yield
        return
    render = tokenizer.apply_chat_template

    def dated(*args: Any, **kwargs: Any) -> Any:
        def ids_on(day: datetime) -> list[int]:
            with today_is(day):
                text = render(*args, **{**kwargs, "tokenize": False, "return_dict": False})
            return list(tokenizer(text, add_special_tokens=False)["input_ids"])

        with today_is(day_of(true_prompt, ids_on, FIXED_DAY) if true_prompt else FIXED_DAY):
            return render(*args, **kwargs)

    with mock.patch.object(tokenizer, "apply_chat_template", dated):
        yield


def today_is(day: datetime) -> contextlib.AbstractContextManager[Any]:
    """Patch the clock, since transformers has no argument that gives a template its date."""
    module = sys.modules.get("transformers.utils.chat_template_utils")
    if not hasattr(module, "datetime"):  # 4.44 and older give templates no clock
        return contextlib.nullcontext()
    return mock.patch.object(module, "datetime", SimpleNamespace(now=lambda *_: day))


def takes_images(tokenizer: Any) -> bool:
    """Whether the chat template writes a placeholder for a part of a message that is an image."""
    return bool(re.search(r"""['"]image['"]""", str(getattr(tokenizer, "chat_template", ""))))


def _in_parts(messages: Messages, has_image: bool) -> list[Any]:
    parted: list[Any] = [
        {**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages
    ]
    if has_image:
        next(each for each in parted if each["role"] == "user")["content"].insert(
            0, {"type": "image"}
        )
    return parted


def _needs_parts(tokenizer: Any) -> bool:
    """LLaVA's template drops a message that is a plain string."""
    probe = [{"role": "user", "content": _CHAT}]
    return takes_images(tokenizer) and _CHAT not in tokenizer.apply_chat_template(
        probe, tokenize=False
    )


def chat_prompt(
    tokenizer: Any,
    messages: Messages,
    true_prompt: list[int] | None = None,
    has_image: bool = False,
    tools: list[dict[str, Any]] | None = None,
    **more: Any,  # variables for the template
) -> list[int]:
    more.update({"tools": tools} if tools else {})  # an old transformers has no such argument
    if has_image or _needs_parts(tokenizer):
        messages = _in_parts(messages, has_image)
    with stopped_clock(tokenizer, true_prompt):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **more)
    return [int(token) for token in (ids if isinstance(ids, list) else ids["input_ids"])]


@handles(Tokenize)
def tokenize(
    files: ModelFiles,
    texts: dict[str, str],
    messages: Messages,
    true_ids: dict[str, list[int]] | None = None,
) -> TokenizerReport:
    tokenizer = load_tokenizer(files)
    ids = {f"the {name} text": list(tokenizer(text)["input_ids"]) for name, text in texts.items()}
    ids["the special tokens"] = [tokenizer.bos_token_id, tokenizer.eos_token_id]
    rendered = None
    if has_chat_template(tokenizer):
        ids[_CHAT] = chat_prompt(tokenizer, messages, (true_ids or {}).get(_CHAT))
        rendered = decode_exactly(tokenizer, ids[_CHAT])
    return TokenizerReport(
        ids=ids,
        rendered_chat=rendered,
        broken_habit=_first_broken_habit(tokenizer),
    )


@handles_with_model(DecodeIds)
def decode_ids(loaded: Any, sequences: list[list[int]]) -> list[str]:
    return [decode_exactly(loaded.tokenizer, ids) for ids in sequences]


def text_after(tokenizer: Any, prompt: list[int], tokens: list[int]) -> str:
    """Decoded alone, the first token could lose its leading space."""
    before = decode_exactly(tokenizer, prompt, skip_special_tokens=True)
    whole = decode_exactly(tokenizer, prompt + tokens, skip_special_tokens=True)
    return whole[len(shared_start(before, whole)) :]


def shared_start(text: str, other: str) -> str:
    return os.path.commonprefix([text, other])  # noqa: RUF071


def decode_exactly(tokenizer: Any, ids: list[int], **arguments: Any) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False, **arguments))


def _first_broken_habit(tokenizer: Any) -> str | None:
    habits = {
        "decoding with skip_special_tokens drops EOS": _drops_eos,
        "`tokenizer.pad_token_id = tokenizer.eos_token_id` works": _takes_a_pad_token,
        "a batch is padded on the left and masked": _pads_left,
    }
    if tokenizer.eos_token_id is None:
        return "Scripts expect an EOS token, but the tokenizer has none."
    for habit, holds in habits.items():
        try:
            if not holds(tokenizer):
                return f"Scripts expect that {habit}, but here that is not so."
        except Exception as error:
            traceback.print_exc()  # for the line at fault
            return f"Scripts expect that {habit}, but it raises {type(error).__name__}: {error}"
    return None


def _drops_eos(tokenizer: Any) -> bool:
    ids = tokenizer.encode("Good morning", add_special_tokens=False)
    ended = decode_exactly(tokenizer, [*ids, tokenizer.eos_token_id], skip_special_tokens=True)
    return ended == decode_exactly(tokenizer, ids, skip_special_tokens=True)


def _takes_a_pad_token(tokenizer: Any) -> bool:
    tokenizer.pad_token_id = tokenizer.eos_token_id
    return bool(tokenizer.pad_token_id == tokenizer.eos_token_id)


def _pads_left(tokenizer: Any) -> bool:
    texts = ["Yes", "A rather longer sentence than the first."]
    tokenizer.padding_side = "left"
    batch = tokenizer(texts, padding=True, return_attention_mask=True)
    short, long = (list(tokenizer(text)["input_ids"]) for text in texts)
    padding = len(long) - len(short)
    return list(batch["input_ids"][0]) == [tokenizer.pad_token_id] * padding + short and list(
        batch["attention_mask"][0]
    ) == [0] * padding + [1] * len(short)
