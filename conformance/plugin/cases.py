"""Make one pytest test of each case, with its id and markers."""

import gc
import inspect
import re
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from conformance.catalogue import CHECKS, CHECKS_FOLDER, MARKER, marked, name_in
from conformance.execution.record.unfinished import Wanted
from conformance.matrix import names
from conformance.matrix.cells import CellPlan, Matrix
from conformance.matrix.stacks import OWN, STACKS

FIXTURE = "conformance_cell"


def check_of(item: pytest.Item) -> str | None:
    marker = item.get_closest_marker(MARKER)
    return name_in(marker) if marker else None


def reference_kind_of(item: pytest.Item) -> str | None:
    declaration = CHECKS.get(check_of(item) or "")
    return declaration.reference if declaration else None


def cell_name_of(item: Any) -> str:
    return str(item.callspec.params[FIXTURE])


class CollectionHooks:
    """The pytest hooks that parametrise checks by cell, then select and order the cases."""

    def __init__(self, config: pytest.Config, matrix: Matrix, wanted: Wanted) -> None:
        self._matrix = matrix
        self._wanted = wanted
        self._tests: dict[str, str] = {}  # by check
        targets = matrix.document.targets.values()
        kinds = [target.kind for target in targets]
        for what, markers in (
            ("device", dict.fromkeys([*names.DEVICE_KINDS, *kinds])),
            ("stack", [*STACKS, OWN]),
            ("dtype", [*names.DTYPES, *matrix.document.quantizations]),
            ("check", CHECKS),
            ("feature", dict.fromkeys(name for target in targets for name in target.features)),
        ):
            for marker in markers:
                config.addinivalue_line("markers", f"{marker}: the cases of this {what}")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        """Pause the garbage collector: collected tests live to the end of the session."""
        options = session.config.option
        style = options.tbstyle
        if style == "no":  # or a collection error in a lab's file would show no reason
            options.tbstyle = "short"
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return (yield)
        finally:
            if not session.testsfailed:
                options.tbstyle = style
            gc.freeze()
            if was_enabled:
                gc.enable()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Collector, obj: Any
    ) -> list[pytest.Item] | None:
        for _, check, _ in marked(obj) if callable(obj) else ():
            has_cases = self._matrix.runs(check) and any(
                cell.has_case(check) for cell in self._matrix.cells.values()
            )
            if not (has_cases or _is_taken(check, collector.path)):  # a taken name is refused later
                return []
            obj.__test__ = True  # whatever a project's `python_functions` says
        return None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if (check := check_of(metafunc.definition)) is not None:
            if problem := self._why_unfit(check, metafunc):
                pytest.fail(f"{metafunc.definition.name}: {problem}", pytrace=False)
            if check not in CHECKS:
                metafunc.config.addinivalue_line("markers", f"{check}: the cases of this check")
            cells = [
                pytest.param(name, id=name, marks=_markers(*_marker_names(cell), check))
                for name, cell in self._matrix.cells.items()
                if cell.has_case(check)
            ]
            metafunc.parametrize(FIXTURE, cells, indirect=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[Any]) -> None:
        """A cell's checks run together, so that its model is loaded once."""
        if self._wanted is not None:
            config.hook.pytest_deselected(items=[i for i in items if not self._is_wanted(i)])
            items[:] = filter(self._is_wanted, items)
        cells = {name: at for at, name in enumerate(self._matrix.cells)}

        checks = {name: at for at, name in enumerate(dict.fromkeys([*CHECKS, *self._tests]))}

        def position(item: pytest.Item) -> tuple[int, int]:
            check = check_of(item)
            return (cells[cell_name_of(item)], checks[check]) if check else (-1, 0)

        items.sort(key=position)

    def _why_unfit(self, check: str, metafunc: pytest.Metafunc) -> str | None:
        """A case is known by its cell and its check alone, so each name belongs to one test."""
        test = metafunc.definition
        if not re.fullmatch(r"[a-z][a-z0-9_+-]{0,39}", check):
            return f'give the check a name of letters, digits, _ and -, as in {MARKER}("sql").'
        if _is_taken(check, test.path):
            return f"the name {check!r} is taken by llm-conformance; rename it."
        if (other := self._tests.setdefault(check, test.nodeid)) != test.nodeid:
            return f"{other} is called {check!r} too; rename one."
        if FIXTURE not in inspect.signature(metafunc.function).parameters:
            return f"a check takes the fixture `{FIXTURE}`; add it."
        if test.get_closest_marker("parametrize"):
            return "a check has one case for each cell; loop inside it, or write several."
        return None

    def _is_wanted(self, item: pytest.Item) -> bool:
        check = check_of(item)
        return check is None or (cell_name_of(item), check) in (self._wanted or ())


def _is_taken(check: str, file: Path) -> bool:
    """Whether a lab's check has the name of a shipped check or of another marker."""
    is_ours = check in CHECKS or check in names.DEVICE_KINDS or check in names.MARKERS_TAKEN
    return is_ours and file.parent != CHECKS_FOLDER


def _marker_names(cell: CellPlan) -> list[str]:
    target = cell.target
    return [*filter(None, (target.kind, target.stack_name, cell.id.dtype, target.feature_name))]


@cache
def _markers(*markers: str) -> tuple[pytest.MarkDecorator, ...]:
    return tuple(getattr(pytest.mark, marker) for marker in markers)
