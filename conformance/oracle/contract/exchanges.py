"""What the judges of a server's answers share: refusals, errors, and the words for a breach."""

import json
from collections.abc import Iterable
from dataclasses import replace

from conformance.oracle.trace import Breach, Finding, Judged
from conformance.results.reproduction import Unsupported
from conformance.worker.protocol.exchanges import OK, ApiRequest, Exchange
from conformance.worker.protocol.verdicts import Blame, Cause

_LONGEST_QUOTE, _BEFORE_A_DIFFERENCE = 300, 100


def breach(
    request: ApiRequest,
    what: str,
    cause: Cause,
    expected: str,
    came: str,
    beside: Iterable[ApiRequest] = (),
) -> Finding:
    """`what` completes "On the request's name, ...". It is public, so it must quote no text."""
    problem, others = f"On {request.name}, {what}.", tuple(beside)
    if any(each.private for each in (request, *others)):
        problem += " The request and its answer are withheld, as a prompt is private."
        return Finding(problem, cause=cause, blame=Blame.STACK)
    found = Breach(request, expected, came, others)
    return Finding(problem, cause=cause, blame=Blame.STACK, breach=found)


def all_of(first: Finding, *others: Finding) -> Finding:
    """One finding that states each problem, and has the request of each."""
    problem = " ".join(each.problem or "" for each in (first, *others))
    shown = [each.breach for each in (first, *others) if each.breach]
    found = replace(shown[0], further=tuple(shown[1:])) if shown else None
    return replace(first, problem=problem, breach=found)


def kept(request: ApiRequest) -> Finding:
    """The finding on an answer that could have broken the contract, and did not."""
    return Finding(judged=Judged(request.name, 1, 1, "reply"))


def unanswered(
    exchange: Exchange, feature: str, beside: Iterable[ApiRequest] = ()
) -> Finding | None:
    """None if there is a reply. Otherwise `feature` is not supported, or the server failed."""
    request, error = exchange.request, exchange.error
    if error is None:
        return None
    if exchange.is_refused:
        reason = f"HTTP {exchange.status}, to a private prompt." if request.private else error
        return Finding(unsupported=Unsupported(what=feature, reason=reason))
    if exchange.status == OK:
        what, cause = "the server's reply cannot be read", Cause.BAD_REPLY
    else:
        did = f"answered with error {exchange.status}" if exchange.status else "hung up"
        what, cause = f"the server {did}", Cause.SERVER_ERROR
    expected = "a reply, or a refusal with status 4xx or 501"
    return breach(request, what, cause, expected, error, beside)


def unsupported_in(findings: Iterable[Finding]) -> list[Unsupported]:
    """The first refusal of each feature."""
    first: dict[str, Unsupported] = {}
    for each in filter(None, (finding.unsupported for finding in findings)):
        first.setdefault(each.what, each)
    return list(first.values())


def shared_length(text: str, other: str) -> int:
    """How many characters the texts have in common at their start."""
    differences = (at for at, (a, b) in enumerate(zip(text, other, strict=False)) if a != b)
    return next(differences, min(len(text), len(other)))


def quoted(text: str, other: str = "") -> str:
    """The text on one line, in quotes. Of a long one, the part where it leaves `other`."""
    start = 0
    if max(len(text), len(other)) > _LONGEST_QUOTE:
        start = max(0, shared_length(text, other) - _BEFORE_A_DIFFERENCE)
    part = json.dumps(text[start : start + _LONGEST_QUOTE], ensure_ascii=False)
    return "..." * (start > 0) + part + "..." * (len(text) > start + _LONGEST_QUOTE)
