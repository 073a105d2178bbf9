"""Whose fault a failure is, by name and version."""

from typing import NamedTuple

from conformance.history.nights import Origin, package_versions
from conformance.matrix.stacks import LIVE, STACKS
from conformance.results.case import Case
from conformance.results.folder import ModelRecord, TargetRecord
from conformance.worker.protocol.servers import UNNAMED
from conformance.worker.protocol.verdicts import Blame, Cause

_GENERAL = ("python", "numpy", "torch", "transformers")  # every target has these
_ONE_OF_TWO = "The device is not involved. The trusted code could be the wrong one instead."


class Culprit(NamedTuple):
    """The blamed party. `name` fits into a list; `more` is whole sentences, and may be empty."""

    name: str
    more: str = ""


def culprit(case: Case, origin: Origin, model: ModelRecord) -> Culprit | None:
    """None if nothing shows whose fault it is."""
    target = origin.target
    match case.blame:
        case Blame.DEVICE:
            kernels = f"its kernels in {_named(target, 'torch')}"
            return Culprit(f"the device {device_of(target)}", f"That includes {kernels}.")
        case Blame.STACK:
            return _stack(target)
        case Blame.FEATURE:
            return Culprit(f"the feature {case.feature} of {_stack(target).name}")
        case Blame.TRANSFORMERS:
            is_one_of_two = case.cause == Cause.SOFTWARE_DIFFERS
            more = _ONE_OF_TWO if is_one_of_two else "It goes wrong on a CPU too."
            return Culprit(_named(target, "transformers"), more)
        case Blame.MODEL:
            digest = f" (digest {case.model_digest[:12]})" if case.model_digest else ""
            own = f"The fault is in its own code or files{digest}."
            return Culprit(f"the model {model.source or case.model}", own)
        case Blame.ENVIRONMENT:
            return Culprit(f"the packages or settings of the machine that runs {case.target}")
        case Blame.SUITE:
            return Culprit(f"llm-conformance {origin.suite_version} itself")
        case Blame.UNKNOWN | None:
            return None
    return Culprit(str(case.blame))  # a later release's word


def device_of(target: TargetRecord) -> str:
    """Such as `Gaudi 2 (hpu) with driver 1.22.0`."""
    name = f"{target.device_name} ({target.device})" if target.device_name else target.device
    return f"{name} with driver {target.driver}" if target.driver else name


def software_of(target: TargetRecord) -> str:
    return ", ".join(_named(target, package) for package in package_versions(target))


def _stack(target: TargetRecord) -> Culprit:
    if target.stack == LIVE:
        return Culprit(
            "the model as it was handed to conformance.check",
            "Look at its patches, hooks, wrappers and weights, and at its device.",
        )
    if (declared := STACKS.get(target.stack)) is None:
        return Culprit(f"the lab's own stack {target.stack}")
    if declared.is_remote:
        return _server(target)
    # The packages that a stack names are recorded beside the general ones; they are its parts.
    own = [name for name in package_versions(target) if name not in _GENERAL]
    if target.stack == "torch":
        own = ["torch", *own]
    main = declared.package if declared.package in own else next(iter(own), None)
    if main is None:
        return Culprit(f"the stack {target.stack}", "The run recorded no version of it.")
    name = _named(target, main)
    name = name if main == target.stack else f"{target.stack} ({name})"
    rest = ", ".join(_named(target, each) for each in own if each != main)
    return Culprit(f"the stack {name}", f"That includes {rest}." if rest else "")


def _server(target: TargetRecord) -> Culprit:
    url, command = target.options.get("url"), target.options.get("command")
    if target.versions and UNNAMED not in target.versions:
        return Culprit(f"the server {software_of(target)}")
    which = f" at {url}" if url else f" {command[0]}" if isinstance(command, list) else ""
    if fingerprint := target.versions.get(UNNAMED):
        return Culprit(f"the server{which}", f"It reports the version {fingerprint}.")
    return Culprit(f"the server{which}", "It does not report its version.")


def _named(target: TargetRecord, package: str) -> str:
    return f"{package} {package_versions(target).get(package, '')}".rstrip()
