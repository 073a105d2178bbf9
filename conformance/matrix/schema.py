"""The keys of a matrix file, and the values that each takes."""

import re
import socket
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)

from conformance.matrix import names

FORMAT = 1
_WEEK = 7 * 24 * 3600
_SET_BY_THE_CELL = ("dtype", "torch_dtype", "device", "device_map", "output_loading_info")
_MODEL_KEYS_IN_LOAD = ("revision", "trust_remote_code")


def _one_of(what: str, valid: Iterable[str], spelt: Callable[[str], str]) -> Callable[[str], str]:
    def check(value: str) -> str:
        if spelt(value) not in valid:
            raise ValueError(f"unknown {what} {value!r}; {names.suggestion(spelt(value), valid)}")
        return spelt(value)

    return check


def _glob_over(what: str, valid: Iterable[str], spelt: Callable[[str], str]) -> AfterValidator:
    def check(pattern: str) -> str:
        if not any(fnmatchcase(name, spelt(pattern)) for name in valid):
            raise ValueError(f"{pattern!r} matches no {what}; {names.suggestion(pattern, valid)}")
        return spelt(pattern)

    return AfterValidator(check)


def _device(value: str) -> str:
    kind, colon, index = names.folded(value).partition(":")
    _one_of("device", names.DEVICE_KINDS, names.folded)(kind)
    if colon and not re.fullmatch(r"[0-9]{1,2}", index):
        raise ValueError(f"{value!r} has no card number after the colon; write it like '{kind}:1'.")
    if colon and kind == "cpu":
        raise ValueError("the CPU has no cards; write 'cpu'.")
    return f"{kind}:{int(index)}" if colon else kind


def _name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,99}", value):
        raise ValueError("a name is up to 100 letters, digits and . _ + -; rename it.")
    return value


def _variable_name(value: str) -> str:
    if not re.fullmatch(r"[^=\0]+", value):
        raise ValueError("this cannot be the name of an environment variable; rename it.")
    return value


def _no_nul(value: str) -> str:
    if "\0" in value:
        raise ValueError("holds a NUL character; remove it.")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _unique(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


_AS_LIST = (Field(min_length=1), BeforeValidator(_listed), AfterValidator(_unique))
Name = Annotated[str, AfterValidator(_name)]
Text = Annotated[
    str, Field(min_length=1), AfterValidator(_no_nul), BeforeValidator(_number_as_text)
]
Dtype = Annotated[str, AfterValidator(_one_of("dtype", names.DTYPES, names.dtype_name))]
Check = Annotated[str, AfterValidator(_one_of("check", names.CHECKS, names.folded))]
Stack = Annotated[str, AfterValidator(_one_of("stack", names.STACK_OPTIONS, names.folded))]
Dtypes = Annotated[list[Dtype], _AS_LIST[0], _AS_LIST[1], _AS_LIST[2]]
Checks = Annotated[list[Check], _AS_LIST[0], _AS_LIST[1], _AS_LIST[2]]
Length = Annotated[int, Field(ge=2, le=1_048_576)]
Lengths = Annotated[list[Length], Field(max_length=32), _AS_LIST[0], _AS_LIST[1], _AS_LIST[2]]
Seconds = Annotated[float, Field(gt=0, le=_WEEK)]
Env = dict[
    Annotated[str, AfterValidator(_variable_name)],
    Annotated[str, AfterValidator(_no_nul), BeforeValidator(_number_as_text)],
]
Glob = Annotated[str, AfterValidator(names.folded)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, protected_namespaces=())


class Reference(Table):
    source: Text | None = None
    revision: Text | None = None
    python: Text | None = None
    env: Env = {}


class Model(Table):
    source: Text | None = None
    revision: Text | None = None
    trust_remote_code: bool = False
    tokenizer: Text | None = None
    auto_class: Text | None = None
    load: dict[str, JsonValue] = {}
    architecture: Annotated[Text, AfterValidator(names.folded)] | None = None
    miniature: bool = False
    config: dict[str, JsonValue] = {}
    dtypes: Dtypes | None = None
    timeout: Seconds | None = None
    lengths: Lengths | None = None
    reference: Reference = Reference()

    @property
    def is_miniature(self) -> bool:
        return self.miniature or self.architecture is not None

    @model_validator(mode="after")
    def _is_consistent(self) -> "Model":
        if (self.source is None) == (self.architecture is None):
            raise ValueError("give either `source` (a Hub id or a folder) or `architecture`.")
        if self.config and not self.is_miniature:
            raise ValueError("`config` shapes a miniature; add `miniature = true`, or use `load`.")
        if self.is_miniature and self.reference.source:
            raise ValueError("a miniature is its own reference; remove `reference.source`.")
        for key in self.load:
            if key in _SET_BY_THE_CELL:
                raise ValueError(f"`load.{key}` is set by the cell's target and dtype; remove it.")
            if key in _MODEL_KEYS_IN_LOAD:
                raise ValueError(f"`load.{key}` is a key of the model itself; move it there.")
        return self


class Target(Table):
    device: Annotated[str, AfterValidator(_device)]
    stack: Stack = "torch"
    options: dict[str, JsonValue] = {}
    python: Text | None = None
    env: Env = {}
    required: bool = False
    dtypes: Dtypes | None = None
    timeout: Seconds | None = None
    reference: Reference = Reference()

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    @model_validator(mode="after")
    def _has_known_options(self) -> "Target":
        valid = names.STACK_OPTIONS[self.stack]
        for option in self.options:
            if option not in valid:
                raise ValueError(
                    f"the {self.stack} stack has no option {option!r}; "
                    + names.suggestion(option, valid)
                )
        return self


class Exclude(Table):
    model: Glob = "*"
    target: Glob = "*"
    dtype: Annotated[str, _glob_over("dtype", names.DTYPES, names.dtype_name)] = "*"
    check: Annotated[str, _glob_over("check", names.CHECKS, names.folded)] = "*"
    reason: str = ""

    @model_validator(mode="after")
    def _names_something(self) -> "Exclude":
        if not self.model_fields_set - {"reason"}:
            raise ValueError("this would exclude everything; give a model, target, dtype or check.")
        return self


class Document(Table):
    format: int = FORMAT
    extends: list[str] = []
    lab: Text = Field(default_factory=socket.gethostname)
    dtypes: Dtypes = list(names.DTYPES)
    checks: Checks = list(names.DEFAULT_CHECKS)
    timeout: Seconds = 600
    lengths: Lengths = [512, 1024, 2048]
    models: dict[Name, Model] = Field(min_length=1)
    targets: dict[Name, Target] = Field(min_length=1)
    exclude: list[Exclude] = []


Key = tuple[str | int, ...]


def table_at(key: Key) -> type[Table] | None:
    """The schema of the table at `key`; None where the user chooses the keys."""
    match key:
        case ():
            return Document
        case ("models", _):
            return Model
        case ("targets", _):
            return Target
        case ("models" | "targets", _, "reference"):
            return Reference
        case ("exclude", int()):
            return Exclude
    return None
