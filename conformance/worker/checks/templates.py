"""Render a chat request, in the form that OpenAI's clients send, with the checkpoint's template."""

from __future__ import annotations

import contextlib
import json
from datetime import datetime, timedelta
from functools import cache, partial
from typing import Any, Callable

from ..checkpoints.pretrained import load_tokenizer
from ..model.tokenizing import (
    FIXED_DAY,
    decode_exactly,
    has_chat_template,
    reads_the_clock,
    today_is,
)
from ..protocol.checkpoints import ModelFiles
from ..protocol.handlers import handles, handles_with_model
from ..protocol.records import Messages, Settings
from ..protocol.templates import ChatPrompt, Render, RenderAfresh, Rendered, TemplateVariables
from .round_trips import from_file_alone

_JOINERS = ("\n", "", " ")  # of a message's parts: servers differ, and the API does not say


@handles_with_model(TemplateVariables)
def template_variables(loaded: Any) -> list[str] | None:
    import jinja2  # which torch requires

    if not has_chat_template(loaded.tokenizer):
        return None
    words = jinja2.Environment().lex(template_text(loaded.tokenizer, has_tools=True))
    code = [(kind, word) for _, kind, word in words if kind != "whitespace"]
    pairs = zip(code, code[1:])
    return sorted({word for (_, before), (kind, word) in pairs if kind == "name" and before != "."})


@handles_with_model(Render)
def render(loaded: Any, body: Settings, is_today: bool = False) -> Rendered:
    tokenizer = loaded.tokenizer
    if not (is_today and (reads_the_clock(tokenizer) or takes_a_date(tokenizer))):
        return _rendered(tokenizer, body, FIXED_DAY)
    today = datetime.now().replace(hour=0, minute=0, second=0)
    usual = _rendered(tokenizer, body, today)
    if _rendered(tokenizer, body, today + timedelta(hours=13, minutes=1)) != usual:
        return Rendered([])  # it writes the time of day
    prompts = list(usual.prompts)
    for day in (today + timedelta(days) for days in (0, -1, 1)):  # for any time zone
        told = {"date_string": f"{day:%d %b %Y}", **(body.get("chat_template_kwargs") or {})}
        dated = _rendered(tokenizer, {**body, "chat_template_kwargs": told}, day)
        prompts += [each for each in dated.prompts if each not in prompts]
    return Rendered(prompts, usual.by_jinja)


def takes_a_date(tokenizer: Any) -> bool:
    """Llama 3.1's template has a variable for it, which llama-server fills in."""
    return "date_string" in str(getattr(tokenizer, "chat_template", None))


@handles(RenderAfresh)
def render_afresh(files: ModelFiles, bodies: list[Settings]) -> list[Rendered]:
    tokenizer = load_tokenizer(files)
    return [_rendered(tokenizer, body, FIXED_DAY) for body in bodies]


def template_text(tokenizer: Any, has_tools: bool) -> str:
    template = tokenizer.chat_template
    if isinstance(template, dict):  # named templates
        template = template.get("tool_use" if has_tools else "", template.get("default", ""))
    return str(template)


def applied(tokenizer: Any, body: Settings, messages: Messages, **more: Any) -> Any:
    """`apply_chat_template` with the request's tools and variables."""
    usual = {"add_generation_prompt": True, "tokenize": False}
    return tokenizer.apply_chat_template(messages, **{**usual, **_variables(body), **more})


def _variables(body: Settings) -> Settings:
    tools = {"tools": body["tools"]} if body.get("tools") else {}
    return {**(body.get("chat_template_kwargs") or {}), **tools}


def _rendered(tokenizer: Any, body: Settings, day: datetime) -> Rendered:
    if not has_chat_template(tokenizer):
        return Rendered([])

    def prompt(encoded: Any) -> ChatPrompt:
        ids = list(map(int, encoded if isinstance(encoded, list) else encoded["input_ids"]))
        return ChatPrompt(ids, decode_exactly(tokenizer, ids))

    with today_is(day):
        forms = forms_taken(partial(applied, tokenizer, body), body["messages"])
        prompts = [prompt(applied(tokenizer, body, form, tokenize=True)) for form in forms.values()]
    texts: list[str] = []
    # A model's own code may render in any way, whatever template it holds.
    if not type(tokenizer).__module__.startswith("transformers_modules."):
        texts = list(forms_taken(partial(_by_jinja, tokenizer, body, day), body["messages"]))
    encoded = [tokenizer(text, add_special_tokens=False) for text in texts]
    if bare := from_file_alone(tokenizer):
        encoded += [bare.encode(text, add_special_tokens=False).ids for text in texts]
    return Rendered(prompts, list(map(prompt, encoded)))


def _by_jinja(tokenizer: Any, body: Settings, day: datetime, messages: Messages) -> str:
    """With what the documentation of transformers promises a template, and none of its code."""
    template = _compiled(template_text(tokenizer, bool(body.get("tools"))))
    usual = {"tools": None, "documents": None, "add_generation_prompt": True}
    given = {**tokenizer.special_tokens_map, **usual, **_variables(body)}
    return str(template.render(messages=messages, strftime_now=day.strftime, **given))


@cache
def _compiled(template: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    return jinja.from_string(template)


def forms_taken(render: Callable[[Messages], str], messages: Messages) -> dict[str, Messages]:
    """The forms of the messages that the template takes, by the text that each gives.

    Releases of transformers and servers differ in what they give a template: content as it was
    sent, without nulls or as plain text, and arguments as objects or as the client's string. Any
    form is right unless another shows more. Text becomes parts only for a template that needs it.
    """
    usual = [messages, list(map(_without_nulls, messages))]
    usual += [[_flat(message, joiner) for message in messages] for joiner in _JOINERS]
    found: list[tuple[tuple[int, int], str, Messages]] = []
    tried: list[Messages] = []
    for rank, forms in enumerate((usual, [list(map(_in_parts, messages))])):
        for form in (each for sent in forms for each in (list(map(_with_objects, sent)), sent)):
            if form not in tried:
                tried.append(form)
                with contextlib.suppress(Exception):  # templates raise on purpose
                    if not _is_garbled(text := render(form), form, render):
                        found.append(((_shown(text, messages), -rank), text, form))
    best = max((merit for merit, _, _ in found), default=None)
    return {text: form for merit, text, form in found if merit == best}


def _shown(text: str, messages: Messages) -> int:
    """Grows with each text and each call of the messages that the prompt holds."""
    names = {call["function"]["name"] for m in messages for call in m.get("tool_calls") or []}
    parts = (part.strip() for message in messages for part in _texts(message))
    return sum(part in text for part in parts) + sum(map(text.count, names))


def _is_garbled(text: str, messages: Messages, render: Callable[[Messages], str]) -> bool:
    """Whether the template printed a value that it did not expect, in Python's or JSON's words."""
    contents = [message.get("content", "") for message in messages]
    for parts in (each for each in contents if isinstance(each, list) and each):
        if repr(parts) in text or json.dumps(parts, ensure_ascii=False) in text:
            return True
    for call in (call for message in messages for call in message.get("tool_calls") or []):
        given = call["function"]["arguments"]
        printed = json.dumps(given, ensure_ascii=False) if isinstance(given, str) else repr(given)
        if given and printed in text:
            return True
    if None not in contents or "None" not in text:
        return False
    emptied = [{**message, "content": message.get("content") or ""} for message in messages]
    return text.count("None") > render(emptied).count("None")


def _texts(message: Settings) -> list[str]:
    content = message.get("content") or ""
    return [content] if isinstance(content, str) else [part.get("text", "") for part in content]


def _without_nulls(message: Settings) -> Settings:
    return {key: value for key, value in message.items() if value is not None}


def _flat(message: Settings, joiner: str) -> Settings:
    return {**message, "content": joiner.join(_texts(message))}


def _in_parts(message: Settings) -> Settings:
    return {**message, "content": [{"type": "text", "text": text} for text in _texts(message)]}


def _with_objects(message: Settings) -> Settings:
    def parsed(function: Settings) -> Settings:
        with contextlib.suppress(TypeError, ValueError):
            return {**function, "arguments": json.loads(function["arguments"] or "{}")}
        return function

    if not (calls := message.get("tool_calls")):
        return message
    return {**message, "tool_calls": [{**c, "function": parsed(c["function"])} for c in calls]}
