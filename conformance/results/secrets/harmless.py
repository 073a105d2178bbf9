"""Which values of `env`, `options` and `load` may be published.

No list of secrets' names is ever whole, so a value is hidden unless it is plainly harmless.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from conformance.worker.protocol.server_command import PLACEHOLDER

HIDDEN = "***"
VARIABLE = re.compile(r"\$\{(\w+)(?::-([^{}]*))?\}")

# TOKENIZERS_PARALLELISM, max_new_tokens and KEYBOARD are no secrets.
_SECRET_NAME = re.compile(
    r"(?i:token(?!iz|s\b|s_)|secret|pass(wo?r?d|phrase|code)|credential|authori[sz]ation|bearer"
    r"|cookie|webhook)|(?i:keys?)(?![a-z]|[A-Z]{2})"
)
# These say so only at the end of a name: PIN_MEMORY and AUTH_MODE are no secrets.
_SECRET_ENDING = re.compile(
    r"(?:^|[^A-Za-z]|(?<=[a-z])(?=[A-Z]))"
    r"(?i:pass|pwd?|pat|pin|otp|psk|jwt|dsn|o?auth|creds?|sig|signature|headers?|licen[cs]e)[\d_]*$"
)
SWITCHES = frozenset({
    "", "true", "false", "on", "off", "yes", "no", "none", "auto", "default", "all", "enable",
    "enabled", "disable", "disabled", "trace", "debug", "info", "warn", "warning", "error", "eager",
    "lazy", "cpu", "gpu", "cuda", "xpu", "hpu", "npu", "mps", "tpu", "half",
})  # fmt: skip
_DTYPE = re.compile(
    r"(?i)(b?f|fp|tf|b?float|u?int|[ui])(4|8|16|32|64)(_e\dm\d)?|i?q\d_[a-z\d]{1,3}"
)
_NUMBER = r"-?\d{1,7}(?:\.\d{1,6}){0,2}(?:e[-+]?\d{1,2})?"
_NUMBERS = re.compile(rf"(?i){_NUMBER}(?:[kmgt]i?b?)?|\d{{1,3}}(?:[,-]\d{{1,3}}){{1,255}}")
_PATH = r"(?:~|\.\.?|[A-Za-z]:)?[/\\][\w.+/\\-]*"
_PATHS = re.compile(rf"{_PATH}(?:[:;]{_PATH})*[:;]?")
_FOLDERS = re.compile(r"(?:~|\.\.?|[A-Za-z]:)?[/\\](?:[^*?=@: ]|:(?!//)| (?!-))*")  # of any name
# Any other path of a URL may be a credential, as a webhook's is.
_ADDRESS = re.compile(
    r"[a-z][a-z\d+]*://(?:(?:[a-z]{0,12}:)?(?:\*\*\*)?@)?[\w.\[\]:-]*(?:/v\d{1,2})?/?"
)
_SETTING = re.compile(r"[\w.,:;=*+/\\~\[\]-]*(?: +--?[\w.,:=/-]+)*")
_SEARCH_PATHS = re.compile(r"(PYTHON|LD_LIBRARY_)?PATH|LD_PRELOAD")
_VENDOR = re.compile(
    r"(ASCEND|ATEN|CU(DA|BLAS|DNN)|DNNL|GLOO|HABANA|HCCL|HF|HIP|HSA|IPEX|KMP|MKL|MLU|MLX|NCCL|OMP"
    r"|NVIDIA|ONEAPI|ONEDNN|OPENVINO|ORT|OV|PJRT|PT|PYTORCH|ROCM|ROCR|SYCL|TORCH[A-Z]*|TRITON|TPU"
    r"|TRANSFORMERS|VLLM|XLA|ZE)_"
)
_SETTING_ENDING = re.compile(
    r"(?i)(?:^|_)(affinity|arch|backend|bind|cache|capability|conf|config|debug|devices?|dir|dtype"
    r"|endpoint|file|flags|format|hierarchy|hint|home|ifname|implementation|isa|level|logs|mask"
    r"|method|mode|model|path|places|policy|precision|quantization|selector|size|strategy"
    r"|subfolder|type|variant|version)$"
)
_FLAG = re.compile(r"(--?[A-Za-z][\w.-]{0,60})(?:=(.*))?", re.S)
_SETTING_FLAG = re.compile(r"^m$|(?:^|_)(alias|host|name|parser|scaling|template)$")
_SHORT_FLAGS = {"hft": "hf_token"}


class Place(Enum):
    """Where a table stands in the matrix. That says which of its names are known settings."""

    ENV = "env"
    OPTIONS = "options"  # of a shipped stack, which declares them
    OWN_OPTIONS = "own options"  # of a lab's stack
    LOAD = "load"

    @classmethod
    def of_options(cls, stack: str) -> "Place":
        return cls.OWN_OPTIONS if ":" in stack else cls.OPTIONS

    def knows(self, name: str) -> bool:
        match self:
            case Place.ENV:
                is_a_vendors = _VENDOR.match(name) and _SETTING_ENDING.search(name)
                return bool(is_a_vendors or _SEARCH_PATHS.fullmatch(name))
            case Place.LOAD:
                return bool(_SETTING_ENDING.search(name))
        return self is Place.OPTIONS

    @property
    def inner(self) -> "Place":
        """A table within a shipped stack's options goes to the vendor undeclared, like `load`."""
        return Place.LOAD if self is Place.OPTIONS else self


def is_secret_name(name: str) -> bool:
    return name != "PWD" and bool(_SECRET_NAME.search(name) or _SECRET_ENDING.search(name))


def looks_random(text: str) -> bool:
    """Whether it has a long run of letters and digits that changes between their kinds often."""
    return any(
        len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", run)) > 5 or len(run) > 24
        for run in re.findall(r"[A-Za-z\d]{10,}", text)
    )


def published(table: Mapping[str, Any], place: Place) -> dict[str, Any]:
    """A copy with `***` for each value that is not plainly harmless. It may be applied again."""
    return {
        name: [shown for _, _, shown in _arguments(value)]
        if _is_a_command(name, value, place)
        else _published(name, value, place)
        for name, value in table.items()
    }


def hidden_in(table: Mapping[str, Any], place: Place) -> Iterator[tuple[str, Any]]:
    """The names and the values, at any depth, that `published` hides."""
    for name, value in table.items():
        if _is_a_command(name, value, place):
            for (flag, text, shown), word in zip(_arguments(value), value, strict=True):
                if shown != word:  # llama-server takes several keys as a,b
                    yield flag, [text, *text.split(",")] if is_secret_name(flag) else text
        elif isinstance(value, Mapping) and not is_secret_name(name):
            yield from hidden_in(value, place.inner)
        elif _published(name, value, place) != value:
            yield name, value


def _is_a_command(name: str, value: Any, place: Place) -> bool:
    return place is Place.OPTIONS and name.lower() == "command" and isinstance(value, list)


def _arguments(command: list[Any]) -> Iterator[tuple[str, str, Any]]:
    """For each word of a server's command: its flag, its value, and the word as it is published.

    A value is judged like a setting that has its flag's name.
    """
    name = ""
    for word in command:
        text = str(word)
        if (flag := _FLAG.fullmatch(text)) and not looks_random(flag[1]):
            name = re.sub(r"[.-]", "_", flag[1].lstrip("-"))
            name, text = _SHORT_FLAGS.get(name, name), flag[2] or ""
        yield name, text, word if not text or _is_a_harmless_argument(name, text) else HIDDEN


def _is_a_harmless_argument(name: str, text: str) -> bool:
    if is_secret_name(name):
        return bool(_published(name, text, Place.LOAD) != HIDDEN)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(table := json.loads(text), dict):
            return published(table, Place.LOAD) == table
    is_known = not name or Place.LOAD.knows(name) or bool(_SETTING_FLAG.search(name))
    return _is_harmless(PLACEHOLDER.sub("", text), is_known, is_text=True)


def _published(name: str, value: Any, place: Place) -> Any:
    if is_secret_name(name):
        only = VARIABLE.fullmatch(value) if isinstance(value, str) else None
        return value if only and only[2] is None else HIDDEN
    if isinstance(value, Mapping):
        return published(value, place.inner)
    if isinstance(value, list):  # whole or not at all: an item's name may be the item before it
        is_harmless = all(_published(name, item, place.inner) == item != HIDDEN for item in value)
        return value if is_harmless else HIDDEN
    if value is None or _is_harmless(str(value), place.knows(name), isinstance(value, str)):
        return value
    return HIDDEN


def _is_harmless(text: str, is_known: bool, is_text: bool) -> bool:
    if any(default and is_secret_name(name) for name, default in VARIABLE.findall(text)):
        return False
    text = VARIABLE.sub(lambda variable: variable[2] or "", text)
    if text.lower() in SWITCHES or _DTYPE.fullmatch(text) or _NUMBERS.fullmatch(text):
        return True
    if not is_text:
        return is_known
    if len(text) > 4000:
        return False
    if is_known and _FOLDERS.fullmatch(text):
        return True
    if looks_random(text):
        return False
    if HIDDEN in text or ("://" in text and not is_known):
        return bool(_ADDRESS.fullmatch(text))
    if _ADDRESS.fullmatch(text) or _PATHS.fullmatch(text):
        return True
    named = re.findall(r"(?<![\w-])([\w-]+)(?:[=:]| )", text)
    return is_known and bool(_SETTING.fullmatch(text)) and not any(map(is_secret_name, named))
