"""A validated matrix, expanded to model × target × dtype."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from conformance.matrix.layers import MatrixError
from conformance.matrix.schema import Document, Exclude, Model, Reference, Target
from conformance.results.case import CellId
from conformance.results.secrets import Scrubber

MAX_CASES = 100_000
MAX_RULES = 1_000


@dataclass(frozen=True)
class CellPlan:
    id: CellId
    model: Model
    target: Target
    reference: Reference
    timeout: float
    reference_timeout: float
    lengths: list[int]
    exclusions: list[Exclude]

    def why_excluded(self, check: str) -> str | None:
        rules = (rule for rule in self.exclusions if fnmatchcase(check, rule.check))
        return next((rule.reason or "no reason given" for rule in rules), None)


@dataclass(frozen=True)
class Matrix:
    file: Path
    document: Document
    cells: dict[str, CellPlan]  # by the name that pytest shows, in the order of running
    as_written: dict[str, Any]  # with variables unexpanded
    scrubber: Scrubber


def expand_cells(document: Document, file: Path) -> dict[str, CellPlan]:
    if len(document.exclude) > MAX_RULES:
        raise MatrixError(file, ("exclude",), f"the limit is {MAX_RULES:,} rules; use globs.")
    too_many = MatrixError(file, (), f"the limit is {MAX_CASES:,} cases; split the matrix.")
    if len(document.models) * len(document.targets) * len(document.checks) > MAX_CASES:
        raise too_many

    rules_by_model = {name: _matching(document.exclude, "model", name) for name in document.models}
    cells: dict[str, CellPlan] = {}
    taken: dict[str, CellId] = {}
    for target_name, target in document.targets.items():
        for model_name, model in document.models.items():
            rules = _matching(rules_by_model[model_name], "target", target_name)
            reference = _reference(model, target)
            for dtype in _dtypes(document, model, target):
                cell = CellId(model_name, target_name, dtype)
                if (other := taken.setdefault(str(cell).lower(), cell)) != cell:
                    problem = (
                        f"{other.model} on {other.target} and {model_name} on {target_name} "
                        f"would both be called {cell}; rename one."
                    )
                    raise MatrixError(file, ("models", model_name), problem)
                cells[str(cell)] = CellPlan(
                    id=cell,
                    model=model,
                    target=target,
                    reference=reference,
                    timeout=max(model.timeout or 0, target.timeout or 0) or document.timeout,
                    reference_timeout=model.timeout or document.timeout,
                    lengths=sorted(model.lengths or document.lengths),
                    exclusions=_matching(rules, "dtype", dtype),
                )
        if len(cells) * len(document.checks) > MAX_CASES:
            raise too_many
    if not cells:
        raise MatrixError(file, ("dtypes",), "no model shares a dtype with a target; add one.")
    return cells


def _matching(rules: list[Exclude], field: str, name: str) -> list[Exclude]:
    return [rule for rule in rules if fnmatchcase(name.lower(), getattr(rule, field))]


def _dtypes(document: Document, model: Model, target: Target) -> list[str]:
    if model.dtypes and target.dtypes:
        return [dtype for dtype in model.dtypes if dtype in target.dtypes]
    return model.dtypes or target.dtypes or document.dtypes


def _reference(model: Model, target: Target) -> Reference:
    own, inherited = model.reference, target.reference
    # A revision belongs to its source, so the two are taken together.
    located = own if own.source or own.revision or model.is_miniature else inherited
    return Reference(
        source=located.source,
        revision=located.revision,
        python=own.python or inherited.python or target.python,
        env={**inherited.env, **own.env},
    )
