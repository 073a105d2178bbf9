"""The table of checks. Each check's file declares it with `pytest.mark.conformance_check`.

Other code decides on the fields of a declaration, and knows no check by its name.
"""

import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

from conformance import shipped
from conformance.worker.protocol.frames import Request
from conformance.worker.protocol.placement import Workload

MARKER = "conformance_check"
CHECKS_FOLDER = shipped.PACKAGE / "checks"


class Feature(Enum):
    """Something that a check needs to see, and that only some stacks show."""

    CACHE = auto()
    FRESH_PROCESS = auto()  # one that the suite has started, and that does nothing else
    PLACEMENT = auto()
    WEIGHTS = auto()


class Cost(NamedTuple):
    """The work of computing a reference, for the doctor's estimate of time."""

    tokens: int  # that go through the model
    passes: int  # over the model's weights


@dataclass(frozen=True)
class Reproduction:
    """How `conformance explain` repeats a failure. By default it forces the usual prompts."""

    own_paths: bool = False  # try the paths of the check's own reference first
    pooled: bool = False  # the paths are too short for limits of their own, so they share them
    as_batch: bool = False  # then try the reference's paths as one padded batch
    looks_inside: bool = False  # the check watches operators or modules, and not the logits
    script: str | None = None  # a template in fixtures/scripts, if forced decoding cannot show it
    calls: int = 1  # how often a script must call the model
    long_prompt: bool = False  # a script needs a prompt beyond the matrix's longest length


@dataclass(frozen=True)
class CheckDeclaration:
    """A shipped check: its function, and the arguments of its marker."""

    test: Callable[[Any], None]  # it takes the cell
    name: str
    order: int  # among a cell's checks; the cheap ones come first
    reference: str | None = None  # the kind that it needs, which can be computed ahead
    # These two are given the cell's `lengths`. With a `request`, the kind is the check's own.
    request: Callable[[list[int]], Request[Any]] | None = None
    cost: Callable[[list[int]], Cost] | None = None
    second_opinion: bool = False  # where the check runs, trusted code computes its reference too
    by_default: bool = True
    quantised_only: bool = False
    servers_only: bool = False
    engines_only: bool = False  # servers are engines too
    features_only: bool = False  # only targets with `features` have such a case
    not_on_engines: str | None = None  # the reason
    needs: Feature | None = None
    judges_device: bool = True  # False if it compares answers that were computed on a CPU
    workload: Workload | None = None  # a way of generating in which to look for CPU fallbacks
    explain: Reproduction = Reproduction()


class Marked(NamedTuple):
    """A `conformance_check` marker, and what it was put on."""

    test: Any
    name: str
    arguments: Mapping[str, Any]


def name_in(mark: Any) -> str:
    return str(mark.args[0]).lower() if mark.args else ""


def marked(holder: Any) -> list[Marked]:
    """The checks that a function, a class or a module declares itself."""
    marks = getattr(holder, "pytestmark", [])
    return [
        Marked(holder, name_in(mark), mark.kwargs)
        for mark in (marks if isinstance(marks, list) else [marks])
        if getattr(mark, "name", None) == MARKER
    ]


def declared_in(holder: ModuleType | type) -> Iterator[Marked]:
    """The checks in an imported file, whether it is shipped or a lab's."""
    yield from marked(holder)
    for name, member in list(vars(holder).items()):
        if inspect.isfunction(member):
            yield from marked(member)
        elif inspect.isclass(member) and member.__qualname__.endswith(name):
            yield from declared_in(member) if inspect.ismodule(holder) else marked(member)


class _Catalogue(Mapping[str, CheckDeclaration]):
    """The checks' files import most of the package, so they are imported at the first look-up."""

    @cached_property
    def _checks(self) -> dict[str, CheckDeclaration]:
        found = [
            CheckDeclaration(test, name, **arguments)
            for file in CHECKS_FOLDER.glob("test_*.py")
            for test, name, arguments in declared_in(
                importlib.import_module(f"conformance.checks.{file.stem}")
            )
        ]
        return {check.name: check for check in sorted(found, key=lambda check: check.order)}

    def __getitem__(self, name: str) -> CheckDeclaration:
        return self._checks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._checks)

    def __len__(self) -> int:
        return len(self._checks)


CHECKS: Mapping[str, CheckDeclaration] = _Catalogue()  # the shipped ones, in the order of running


def default_checks() -> list[str]:
    return [name for name, check in CHECKS.items() if check.by_default]


def reproduction_of(check: str) -> Reproduction:
    return CHECKS[check].explain if check in CHECKS else Reproduction()


def judges_device(check: str) -> bool:
    return check not in CHECKS or CHECKS[check].judges_device
