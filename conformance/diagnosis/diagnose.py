"""Turn a worker's trouble into the outcome of a case."""

import re
from functools import cache
from pathlib import Path

from conformance import shipped
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.supervisor.trouble import Died, Refused, Trouble

_DOING = {
    Stage.PROBE: "looking for the device",
    Stage.REFERENCE: "preparing the reference",
    Stage.LOAD: "loading",
    Stage.TOKENIZE: "tokenizing",
    Stage.GENERATE: "generating",
}


@cache
def _rules() -> list[dict[str, str]]:
    rules: list[dict[str, str]] = shipped.read_toml(Path(__file__).with_name("rules.toml"))["rule"]
    return rules


def diagnose(trouble: Trouble, stage: Stage, verdict: Verdict) -> Outcome:
    """`verdict` applies unless the input was refused, which leaves the case undecided."""
    if isinstance(trouble, Refused):
        return Outcome(Verdict.ERROR, stage, trouble.message, trouble.cause, trouble.blame)
    if isinstance(trouble, Died):
        advice = "; if it is only slow, raise `timeout`" if trouble.cause == "hang" else ""
        message = f"{trouble.message} while {_DOING[stage]}{advice}."
        return Outcome(verdict, stage, message, trouble.cause, "unknown", trouble.log)
    cause, blame = "unknown", "unknown"
    if stage is Stage.TOKENIZE:
        cause, blame = "tokenizer-contract", "model"
    for rule in _rules():
        if re.search(rule["pattern"], trouble.message, re.IGNORECASE):
            cause, blame = rule["cause"], rule["blame"]
            break
    message = f"{_DOING[stage].capitalize()} raised {trouble.message}"
    return Outcome(verdict, stage, message, cause, blame, trouble.log)
