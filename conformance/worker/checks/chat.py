"""A conversation, through the model's own `chat()` or else its chat template."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from transformers import LogitsProcessorList

from ..model.generation import FORBIDDEN, Forcer, Recorder, force, observed
from ..model.limits import max_positions
from ..model.loaded import LoadedModel, as_list
from ..model.tokenizing import chat_prompt, has_chat_template, stopped_clock, takes_images
from ..protocol.chat import (
    Conversation,
    ForceChat,
    ForceToolChat,
    ObservedChat,
    TrueChat,
    conversation,
)
from ..protocol.decoding import ForcedPath
from ..protocol.handlers import handles_with_model
from ..protocol.media import Medium
from ..protocol.records import Messages, Settings
from ..protocol.truth import TruePath
from ..reference.truth import Prompt, greedy_path, true_path

_MARK = " (changed)"


def _has_own_chat(loaded: LoadedModel) -> bool:
    chat = getattr(loaded.model, "chat", None)
    return callable(chat) and "history" in inspect.signature(chat).parameters


class _OwnChat:
    """Calls `model.chat()`, and intercepts its call of `generate()`.

    Only there is the prompt visible, and only there can our settings override the model's.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self.history: Any = []
        self.prompt: list[int] = []
        self.sequence: list[int] = []
        self.stop_ids: list[int] = []

    def turn(
        self, query: str, processor: Recorder, steps: int, true_prompt: list[int] | None = None
    ) -> str:
        model, tokenizer = self.loaded.model, self.loaded.tokenizer
        generate = model.generate
        self.prompt, self.sequence = [], []

        def stepping_in(*args: Any, **kwargs: Any) -> Any:
            ids = args[0] if args else kwargs.pop("input_ids", kwargs.pop("inputs", None))
            self.prompt = ids[0].tolist()
            self.stop_ids = as_list(kwargs.get("eos_token_id")) + self.loaded.eos_ids
            theirs = kwargs.get("logits_processor") or []
            kwargs.update(
                logits_processor=LogitsProcessorList([processor, *theirs]),
                max_new_tokens=steps,
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
            )
            with mock.patch.object(model, "generate", generate):
                output = self.loaded.stack.generate(model, ids, **kwargs)
            self.sequence = getattr(output, "sequences", output)[0].tolist()
            return output

        clock = stopped_clock(tokenizer, true_prompt)
        with clock, mock.patch.object(model, "generate", stepping_in):
            reply, self.history = model.chat(tokenizer, query, history=self.history)
        return str(reply)


class _EosDelayer(Recorder):
    """Holds back the end of a reply at first, so that there are enough steps to judge."""

    def __init__(self, chat: _OwnChat, steps: int) -> None:
        super().__init__()
        self.chat = chat
        self.least_steps = steps

    def steer(self, step: int, scores: torch.Tensor) -> torch.Tensor:
        if step < self.least_steps:
            special = [*self.chat.stop_ids, *self.chat.loaded.tokenizer.all_special_ids]
            scores[:, [token for token in special if token < scores.shape[-1]]] = FORBIDDEN
        return scores


def _reply_text(loaded: LoadedModel, tokens: list[int]) -> str:
    end = next((at for at, token in enumerate(tokens) if token in loaded.eos_ids), len(tokens))
    return str(loaded.tokenizer.decode(tokens[:end], skip_special_tokens=True))


def _templated(
    loaded: LoadedModel,
    messages: Messages,
    tools: list[Settings] | None,
    medium: Medium | None,
    true_prompt: list[int] | None = None,
) -> list[int]:
    """An image goes with the user's first message."""
    ids = chat_prompt(loaded.tokenizer, messages, true_prompt, medium is not None, tools)
    return loaded.inputs.expanded(ids, medium)


def _ignored(tokenizer: Any, messages: Messages, tools: list[Settings] | None) -> list[str]:
    """The parts of a conversation that can be changed without changing its prompt."""

    def changing(role: str) -> Messages:
        return [{**m, "content": m["content"] + _MARK * (m["role"] == role)} for m in messages]

    def renamed(call: Settings) -> Settings:
        return {**call, "function": {**call["function"], "name": _MARK}}

    calling_others = [
        {**m, "tool_calls": list(map(renamed, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]
    variants = {
        "the tools": (messages, None),
        "the calls of tools": (calling_others, tools),
        "the results of tools": (changing("tool"), tools),
        "the system message": (changing("system"), tools),
    }
    prompt, ignored = chat_prompt(tokenizer, messages, tools=tools), []
    for what, variant in variants.items():
        with contextlib.suppress(Exception):  # a template that refuses the change has noticed it
            if variant != (messages, tools) and prompt == chat_prompt(
                tokenizer, variant[0], tools=variant[1]
            ):
                ignored.append(what)
    return ignored


@handles_with_model(TrueChat)
def true_chat(
    loaded: LoadedModel,
    earlier: Messages,
    queries: list[str],
    steps: int,
    medium: Medium | None = None,
    tools: list[Settings] | None = None,
) -> Conversation:
    paths: list[TruePath] = []
    replies: list[str] = []
    own = _OwnChat(loaded) if _has_own_chat(loaded) else None
    if own is None and not has_chat_template(loaded.tokenizer):
        return Conversation([], "the model has neither a chat() nor a chat template")
    if own:  # each such model has its own form of history, which only it can build
        queries = [turn["content"] for turn in earlier if turn["role"] == "user"] + queries
        earlier, tools = [], None
    first, ignored = conversation(earlier, queries, []), []
    if earlier or tools:
        try:
            ignored = _ignored(loaded.tokenizer, first, tools)
        except Exception as error:  # templates raise on purpose, and their words may quote it
            traceback.print_exc()
            refusal = f"the model's chat template refuses the conversation ({type(error).__name__})"
            return Conversation([], refusal)
    takes_one = not loaded.inputs.kind.has_encoder and takes_images(loaded.tokenizer)
    medium = loaded.inputs.medium_for(first[-1]["content"], medium) if takes_one else None
    for number, query in enumerate(queries or [""], 1):
        name = f"chat turn {number}"
        if own:
            recorder = _EosDelayer(own, steps // 2)
            replies.append(own.turn(query, recorder, steps))
            if not own.sequence:
                return Conversation([], "the model's chat() does not call generate()")
            tokens = own.sequence[len(own.prompt) :]
            paths.append(true_path(loaded, name, Prompt(own.prompt), tokens, recorder.row(0)))
        else:
            prompt = _templated(loaded, conversation(earlier, queries, replies), tools, medium)
            if len(prompt) + steps > (max_positions(loaded) or len(prompt) + steps):
                return Conversation([], "the conversation is longer than the model allows")
            paths.append(greedy_path(loaded, name, Prompt(prompt, medium), steps))
            replies.append(_reply_text(loaded, paths[-1].tokens))
    return Conversation(paths, None, earlier, queries, replies, steps, tools, ignored or None)


@handles_with_model(ForceChat)
def force_chat(
    loaded: LoadedModel,
    paths: list[ForcedPath],
    earlier: Messages,
    queries: list[str],
    replies: list[str],
    steps: int,
) -> ObservedChat:
    return force_tool_chat(loaded, paths, earlier, queries, steps, None)


@handles_with_model(ForceToolChat)
def force_tool_chat(
    loaded: LoadedModel,
    paths: list[ForcedPath],
    earlier: Messages,
    queries: list[str],
    steps: int,
    tools: list[Settings] | None,
) -> ObservedChat:
    """Prompts and history are built here, from this side's own replies."""
    turns, said = [], []
    own = _OwnChat(loaded) if _has_own_chat(loaded) else None
    for query, path in zip(queries or [""], paths):
        if own:
            forcer = Forcer([path.tokens])
            said.append(own.turn(query, forcer, steps, path.prompt))
            scores = forcer.row(0)
            if len(scores) == len(path.tokens) + 1 <= steps:
                scores.pop()  # on MPS, transformers sees EOS a step late and undoes that step
            built = replace(path, prompt=own.prompt)
            turns.append(observed(built, scores, own.sequence, len(own.prompt)))
        else:
            messages = conversation(earlier, queries, said)
            prompt = _templated(loaded, messages, tools, path.medium, path.prompt)
            turns += force(loaded, [replace(path, prompt=prompt)])
            said.append(_reply_text(loaded, turns[-1].tokens))
    return ObservedChat(turns, said)
