"""A pytest plugin that keeps only the chosen cases of the matrix, in the plan's order."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path

import pytest

from benchmarks.accelerator.records import ROUNDING, Part, read_trials
from conformance.plugin.cases import cell_name_of, check_of

_FIRST = ("load", "placement", "decode", ROUNDING)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--trials-in", type=Path, help="the scratch folder of the short calibration")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    chosen = [
        (f"{trial.model}-{trial.setting}-{trial.dtype}", trial.check)
        for trial in read_trials(config.getoption("trials_in"))
        if trial.part is Part.SUITE
    ]
    wanted = set(chosen)
    cells = {cell: at for at, cell in enumerate(dict.fromkeys(cell for cell, _ in chosen))}
    items[:] = [item for item in items if (cell_name_of(item), check_of(item)) in wanted]
    yield
    items.sort(key=lambda item: (cells[cell_name_of(item)], check_of(item) not in _FIRST))
