"""Read rules.toml, and find the first rule that fits a failure."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from conformance import shipped
from conformance.worker.protocol.records import Settings
from conformance.worker.protocol.verdicts import Blame, Cause


@dataclass(frozen=True)
class Symptoms:
    """The facts of a failure. Each field is matched by the rule's key of the same name."""

    text: str = ""
    last_words: str = ""
    warning: str = ""
    frames: str = ""
    innermost: str = ""
    stage: str = ""
    device: str = ""
    stock: str = ""


@dataclass(frozen=True)
class Rule:
    """One entry of rules.toml: patterns to match, and the cause, blame and advice that follow."""

    cause: Cause
    blame: Blame | None
    advice: str | None
    patterns: dict[str, re.Pattern[str]]


@cache
def _table() -> Settings:
    return shipped.read_toml(Path(__file__).with_name("rules.toml"))


@cache
def rules() -> list[Rule]:
    def compiled(pattern: str | list[str]) -> re.Pattern[str]:
        choices = [pattern] if isinstance(pattern, str) else pattern
        return re.compile("|".join(choices), re.IGNORECASE)

    return [
        Rule(
            Cause(entry["cause"]),
            Blame(entry["blame"]) if "blame" in entry else None,
            entry.get("advice"),
            {k: compiled(v) for k, v in entry.items() if k not in ("cause", "blame", "advice")},
        )
        for entry in _table()["rule"]
    ]


def rule_for(symptoms: Symptoms) -> Rule | None:
    for rule in rules():
        if all(pattern.search(getattr(symptoms, key)) for key, pattern in rule.patterns.items()):
            return rule
    return None


def advice_for(cause: str | None, is_engine: bool = False) -> str | None:
    table = _table()["advice"] | (_table()["advice_on_engines"] if is_engine else {})
    advice: str | None = table.get(cause)
    return advice


def advice_on_live_models(topic: str | None) -> str | None:
    """None where the usual advice holds for a model that was handed in."""
    advice: str | None = _table()["advice_on_live_models"].get(topic)
    return advice
