"""A `[features.NAME]` table, and the features that are shipped for each engine."""

import re
from functools import cache
from pathlib import PureWindowsPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from conformance import shipped
from conformance.matrix import names
from conformance.matrix.values import Checks, Command, Env, Table, Text, chosen, listed, one_of

LLAMA_SERVER, VLLM_SERVER, VLLM_IN_PROCESS = "llama-server", "vllm", "vllm-in-process"
CACHED, DRAFTS = "cached", "drafts"
# A quantised cache needs a control that rounds as it does.
CACHE_TYPES = ("int8", "int4", "fp8", "fp8_e5m2", "q8_0", "q4_0")
_PROGRAMS = {
    "llama-server": LLAMA_SERVER,
    "llama-server.exe": LLAMA_SERVER,
    "vllm": VLLM_SERVER,
    "vllm.entrypoints.openai.api_server": VLLM_SERVER,
}


def feature_name(spelling: str) -> str:
    return names.key_name(spelling).replace("_", "-").replace(" ", "-").replace("ized", "ised")


def _free_name(spelling: str) -> str:
    """The name becomes a pytest marker, and part of a target's name."""
    name = feature_name(spelling)
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,39}", name):
        raise ValueError("a feature's name is up to 40 letters, digits and hyphens; rename it.")
    if name in (*names.MARKERS_TAKEN, *names.DEVICE_KINDS, *names.CHECKS):
        raise ValueError("a check, a dtype, a device or pytest uses this name; choose another.")
    return name


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"this is not a regular expression ({error}); correct it.") from None
    return text


def _has_a_group(pattern: str) -> str:
    if re.compile(pattern).groups != 1:
        raise ValueError(r"put the size in one pair of brackets, like 'chunk = (\d+)'.")
    return pattern


def _are_two(counters: list[str]) -> list[str]:
    if len(counters) != 2:
        raise ValueError("name two counters: of the drafted tokens, and of the accepted ones.")
    return counters


def _server(spelling: str) -> str:
    return chosen("server", spelling, (LLAMA_SERVER, VLLM_SERVER), feature_name)


FeatureName = Annotated[str, AfterValidator(_free_name)]
FeatureNames = Annotated[
    list[FeatureName],
    Field(max_length=64),
    BeforeValidator(listed),
    AfterValidator(lambda each: list(dict.fromkeys(each))),
]
ServerName = Annotated[str, AfterValidator(_server)]
Pattern = Annotated[Text, AfterValidator(_pattern)]


class Proof(Table):
    """What the engine must report for a case to pass. Every key that is given must hold."""

    replies: Annotated[str, one_of("count", (CACHED, DRAFTS))] | None = None
    counter: Text | None = None  # a metric that rises during the check
    # The metrics of drafted and of accepted tokens, where replies do not count them.
    draft_counters: Annotated[list[Text], AfterValidator(_are_two)] = []
    log: Pattern | None = None  # anywhere in the log
    log_during: Pattern | None = None  # in what is logged during the check
    chunk_size: Annotated[Pattern, AfterValidator(_has_a_group)] | None = None

    @property
    def counters(self) -> list[str]:
        return [*self.draft_counters, *filter(None, [self.counter])]


class Change(Table):
    """What is added to a target."""

    arguments: Command = []
    env: Env = {}
    options: dict[str, JsonValue] = {}


class ServingFeature(Change):
    """A `[features.NAME]` table."""

    checks: Checks | None = None  # those that make it act
    proof: Proof = Proof()
    off: Change = Change()  # for an engine that turns the feature on by itself
    kv_cache: Annotated[str, one_of("cache type", CACHE_TYPES)] | None = None
    not_supported: Text | None = None  # why the engine does not have it
    refusal: Pattern | None = None  # what an engine logs as it declines to start with it

    @property
    def takes_a_command(self) -> bool:
        return bool(self.arguments or self.off.arguments)


@cache
def shipped_features(engine: str) -> dict[str, dict[str, Any]]:
    """The tables as they are written."""
    return dict(shipped.fixture("features")[engine])


def engine_started_by(command: list[str]) -> str | None:
    programs = (PureWindowsPath(word).name.lower() for word in command)  # takes either separator
    return next(filter(None, map(_PROGRAMS.get, programs)), None)
