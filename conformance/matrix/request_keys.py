"""The keys of a logged request beside its conversation, in the form that OpenAI's API takes.

Errors are ValueErrors, and never quote a value, which may be private.
"""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from conformance.matrix import names
from conformance.worker.protocol.records import Settings

MAX_STOP_STRINGS, MAX_STOP_CHARACTERS = 64, 500
# `apply_chat_template` would take these as its own arguments, and not pass them to the template.
_NOT_VARIABLES = (
    *("chat_template", "conversation", "messages", "tools", "documents", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "tokenizer_kwargs", "padding", "truncation"),
    *("max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
)
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_TOOL_CHOICES = {"auto": None, "none": "none", "required": "required", "any": "required"}


class UnknownForm(Exception):
    """Some server may take this value, but the suite cannot judge it."""


def _stop(value: Any, key: str) -> Any:
    strings = [value] if isinstance(value, str) else value
    if not (isinstance(strings, list) and all(isinstance(each, str) for each in strings)):
        raise ValueError(f"`{key}` must be text in quotes, or a list of such texts.")
    if len(strings) > MAX_STOP_STRINGS or max(map(len, strings)) > MAX_STOP_CHARACTERS:
        limit = f"{MAX_STOP_STRINGS} strings of {MAX_STOP_CHARACTERS} characters"
        raise ValueError(f"`{key}` is over the limit of {limit}; shorten it.")
    return value if isinstance(value, str) else list(filter(None, value)) or None


def _stream(value: Any, key: str) -> bool | None:
    if value not in (True, False):
        raise ValueError(f"`{key}` must be true or false, without quotes.")
    return True if value else None


def _budget(value: Any, key: str) -> int | None:
    """Data frames write whole numbers as 64.0 or "64". To llama-server, -1 means no budget."""
    value = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if not (type(value) is int or (type(value) is float and value.is_integer())):
        raise ValueError(f"`{key}` must be a whole number.")
    return int(value) if value > 0 else None


def _variables(value: Any, key: str) -> Settings | None:
    if not isinstance(value, dict):
        raise ValueError(f"`{key}` must be a JSON object.")
    if any(name in value for name in _NOT_VARIABLES):
        raise UnknownForm
    return value or None


def _tool_choice(value: Any, key: str) -> Any:
    """`auto` is what happens without the key."""
    choice = _with_folded_keys(value) if isinstance(value, dict) else {"type": value}
    function = choice.get("function", choice)
    name = _with_folded_keys(function).get("name") if isinstance(function, dict) else None
    if isinstance(name, str):
        return {"type": "function", "function": {"name": name}}
    if not isinstance(kind := choice.get("type"), str):
        raise ValueError(f'`{key}` must be "auto", "none", "required" or a function with a `name`.')
    if names.folded(kind) not in _TOOL_CHOICES:
        raise UnknownForm
    return _TOOL_CHOICES[names.folded(kind)]


def _response_format(value: Any, key: str) -> Settings | None:
    wanted = _with_folded_keys(value) if isinstance(value, dict) else {}
    if not isinstance(wanted.get("type"), str):
        raise ValueError(f'`{key}` must be a JSON object with a `type`, such as "json_schema".')
    if (kind := names.folded(wanted["type"])) == "text":
        return None
    if kind not in ("json_schema", "json_object"):
        raise UnknownForm
    given = wanted.get("json_schema") or wanted  # some servers take the schema beside the type
    given = _with_folded_keys(given) if isinstance(given, dict) else {}
    if kind == "json_object" and not given.get("schema"):
        return {"type": kind}
    if not isinstance(schema := given.get("schema"), dict):
        raise ValueError(f"`{key}` needs a JSON object as `json_schema.schema`.")
    refuse_outside_references(schema, key)
    if why := why_no_schema(schema):
        raise ValueError(f"`{key}` holds no JSON schema: {why}; correct it.")
    described = {each: given[each] for each in ("name", "description", "strict") if given.get(each)}
    return {"type": "json_schema", "json_schema": {"name": "reply", **described, "schema": schema}}


# Each key of a log, with OpenAI's name for it and its reader. A reader gives None for a default.
READERS: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
    "tool_choice": ("tool_choice", _tool_choice),
    "response_format": ("response_format", _response_format),
    "chat_template_kwargs": ("chat_template_kwargs", _variables),
    "stop_sequences": ("stop", _stop),
    "stop": ("stop", _stop),
    "stream": ("stream", _stream),
    "max_tokens": ("max_tokens", _budget),
    "max_completion_tokens": ("max_completion_tokens", _budget),
}


def refuse_outside_references(value: Any, key: str) -> None:
    """A server or a validator might fetch them."""
    if not all(address.startswith("#") for address in _references(value)):
        raise ValueError(
            f"`{key}` has a `$ref` that does not begin with #. Nothing is fetched; copy that "
            "schema into `$defs`."
        )


def why_no_schema(schema: Settings) -> str | None:
    return _why_no_schema(json.dumps(schema))


@lru_cache(256)  # a log repeats its schemas
def _why_no_schema(text: str) -> str | None:
    # jsonschema is slow to import, and few matrices need it here.
    from jsonschema import Draft202012Validator, SchemaError, validators

    schema = json.loads(text)
    if not isinstance(schema.get("$schema", ""), str):
        return "its `$schema` is not valid"
    kind: Any = validators.validator_for(schema, Draft202012Validator)
    try:
        kind.check_schema(schema, format_checker=None)  # a server's patterns need not be Python's
    except SchemaError as error:
        keywords = [step for step in error.absolute_path if step in kind.VALIDATORS]
        return f"a `{keywords[-1]}` in it is not valid" if keywords else "it is not valid"
    return None


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (value[key] for key in _REFERENCES if isinstance(value.get(key), str))
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _references(item)


def _with_folded_keys(value: Settings) -> Settings:
    return {names.folded(key): item for key, item in value.items()}
