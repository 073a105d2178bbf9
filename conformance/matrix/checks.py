"""The shipped checks, as the marker in each one's file declares it."""

import ast
from dataclasses import dataclass

from conformance import shipped

CHECKS_FOLDER = shipped.PACKAGE / "checks"


@dataclass(frozen=True)
class CheckDeclaration:
    """The arguments of `pytest.mark.conformance_check`."""

    name: str
    order: int  # among a cell's checks
    reference: str | None = None  # the kind to compute before the model is loaded
    by_default: bool = True
    quantised_only: bool = False
    servers_only: bool = False
    not_on_engines: str | None = None  # the reason
    replaceable: bool = False  # it is newer than 0.1.0, so a lab's own check may have its name


def _declared(source: bytes) -> list[CheckDeclaration]:
    """Parse the file instead of importing it: a matrix is validated without pytest or numpy."""
    return [
        CheckDeclaration(
            *map(ast.literal_eval, mark.args),
            **{str(each.arg): ast.literal_eval(each.value) for each in mark.keywords},
        )
        for node in ast.parse(source).body
        for mark in getattr(node, "decorator_list", ())
        if ast.unparse(mark).startswith("pytest.mark.conformance_check(")
    ]


_FOUND = [
    check for file in CHECKS_FOLDER.glob("test_*.py") for check in _declared(file.read_bytes())
]
CHECKS = {check.name: check for check in sorted(_FOUND, key=lambda check: check.order)}
