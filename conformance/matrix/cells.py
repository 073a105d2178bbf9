"""A validated matrix, expanded to model × target × dtype."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

from conformance.catalogue import CHECKS, Feature
from conformance.matrix import names
from conformance.matrix.layers import MatrixError
from conformance.matrix.prompts import Prompt, read_prompts
from conformance.matrix.schema import (
    Document,
    Exclude,
    Known,
    Model,
    Reference,
    Rule,
    Target,
    Variant,
)
from conformance.results.case import CellId
from conformance.results.secrets.scrubber import Scrubber
from conformance.worker.protocol.dtypes import Approximation
from conformance.worker.protocol.quantisation import WantedScheme
from conformance.worker.protocol.records import Settings

MAX_CASES = 100_000
MAX_RULES = 1_000
_Rule = TypeVar("_Rule", bound=Rule)


@dataclass(frozen=True)
class CellPlan:
    """One cell of a matrix with all of its settings resolved."""

    id: CellId
    model: Model
    target: Target
    reference: Reference
    timeout: float
    reference_timeout: float
    lengths: list[int]
    exclusions: list[Exclude]
    known: list[Known]  # those whose model, target and dtype match
    quantization: WantedScheme | None  # the keys that [quantizations] gives for the dtype
    prompts: list[Prompt]  # the lab's own
    memory_limit: int | None = None  # of a reference, in bytes
    checks: tuple[str, ...] = ()  # those that the matrix lists
    # For a second opinion: the reference gets no code from the target's variables or the shell's.
    reference_stands_apart: bool = False
    # Set once the cell has its share of this host; see references/host_shares.py.
    threads: int | None = None  # of its workers; None leaves them as they start
    shares_host: bool = False  # other cells or references may run beside it

    @property
    def is_quantised(self) -> bool:
        return self.id.dtype not in names.FLOAT_DTYPES

    @property
    def may_serve_a_file(self) -> bool:
        """Whether a server could be given, or could name, another file than the checkpoint's."""
        facts = self.target.declaration
        return facts.is_remote or (facts.is_server and self.model.artifact is not None)

    @property
    def approximations(self) -> list[Approximation]:
        return sorted(map(Approximation, self.target.approximations))

    @property
    def has_private_prompts(self) -> bool:
        return any(prompt.private for prompt in self.prompts)

    def has_case(self, check: str) -> bool:
        if isinstance(self.target, Variant) and check not in (self.target.feature.checks or ()):
            return False
        if check not in CHECKS:
            return True
        if CHECKS[check].features_only and not self.target.features:
            return False
        if CHECKS[check].engines_only:
            return self.target.declaration.is_engine
        if CHECKS[check].servers_only:
            return self.target.declaration.is_server
        if CHECKS[check].needs is Feature.WEIGHTS and self.may_serve_a_file:
            return True
        return self.is_quantised or not CHECKS[check].quantised_only

    def why_excluded(self, check: str) -> str | None:
        rules = (rule for rule in self.exclusions if rule.matches("check", check))
        return next((rule.reason or "no reason given" for rule in rules), None)


@dataclass(frozen=True)
class Matrix:
    """A validated matrix file and its cells."""

    file: Path
    document: Document
    cells: dict[str, CellPlan]  # by the name that pytest shows, in the order of running
    as_written: Settings  # with variables unexpanded
    environment: Mapping[str, str] = field(repr=False)  # from which they were expanded
    scrubber: Scrubber
    rule_files: dict[str, list[Path]]  # where each entry of `exclude` and `known` is written
    # The vendor targets that come from shipped matrices; no single Python can run them all.
    shipped_vendor_targets: frozenset[str] = frozenset()

    def runs(self, check: str) -> bool:
        """A lab's own checks all run, unless `checks` chooses among them."""
        listed, shipped = self.document.checks, set(CHECKS)
        names_none = set(listed) <= shipped or "checks" not in self.document.model_fields_set
        return check in listed or (check not in shipped and names_none)


def expand_cells(document: Document, file: Path, memory_limit: int | None) -> dict[str, CellPlan]:
    for key in ("exclude", "known"):
        if len(getattr(document, key)) > MAX_RULES:
            raise MatrixError(file, (key,), f"the limit is {MAX_RULES:,} rules; use globs.")
    too_many = MatrixError(file, (), f"the limit is {MAX_CASES:,} cases; split the matrix.")
    if len(document.models) * len(document.targets) * len(document.checks) > MAX_CASES:
        raise too_many

    rules_by_model = {name: _matching(document.exclude, "model", name) for name in document.models}
    known_by_model = {name: _matching(document.known, "model", name) for name in document.models}
    schemes = {
        name: cast(WantedScheme, q.model_dump(exclude_none=True))
        for name, q in document.quantizations.items()
    }
    prompts = read_prompts(document.prompts)
    checks = tuple(document.checks)
    cells: dict[str, CellPlan] = {}
    taken: dict[str, CellId] = {}
    for target_name, target in document.targets.items():
        # What cannot run on a target cannot run with its features either.
        plain = target.plain if isinstance(target, Variant) else target_name
        inapplicable = [
            Exclude(check=[c], reason=why) for c, why in target.declaration.inapplicable.items()
        ]
        for dtype in target.dtypes or ():
            if reason := _why_unable(document, target, dtype):
                raise MatrixError(file, ("targets", target_name, "dtypes"), f"{reason}; remove it.")
        for model_name, model in document.models.items():
            known = _matching(known_by_model[model_name], "target", target_name)
            rules = _matching(rules_by_model[model_name], "target", target_name, plain)
            reference = _reference(model, target)
            for dtype in _dtypes(document, model, target):
                cell = CellId(model_name, target_name, dtype)
                if (other := taken.setdefault(str(cell).lower(), cell)) != cell:
                    problem = (
                        f"{other.model} on {other.target} and {model_name} on {target_name} "
                        f"would both be called {cell}; rename one."
                    )
                    raise MatrixError(file, ("models", model_name), problem)
                exclusions = _matching(rules, "dtype", dtype)
                if reason := _why_unable(document, target, dtype):
                    exclusions.append(Exclude(check=["*"], reason=reason))
                exclusions += inapplicable
                cells[str(cell)] = CellPlan(
                    id=cell,
                    model=model,
                    target=target,
                    reference=reference,
                    timeout=max(model.timeout or 0, target.timeout or 0) or document.timeout,
                    reference_timeout=model.timeout or document.timeout,
                    lengths=sorted(model.lengths or document.lengths),
                    exclusions=exclusions,
                    known=_matching(known, "dtype", dtype),
                    quantization=schemes.get(dtype),
                    prompts=prompts,
                    memory_limit=memory_limit,
                    checks=checks,
                )
        if len(cells) * len(document.checks) > MAX_CASES:
            raise too_many
    if not cells:
        raise MatrixError(file, ("dtypes",), "no model shares a dtype with a target; add one.")
    return cells


def _matching(rules: list[_Rule], key: str, *own_names: str) -> list[_Rule]:
    return [rule for rule in rules if any(rule.matches(key, name) for name in own_names)]


def _dtypes(document: Document, model: Model, target: Target) -> list[str]:
    if model.dtypes and target.dtypes:
        return [dtype for dtype in model.dtypes if dtype in target.dtypes]
    return model.dtypes or target.dtypes or document.dtypes or list(target.declaration.dtypes)


def _why_unable(document: Document, target: Target, dtype: str) -> str | None:
    facts, scheme = target.declaration, document.quantizations.get(dtype)
    plain = f"int{scheme.bits}" if scheme else dtype
    if plain not in (*facts.dtypes, *facts.other_dtypes):
        return f"the {target.stack} stack has no {plain}"
    settings = scheme.model_dump(exclude={"bits"}, exclude_none=True) if scheme else {}
    for key, value in settings.items():
        if key not in facts.tunes or value not in (facts.tunes[key] or (value,)):
            return f"the {target.stack} stack cannot set `{key}` as {dtype} asks"
    return None


def _reference(model: Model, target: Target) -> Reference:
    own, inherited = model.reference, target.reference
    # A revision belongs to its source, so the two are taken together.
    located = own if own.source or own.revision or model.is_miniature else inherited
    return Reference(
        source=located.source,
        revision=located.revision,
        python=own.python or inherited.python or target.python,
        launcher=next(
            each for each in (own.launcher, inherited.launcher, target.launcher) if each is not None
        ),
        env={**inherited.env, **own.env},
    )
