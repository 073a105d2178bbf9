"""The scope of each target of a matrix, for a run's record."""

from conformance.catalogue import CHECKS
from conformance.matrix.cells import Matrix
from conformance.results.scope import Scope


def scopes_of(matrix: Matrix) -> dict[str, Scope]:
    scopes: dict[str, Scope] = {}
    unlisted = [check for check in CHECKS if check not in matrix.document.checks]
    for cell in matrix.cells.values():
        model, target, dtype = cell.id
        scope = scopes.get(target) or scopes.setdefault(target, Scope())
        scope.models.setdefault(model, []).append(dtype)
        if dtype not in scope.checks:
            scope.checks[dtype] = [*filter(cell.has_case, matrix.document.checks)]
            apply = (c for c in unlisted if c not in cell.target.declaration.inapplicable)
            scope.unlisted = {**(scope.unlisted or {}), dtype: [*filter(cell.has_case, apply)]}
    return scopes
