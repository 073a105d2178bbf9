"""The tables of a matrix file, and their keys."""

import socket
import sys
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from conformance.catalogue import default_checks
from conformance.matrix import names
from conformance.matrix.features import (
    Change,
    FeatureName,
    FeatureNames,
    Proof,
    ServerName,
    ServingFeature,
)
from conformance.matrix.own_stack import names_a_file, read_own_stack
from conformance.matrix.stacks import (
    LIVE,
    LIVE_DECLARATION,
    OWN,
    OWN_STACK_DECLARATION,
    STACKS,
    StackDeclaration,
)
from conformance.matrix.values import (
    Approximations,
    CheckGlobs,
    Checks,
    Command,
    Day,
    Device,
    DtypeGlobs,
    Dtypes,
    Env,
    FloatDtype,
    Globs,
    Lengths,
    Modules,
    Name,
    Operators,
    Seconds,
    Table,
    Text,
    chosen,
    listed,
    one_of,
)
from conformance.worker.protocol.records import Settings
from conformance.worker.protocol.stacks import OwnStack, StackSpec
from conformance.worker.protocol.verdicts import Cause

FORMAT = 1
WIDE = "wide"
GLOB_KEYS = ("model", "target", "dtype", "check")
_SET_BY_THE_CELL = ("dtype", "torch_dtype", "device", "device_map", "output_loading_info")
_IMPLIED: Any = object()  # a default that follows from the table's earlier keys
_MODEL_KEYS_IN_LOAD = ("revision", "trust_remote_code")


class Reference(Table):
    """A `reference` table: which checkpoint gives the reference, and where it is computed."""

    source: Text | None = None
    revision: Text | None = None
    python: Text | None = None
    launcher: Command | None = None
    env: Env = {}


def _miniature(value: Any) -> Any:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and names.folded(value) == WIDE:
        return WIDE
    raise ValueError(f'must be true or false, with no quotes, or "{WIDE}".')


class Adapter(Table):
    """A model's `adapter`: a folder or a Hub id, alone or in a table."""

    source: Text
    revision: Text | None = None
    merged: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class Model(Table):
    """A `[models.NAME]` table."""

    source: Text | None = None
    revision: Text | None = None
    artifact: Text | None = None
    max_kl: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    adapter: Adapter | None = None
    trust_remote_code: bool = False
    tokenizer: Text | None = None
    auto_class: Text | None = None
    load: dict[str, JsonValue] = {}
    architecture: Annotated[Text, AfterValidator(names.folded)] | None = None
    miniature: Annotated[bool | str, BeforeValidator(_miniature)] = False
    layers: Annotated[int, Field(ge=1)] | None = None
    config: dict[str, JsonValue] = {}
    dtypes: Dtypes | None = None
    timeout: Seconds | None = None
    lengths: Lengths | None = None
    reference: Reference = Reference()

    @property
    def is_miniature(self) -> bool:
        return bool(self.miniature) or self.architecture is not None

    @property
    def is_wide(self) -> bool:
        return self.miniature == WIDE

    @model_validator(mode="after")
    def _is_consistent(self) -> "Model":
        if (self.source is None) == (self.architecture is None):
            raise ValueError("give either `source` (a Hub id or a folder) or `architecture`.")
        if self.config and not self.is_miniature:
            raise ValueError("`config` shapes a miniature; add `miniature = true`, or use `load`.")
        if self.is_miniature and self.reference.source:
            raise ValueError("a miniature is its own reference; remove `reference.source`.")
        if self.is_miniature and self.artifact:
            raise ValueError("a miniature has no exported copy; remove `artifact`.")
        if self.adapter and self.is_miniature:
            raise ValueError("an adapter fits its own base model, not a miniature; remove one.")
        if self.layers and self.is_miniature:
            raise ValueError("`layers` keeps real weights; set a miniature's depth in `config`.")
        if self.layers and self.artifact:
            raise ValueError("an exported model cannot be shortened; remove `layers`.")
        if self.layers and self.load.get("use_safetensors") is False:
            raise ValueError("`layers` writes safetensors; remove `load.use_safetensors`.")
        for key in self.load:
            if key in _SET_BY_THE_CELL:
                raise ValueError(f"`load.{key}` is set by the cell's target and dtype; remove it.")
            if key in _MODEL_KEYS_IN_LOAD:
                raise ValueError(f"`load.{key}` is a key of the model itself; move it there.")
        return self


def _stack(value: str) -> str:
    if value == LIVE:
        return value
    if not names_a_file(value):
        return chosen("stack", value, STACKS, names.folded)
    read_own_stack(value)
    return value


class Target(Table):
    """A `[targets.NAME]` table: a device, a stack with its options, and a Python environment."""

    stack: Annotated[str, AfterValidator(_stack)] = "torch"
    imports: Modules = []
    device: Device  # after the two that its validator reads
    options: dict[str, JsonValue] = Field({}, validate_default=True)  # with the stack's defaults
    python: Text | None = None
    launcher: Command = []
    env: Env = {}
    cards: Annotated[int, Field(ge=1, le=64)] = Field(_IMPLIED, validate_default=True)
    workers_per_card: Annotated[int, Field(ge=1, le=64)] = 1
    approximations: Approximations = []
    accepted_fallbacks: Operators = []
    required: bool = Field(_IMPLIED, validate_default=True)
    dtypes: Dtypes | None = None
    timeout: Seconds | None = None
    reference: Reference = Reference()
    features: FeatureNames = []
    server: ServerName | None = None  # whose shipped features apply, if the command does not show

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def declaration(self) -> StackDeclaration:
        unlisted = LIVE_DECLARATION if self.stack == LIVE else OWN_STACK_DECLARATION
        return STACKS.get(self.stack, unlisted).given(self.options)

    @property
    def feature_name(self) -> str | None:
        """Of the feature that is on, in a `Variant`."""
        return None

    @property
    def ranks(self) -> int:
        """How many processes its worker has. vLLM starts its own for its other cards."""
        return self.cards if self.declaration.tensor_parallel else 1

    @property
    def quantized_cache(self) -> str | None:
        found = self.options.get("quantized_cache") if self.stack in STACKS else None
        return found if isinstance(found, str) else None

    @property
    def stack_name(self) -> str:
        return self.stack if self.stack in STACKS else OWN

    @cached_property
    def own_stack(self) -> OwnStack | None:
        return None if self.stack in (*STACKS, LIVE) else read_own_stack(self.stack)

    @property
    def stack_spec(self) -> StackSpec:
        package, own = self.declaration.package, self.own_stack
        return StackSpec(self.stack_name, self.device, self.options, package, own, self.imports)

    @property
    def stack_variables(self) -> dict[str, str]:
        return self.declaration.options.model_validate(self.options).variables(self.kind)

    @field_validator("device")
    @classmethod
    def _is_no_slip(cls, device: str, info: ValidationInfo) -> str:
        """Catch a misspelt device, unless the lab's code may add a kind. torch checks it later."""
        kind = device.partition(":")[0]
        is_stock = info.data.get("stack") in STACKS and info.data.get("imports") == []
        if is_stock and (meant := names.kind_meant_by(kind)):
            raise ValueError(
                f"unknown device {kind!r}; did you mean '{meant}'? If not, name the module that "
                "brings it in `imports`."
            )
        return device

    @field_validator("options")
    @classmethod
    def _are_the_stacks(cls, options: Settings, info: ValidationInfo) -> Settings:
        if (stack := info.data.get("stack")) not in STACKS:  # the lab's own, or misspelt
            return options
        table = STACKS[stack].options
        spelt = {names.key_name(typed): value for typed, value in options.items()}
        if len(spelt) < len(options):
            raise ValueError("an option is given twice, in two spellings; keep one.")
        for option in spelt:
            if option not in table.model_fields:
                raise ValueError(
                    f"the {stack} stack has no option {option!r}; "
                    + names.suggestion(option, table.model_fields)
                )
        return table.model_validate(spelt).model_dump()

    @field_validator("cards", mode="before")
    @classmethod
    def _are_as_the_options_say(cls, cards: Any, info: ValidationInfo) -> Any:
        stack, options = STACKS.get(info.data.get("stack", "")), info.data.get("options")
        taken = stack.options.model_validate(options).cards if stack and options else None
        if cards is _IMPLIED:
            return taken or 1
        if taken and cards != taken:
            raise ValueError(
                f"vLLM takes the {taken} that `options.engine` asks for. Remove `cards`, and set "
                "`options.engine.tensor_parallel_size`."
            )
        return cards

    @field_validator("required", mode="before")
    @classmethod
    def _is_so_where_named(cls, required: Any, info: ValidationInfo) -> Any:
        """A host or a vendor's environment that the user has named is meant to have the device."""
        if required is not _IMPLIED:
            return required
        keys = info.data
        is_vendors = keys.get("stack") != "torch" or keys.get("imports")
        has_own_python = keys.get("python") not in (None, sys.executable)
        return bool(keys.get("launcher") or (is_vendors and has_own_python))

    @model_validator(mode="after")
    def _suits_its_stack(self) -> "Target":
        if self.declaration.kinds and self.kind not in self.declaration.kinds:
            kinds = " or ".join(self.declaration.kinds)
            raise ValueError(f"the {self.stack} stack has no {self.kind} device; use {kinds}.")
        takes_cards = self.declaration.options.model_validate(self.options).cards
        spreads = self.declaration.tensor_parallel or self.declaration.starts_server
        if self.cards > 1 and not (spreads or takes_cards):
            raise ValueError(
                f"the {self.stack} stack cannot run one model over several cards; remove `cards`."
            )
        if self.cards > 1 and self.device != self.kind:
            raise ValueError(
                f"for several cards, write device = '{self.kind}', with no card number."
            )
        if self.cards > 1 and self.workers_per_card > 1:
            raise ValueError(
                "a model on several cards cannot share them; remove `workers_per_card`."
            )
        for name, value in self.stack_variables.items():
            if name == "PT_HPU_LAZY_MODE" and self.env.get(name, value) != value:
                raise ValueError(f"`env.{name}` contradicts `options.mode`; remove it.")
        return self


class Variant(Target):
    """A target with one of its features on. No matrix holds such a table: `features` makes it."""

    plain: str  # the name of the target without the feature
    name: str  # of the feature
    feature: ServingFeature

    @property
    def feature_name(self) -> str:
        return self.name

    @property
    def quantized_cache(self) -> str | None:
        return self.feature.kv_cache or super().quantized_cache


class Quantization(Table):
    """A `[quantizations.NAME]` table. A key that is left out takes the stack's default."""

    bits: int
    group_size: int | None = None  # -1 is a whole row
    symmetric: bool | None = None
    compute: FloatDtype | None = None
    activations: Annotated[str, one_of("activation dtype", ("int8", "none"))] | None = None
    kv_cache: (
        Annotated[str, one_of("cache dtype", (*names.FLOAT_DTYPES, "int8"), names.dtype_name)]
        | None
    ) = None

    @model_validator(mode="after")
    def _is_possible(self) -> "Quantization":
        if self.bits not in (4, 8):
            raise ValueError("`bits` is 4 or 8; correct it.")
        if self.group_size is not None and self.group_size != -1 and self.group_size < 8:
            raise ValueError("`group_size` is 8 or more, or -1 for a whole row; correct it.")
        return self


def _free_name(name: str) -> str:
    if names.dtype_name(name) in names.MARKERS_TAKEN:
        raise ValueError("a dtype, a device or pytest uses this name; choose another, like q4-g32.")
    return names.folded(name)


class Rule(Table):
    """A selection of cases: those that match one glob of each key."""

    model: Globs = ["*"]
    target: Globs = ["*"]
    dtype: DtypeGlobs = ["*"]
    check: CheckGlobs = ["*"]
    reason: str = ""

    def matches(self, key: str, name: str) -> bool:
        return any(fnmatchcase(name.lower(), glob) for glob in getattr(self, key))

    @property
    def globs(self) -> str:
        """The entry's name in results and messages."""
        joined = {key: ",".join(getattr(self, key)) for key in GLOB_KEYS}
        return " ".join(f"{key}={globs}" for key, globs in joined.items() if globs != "*")


class Exclude(Rule):
    """An `[[exclude]]` entry: cases to skip."""

    @model_validator(mode="after")
    def _names_something(self) -> "Exclude":
        if not self.model_fields_set - {"reason"}:
            raise ValueError("this would exclude everything; give a model, target, dtype or check.")
        return self


class Known(Rule):
    """A `[[known]]` entry: cases that are expected to fail, and with which cause."""

    cause: Annotated[str, one_of("cause", [cause.value for cause in Cause])]
    max_tolerance_used: Annotated[float, Field(gt=1)] | None = None
    expires: Day | None = None
    strict: bool = True  # a pass is reported as stale


class PromptSet(Table):
    """An entry of `prompts`: a file of the lab's own prompts."""

    file: Text
    private: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value


class Document(Table):
    """The top level of a matrix file."""

    format: int = FORMAT
    extends: list[str] = []
    lab: Text = Field(default_factory=socket.gethostname)
    dtypes: Dtypes | None = None  # default: each stack's own
    checks: Checks = Field(default_factory=default_checks)
    timeout: Seconds = 600
    lengths: Lengths = [512, 1024, 2048]
    prompts: Annotated[list[PromptSet], BeforeValidator(listed)] = []
    models: dict[Name, Model] = Field(min_length=1)
    targets: dict[Name, Target] = Field(min_length=1)
    quantizations: dict[Annotated[Name, AfterValidator(_free_name)], Quantization] = {}
    features: dict[FeatureName, ServingFeature] = {}
    exclude: list[Exclude] = []
    known: list[Known] = []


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
        case ("models", _, "adapter"):
            return Adapter
        case ("exclude", int()):
            return Exclude
        case ("prompts", int()):
            return PromptSet
        case ("known", int()):
            return Known
        case ("quantizations", _):
            return Quantization
        case ("features", _):
            return ServingFeature
        case ("features", _, "off"):
            return Change
        case ("features", _, "proof"):
            return Proof
    return None
