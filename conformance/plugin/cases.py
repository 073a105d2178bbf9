"""Make one pytest test of each case, with its id and markers."""

import gc
from collections.abc import Generator
from functools import cache
from typing import Any

import pytest

from conformance.matrix import names
from conformance.matrix.cells import Matrix
from conformance.matrix.stacks import STACKS
from conformance.plugin.unfinished import Wanted

FIXTURE = "conformance_cell"
MARKER = "conformance_check"


def check_of(item: pytest.Item) -> str | None:
    marker = item.get_closest_marker(MARKER)
    return marker.args[0] if marker else None


def reference_kind_of(item: pytest.Item) -> str | None:
    marker = item.get_closest_marker(MARKER)
    return marker.kwargs.get("reference") if marker else None


def cell_name_of(item: Any) -> str:
    return str(item.callspec.params[FIXTURE])


class Cases:
    def __init__(self, config: pytest.Config, matrix: Matrix, wanted: Wanted) -> None:
        self._matrix = matrix
        self._wanted = wanted
        config.addinivalue_line("markers", f"{MARKER}(name): a question asked of every cell")
        for what, markers in (
            ("device", names.DEVICE_KINDS),
            ("stack", STACKS),
            ("dtype", [*names.DTYPES, *matrix.document.quantizations]),
            ("check", names.CHECKS),
        ):
            for marker in markers:
                config.addinivalue_line("markers", f"{marker}: the cases of this {what}")

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        """Tests live to the end, so to look for garbage among them only takes time."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return (yield)
        finally:
            gc.freeze()
            if was_enabled:
                gc.enable()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: Any) -> list[pytest.Item] | None:
        marks = getattr(obj, "pytestmark", ()) if callable(obj) else ()
        for mark in marks if isinstance(marks, list) else ():
            if mark.name == MARKER:
                if mark.args[0] not in self._matrix.document.checks:
                    return []
                obj.__test__ = True  # whatever a project's `python_functions` says
        return None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if (check := check_of(metafunc.definition)) is not None:
            cells = [
                pytest.param(
                    name,
                    id=name,
                    marks=_markers(cell.target.kind, cell.target.stack, cell.id.dtype, check),
                )
                for name, cell in self._matrix.cells.items()
            ]
            metafunc.parametrize(FIXTURE, cells, indirect=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[Any]) -> None:
        """A cell's checks run together, so that its model is loaded once."""
        if self._wanted is not None:
            config.hook.pytest_deselected(items=[i for i in items if not self._is_wanted(i)])
            items[:] = filter(self._is_wanted, items)
        cells = {name: at for at, name in enumerate(self._matrix.cells)}

        def position(item: pytest.Item) -> tuple[int, int]:
            check = check_of(item)
            return (cells[cell_name_of(item)], names.CHECKS.index(check)) if check else (-1, 0)

        items.sort(key=position)

    def _is_wanted(self, item: pytest.Item) -> bool:
        check = check_of(item)
        return check is None or (cell_name_of(item), check) in (self._wanted or ())


@cache
def _markers(*markers: str) -> tuple[pytest.MarkDecorator, ...]:
    return tuple(getattr(pytest.mark, marker) for marker in markers)
